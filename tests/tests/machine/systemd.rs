//! The service, from its installation to its removal.

use std::{
    io::{Read, Write},
    net::SocketAddr,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use limiter_tests::{process::wait_for, tcp};

use crate::machine::{Machine, Nic, PACKAGE};

const MANUAL: &str = include_str!("../../../docs/operations.md");
const FILE: &str = "/etc/limiter/limiter.toml";
const PORT: u16 = 9000;
const TEN_A_DAY: &str = "limiter set main --match udp/9000 --rate 10/day";

/// Types the manual's commands. Only the editor, and the build of the package, are stand-ins.
fn installed() -> Result<Machine> {
    let commands = MANUAL.split_once("## The package\n\n```sh\n").and_then(|(_, rest)| rest.split_once("```"));
    let (commands, _) = commands.context("the manual has no commands to install the package")?;
    let mut machine = Machine::boot()?;
    machine.run(&format!(
        "cargo() {{ echo {PACKAGE}; }}
        echo '/^#interfaces/{{ s/#//; s/eth0/{}/ }}' > /tmp/edit
        export SUDO_EDITOR='sed -i -f /tmp/edit'
        {commands}",
        Nic::FIRST.name()
    ))?;
    Ok(machine)
}

fn modes(machine: &mut Machine) -> Result<Vec<String>> {
    Ok(machine.status()?.interfaces.into_iter().map(|interface| interface.mode).collect())
}

/// Sends 1,000 datagrams a second while `work` runs, for five minutes at most. Gives how many were sent and arrived.
fn under_flood(machine: &mut Machine, work: impl FnOnce(&mut Machine) -> Result<()>) -> Result<(u64, u64)> {
    let (before, done) = (machine.arrivals()?, AtomicBool::new(false));
    let socket = machine.client.udp(Nic::FIRST.client(), 0)?;
    let sent = thread::scope(|scope| {
        let flood = scope.spawn(|| {
            let rounds = (0..300_000).take_while(|_| !done.load(Ordering::Relaxed));
            let paced = rounds.inspect(|_| thread::sleep(Duration::from_millis(1)));
            paced.filter(|_| socket.send_to(&[0; 32], (Nic::FIRST.guest(), PORT)).is_ok()).count() as u64
        });
        let outcome = work(machine);
        done.store(true, Ordering::Relaxed);
        outcome.map(|()| flood.join().expect("the flood does not panic"))
    })?;
    Ok((sent, machine.arrivals()? - before))
}

#[test]
fn the_manual_s_commands_hold_a_flood_to_its_limit_in_the_driver() -> Result<()> {
    let mut machine = installed()?;
    assert_eq!(modes(&mut machine)?, ["native"]);
    let report = machine.run("limiter doctor ens3")?;
    assert!(report.contains("virtio_net has native XDP") && !report.contains("WARN"), "{report}");
    assert_eq!(machine.send(Nic::FIRST, PORT, 100)?, 100);

    let rule = "[[rule]]\nname = \"main\"\nmatch = \"udp/9000\"\nrate = \"100/s\"\nburst = 50";
    machine.run(&format!("echo '{rule}' >> {FILE}; systemctl reload limiter"))?;
    let started = Instant::now();
    let (sent, arrived) = under_flood(&mut machine, |machine| machine.run("sleep 3").map(drop))?;
    let most = 51 + started.elapsed().as_millis() as u64 / 10;
    assert!(sent > 2 * most && (300..=most).contains(&arrived), "{arrived} of {sent} arrived, and {most} may");
    assert_eq!(machine.status()?.rule("main").passed.packets, arrived);

    machine.run("systemctl stop limiter")?;
    assert_eq!(machine.send(Nic::FIRST, PORT, 100)?, 100);
    Ok(())
}

#[test]
fn changes_restarts_upgrades_and_crashes_leave_no_gap_and_removal_leaves_nothing() -> Result<()> {
    let mut machine = installed()?;
    machine.run(&format!("chgrp adm {FILE}; chmod 640 {FILE}; {TEN_A_DAY}"))?;
    assert_eq!(machine.run(&format!("grep -c 10/day {FILE}; stat -c '%G %a' {FILE}"))?, "1\nadm 640");
    assert_eq!(machine.send(Nic::FIRST, PORT, 30)?, 10);

    let (sent, arrived) = under_flood(&mut machine, |machine| {
        let pid = "systemctl show --value --property MainPID limiter";
        let upgrade = format!("dpkg --install {PACKAGE}");
        for step in ["systemctl restart limiter", &upgrade, "systemctl kill --signal KILL limiter"] {
            let before = machine.run(pid)?;
            machine.run(step)?;
            machine.await_success(&format!("systemctl is-active limiter && [ $({pid}) != {before} ]"))?;
        }
        machine.run(&format!("systemctl reload limiter; cp {FILE} /tmp; echo nonsense >> {FILE}"))?;
        assert!(!machine.attempt("systemctl reload limiter")?.0);
        machine.run("cat /tmp/limiter.toml > /etc/limiter/limiter.toml").map(drop)
    })?;
    assert!(sent > 0 && arrived == 0, "{arrived} of {sent} arrived");
    machine.run("limiter top --for 200ms > /dev/null; limiter why 198.18.3.2; limiter block 203.0.113.0/24")?;

    machine.run("apt-get remove --yes limiter")?;
    assert_eq!(machine.send(Nic::FIRST, PORT, 30)?, 30);
    machine.run("apt-get purge --yes limiter")?;
    let left = "ls -d /sys/fs/bpf/limiter /etc/limiter /var/lib/limiter /run/limiter /etc/systemd/system/*/limiter.*";
    assert_eq!(machine.run(&format!("{left} 2> /dev/null || true; ip link | grep xdp || true"))?, "");
    Ok(())
}

#[test]
fn a_boot_brings_the_limits_back_and_takes_up_what_comes_late() -> Result<()> {
    let mut machine = installed()?;
    let (metrics, late) = (SocketAddr::from((Nic::LATE.guest(), 9640)), Nic::LATE.name());
    machine.run(&format!("{TEN_A_DAY}; limiter block 203.0.113.0/24"))?;
    machine.run(&format!(r#"sed -i 's/^interfaces = ./metrics = "{metrics}"\n&"{late}", /' {FILE}"#))?;
    machine.reboot()?;

    assert_eq!(machine.run("systemctl show --value --property NRestarts limiter")?, "0");
    // The console can come up before udev has named the first interface.
    wait_for("the first interface", || Ok((modes(&mut machine)? == ["detached", "native"]).then_some(())))?;
    assert_eq!((machine.send(Nic::FIRST, PORT, 30)?, machine.status()?.lists.blocks), (10, 1));
    let ordering = machine.run("journalctl --boot --no-pager | grep -c 'ordering cycle' || true")?;
    assert_eq!(ordering, "0");

    machine.plug_in(Nic::LATE)?;
    wait_for("the late interface", || Ok((modes(&mut machine)? == ["native", "native"]).then_some(())))?;
    assert_eq!(machine.send(Nic::LATE, PORT, 30)?, 10);
    let (mut stream, mut page) = (wait_for("the metrics", || tcp::connect(&machine.client, metrics))?, String::new());
    stream.write_all(b"GET /metrics HTTP/1.1\r\n\r\n")?;
    stream.read_to_string(&mut page)?;
    assert!(page.contains(r#"limiter_interface_mode{interface="ens4",mode="native"} 1"#), "{page}");
    Ok(())
}

#[test]
fn the_unit_lets_every_feature_work_and_the_kernel_s_settings_stay_read_only() -> Result<()> {
    let mut machine = installed()?;
    let features = r#"
[fleet]
url = "unix:///run/redis/redis-server.sock"
[[service]]
name = "ssh"
match = "tcp/22"
max_connections = 1
check = { url = "tcp://127.0.0.1:22" }
[[dependency]]
name = "db"
addresses = ["198.18.3.2:5432"]"#;
    machine.run(&format!(
        "printf 'unixsocket /run/redis/redis-server.sock\nunixsocketperm 700\n' >> /etc/redis/redis.conf
        systemctl start redis-server ssh
        echo '{features}' >> {FILE}
        systemctl restart limiter"
    ))?;
    assert_eq!(machine.run("stat -c '%U %a' /run/redis/redis-server.sock")?, "redis 700");
    machine.await_success("limiter status --json | grep -q '\"connected\": *true'")?;

    // The driver sends the reset.
    let ssh = (Nic::FIRST.guest(), 22);
    let mut first = tcp::connect(&machine.client, ssh)?.context("the first connection was refused")?;
    first.read_exact(&mut [0; 4])?;
    assert!(tcp::connect(&machine.client, ssh)?.is_none());

    let (_db, call) = (tcp::listen(&machine.client, 5432, 8)?, "bash -c ': < /dev/tcp/198.18.3.2/5432'");
    machine.run(&format!("{call}; limiter breaker db open"))?;
    assert!(machine.attempt(call)?.1.contains("Connection refused"));

    // The unit hides other processes from the daemon, and this port is in no file that it reads.
    machine.run("echo 'SSHD_OPTS=\"-p 2222\"' > /etc/default/ssh; systemctl restart ssh")?;
    machine.await_success("journalctl --unit limiter | grep -q 'management ports are now tcp/22, tcp/2222'")?;

    let inside = "nsenter --mount --target $(systemctl show --value --property MainPID limiter)";
    for file in ["/proc/sys/vm/swappiness", "/sys/class/net/lo/mtu", "/proc/sysrq-trigger", "/usr/bin/limiter"] {
        machine.run(&format!("! {inside} test -w {file}"))?;
    }

    machine.run("sysctl net.core.bpf_jit_enable=0; systemctl stop limiter")?;
    for command in ["limiter doctor ens3", "limiter run"] {
        let (_, output) = machine.attempt(command)?;
        assert!(output.contains("fix: sudo sysctl net.core.bpf_jit_enable=1"), "{output}");
    }
    Ok(())
}
