//! The Debian package, installed over a private copy of this machine's files.

use std::{os::unix::net::UnixDatagram, process::Command, time::Duration};

use anyhow::{Context, Result};
use limiter_tests::{
    instance::binary,
    network::CLIENT_V4,
    process::{Process, Signal, run, wait_for},
};

use crate::lab::Lab;

const UNIT: &str = include_str!("../../../packaging/limiter.service");
/// Nothing that dpkg or the package's scripts do reaches the machine, its systemd or another test's pins.
const SANDBOX: &str = "
mkdir layers; mount -t tmpfs none layers
for top in etc usr var; do
    mkdir layers/$top layers/$top-work
    mount -t overlay -o lowerdir=/$top,upperdir=$PWD/layers/$top,workdir=$PWD/layers/$top-work none /$top
done
mount -t tmpfs none /run; mount -t bpf bpf /sys/fs/bpf
echo ready; exec sleep 600";
/// What needs the most privilege: a check, a cap on connections, and a hook on what leaves.
const GUARDS: &str = "
[[service]]
name = 'api'
match = 'tcp/8080'
max_connections = 5
check = { url = 'tcp://127.0.0.1:8080' }
[[dependency]]
name = 'db'
addresses = ['192.0.2.2:5432']";
const INSTALL: &str = "dpkg --no-triggers --force-confold --path-include='*' --install limiter_*.deb";

fn setting(key: &str) -> Result<&'static str> {
    UNIT.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('=')).with_context(|| format!("no {key}"))
}

#[test]
fn the_package_installs_limits_upgrades_without_a_gap_and_leaves_nothing() -> Result<()> {
    let lab = Lab::new()?;
    let (folder, limiter) = (lab.limiter.folder(), binary()?);
    let mut xtask = Command::new(limiter.with_file_name("xtask"));
    run(xtask.args(["package", "--binary"]).arg(&limiter).arg("--out").arg(folder))?.success()?;

    let mut sandbox = Process::spawn(&mut lab.limiter.script(SANDBOX, ""))?;
    wait_for("the sandbox", || {
        anyhow::ensure!(sandbox.is_running()?, "{}", sandbox.stderr()?);
        Ok(sandbox.stdout()?.contains("ready").then_some(()))
    })?;
    let inside = |script: &str| {
        let mut command = lab.network.server.command("nsenter");
        command.args(["--mount", "--wd", "--target", &sandbox.pid().to_string(), "sh", "-ec", script]);
        command.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").env_remove("LIMITER_INSTANCE");
        command
    };
    let shell = |script: &str| run(&mut inside(script))?.success();
    shell(INSTALL)?;
    assert_eq!(shell("systemd-analyze verify /usr/lib/systemd/system/limiter.service 2>&1")?, "");
    assert!(shell("man limiter-replay")?.contains("--config"));
    assert!(
        shell("bash -c '. /usr/share/bash-completion/completions/limiter; complete -p limiter'")?.contains("_limiter")
    );

    // As systemd would start it: with the unit's capabilities, until it says that it is ready.
    let notices = UnixDatagram::bind(folder.join("notify"))?;
    notices.set_read_timeout(Some(Duration::from_secs(60)))?;
    let capabilities = setting("CapabilityBoundingSet")?.to_lowercase().replace("cap_", "+").replace(' ', ",");
    let service = format!("exec setpriv --no-new-privs --bounding-set=-all,{capabilities} {}", setting("ExecStart")?);
    let start = || {
        let daemon = Process::spawn(inside(&service).env("NOTIFY_SOCKET", folder.join("notify")))?;
        let mut notice = [0; 64];
        while !notice.starts_with(b"READY=1") {
            notices.recv(&mut notice).with_context(|| daemon.stderr().unwrap_or_default())?;
        }
        anyhow::Ok(daemon)
    };
    shell("sed -i 's/^#interfaces.*/interfaces = [\"veth0\"]/' /etc/limiter/limiter.toml")?;
    shell(&format!("echo \"{GUARDS}\" >> /etc/limiter/limiter.toml"))?;
    let mut daemon = start()?;
    assert_eq!(lab.send(CLIENT_V4, 15_000)?, 15_000);
    shell(&format!("limiter set main --match udp/9000 --rate 10/day; {}", setting("ExecReload")?))?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 10);
    assert!(shell("limiter why 192.0.2.2 udp/9000; limiter top --for 100ms")?.starts_with("DROP"));

    shell(INSTALL)?;
    assert_eq!(setting("RestartKillSignal")?, "SIGUSR2");
    daemon.signal(Signal::USR2)?;
    daemon.wait()?.success()?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 0);
    let daemon = start()?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 0);

    // The hardest case for removal: a daemon that has crashed.
    drop(daemon);
    let filters = || shell("tc filter show dev veth0 egress");
    assert_ne!(filters()?, "");
    shell("dpkg --no-triggers --purge limiter")?;
    assert!(!lab.is_attached()?);
    assert_eq!(filters()?, "");
    assert_eq!(shell("ls -d /sys/fs/bpf/limiter /etc/limiter /usr/bin/limiter /var/lib/limiter || true")?, "");
    Ok(())
}
