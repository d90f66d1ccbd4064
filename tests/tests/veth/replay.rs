//! `limiter replay` beside the kernel, on what tcpdump and Wireshark's tools write.

use std::process::Command;

use anyhow::Result;
use limiter_tests::{
    network::DEVICE,
    packet::Packet,
    process::{Process, run, wait_for},
};
use serde_json::Value;

use crate::lab::{Lab, PORT, config, ip, rule, spoofed, ten_a_day};

#[test]
fn a_replay_of_a_capture_counts_what_the_kernel_counts() -> Result<()> {
    let rules = ten_a_day()
        + &rule("bytes", "udp", "1600B/day")
        + "per = 'source, port'\nalgorithm = 'sliding-window'\naction = 'observe'"
        + &rule("web", "tcp/443", "5/day")
        + "algorithm = 'sliding-window'\ncount = 'connections'";
    let mut frames = Vec::new();
    for n in 0..400 {
        let source = if n % 5 == 0 { ip(&format!("2001:db8:{}::1", n % 3 + 1)) } else { spoofed(n % 13).into() };
        let packet = if n % 4 == 0 { Packet::syn(source, 443) } else { Packet::udp(source, PORT).payload(n as usize) };
        frames.push(packet.vlans(n as usize % 7 / 6).bytes());
    }

    // XDP hides its drops from tcpdump, so the same frames are sent twice.
    let lab = Lab::new()?;
    let captures = [(DEVICE, "ethernet"), ("any -y LINUX_SLL", "cooked"), ("any -y LINUX_SLL2", "cooked2")];
    let mut tcpdumps = Vec::new();
    for (device, file) in captures {
        let filter = "not icmp6 and not ip6 dst net ff00::/8";
        let script = format!("exec tcpdump -i {device} -Q in -s 96 -c 400 -w - '{filter}' > {file}");
        let tcpdump = Process::spawn(&mut lab.limiter.script(&script, ""))?;
        wait_for("tcpdump", || Ok(tcpdump.stderr()?.contains("listening").then_some(())))?;
        tcpdumps.push(tcpdump);
    }
    frames.iter().try_for_each(|frame| lab.wire.send(frame, 1))?;
    tcpdumps.iter_mut().try_for_each(|tcpdump| tcpdump.wait()?.success().map(drop))?;
    run(Command::new("editcap").args(["-F", "pcapng", "ethernet", "pcapng"]).current_dir(lab.limiter.folder()))?
        .success()?;

    let _daemon = lab.limiter.start_with(&config(&format!("block = '100.64.0.3'\nallow = '100.64.0.4'\n{rules}")))?;
    frames.iter().try_for_each(|frame| lab.wire.send(frame, 1))?;
    lab.sink.count()?;
    let counts = |words: &str| {
        let report: Value = serde_json::from_str(&lab.limiter.cli(&format!("{words} --json"))?)?;
        let rules = (0..3).flat_map(|rule| ["passed", "limited"].map(|count| report["rules"][rule][count].clone()));
        let reasons =
            ["within_limits", "limited", "blocked", "allowed"].map(|reason| report["reasons"][reason].clone());
        anyhow::Ok(rules.chain(reasons).chain([report["dropped"].clone()]).collect::<Vec<_>>())
    };
    let kernel = counts("status")?;
    assert!(kernel.iter().all(|count| count["packets"].as_u64() > Some(0)), "{kernel:?}");
    for file in ["ethernet", "pcapng", "cooked", "cooked2"] {
        assert_eq!(counts(&format!("replay {file} --config limiter.toml"))?, kernel, "{file}");
    }
    Ok(())
}

#[test]
fn a_packet_that_tcpdump_saw_on_a_port_and_on_its_bridge_counts_once() -> Result<()> {
    let lab = Lab::new()?;
    lab.network.server.ip("link add br0 up type bridge")?;
    lab.network.server.ip(&format!("link set {DEVICE} master br0"))?;
    lab.limiter.write("limiter.toml", &ten_a_day())?;
    let mut tcpdumps = Vec::new();
    for link in ["LINUX_SLL", "LINUX_SLL2"] {
        let script = format!("exec tcpdump -i any -y {link} -Q in -s 128 -c 120 -w - udp > {link}");
        let tcpdump = Process::spawn(&mut lab.limiter.script(&script, ""))?;
        wait_for("tcpdump", || Ok(tcpdump.stderr()?.contains("listening").then_some(())))?;
        tcpdumps.push(tcpdump);
    }
    // A flood repeats the very same bytes.
    for source in ["198.51.100.1", "2001:db8:1::1"] {
        lab.wire.send(&Packet::udp(ip(source), PORT).bytes(), 30)?;
    }
    tcpdumps.iter_mut().try_for_each(|tcpdump| tcpdump.wait()?.success().map(drop))?;

    let report: Value = serde_json::from_str(&lab.limiter.cli("replay LINUX_SLL2 --config limiter.toml --json")?)?;
    assert_eq!(
        [&report["passed"]["packets"], &report["dropped"]["packets"], &report["capture"]["copies"]],
        [20, 40, 60]
    );
    assert!(lab.limiter.attempt("replay LINUX_SLL --config limiter.toml")?.stderr.contains("-y LINUX_SLL2"));
    Ok(())
}
