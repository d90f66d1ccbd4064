//! `limiter capture`, read back by tcpdump.

use std::{fs, process::Command};

use anyhow::Result;
use limiter_tests::{
    network::CLIENT_V4,
    packet::Packet,
    process::{Process, Signal, run, wait_for},
    traffic::Wire,
};

use crate::lab::{Lab, PORT, config, ip, rule, ten_a_day};

fn started(mut command: Command) -> Result<Process> {
    let capture = Process::spawn(&mut command)?;
    wait_for("the capture to start", || Ok(capture.stderr()?.contains("capturing").then_some(())))?;
    Ok(capture)
}

fn holds(file: &[u8], part: &[u8]) -> bool {
    file.windows(part.len()).any(|window| window == part)
}

/// Whether the program in force was loaded with a queue for samples.
fn is_sampling(lab: &Lab) -> Result<bool> {
    let program = lab.limiter.pipeline()?;
    // A program that has just been replaced is gone, and so are its maps.
    let Some(maps) = program.and_then(|program| program.map_ids().ok()?) else { return Ok(true) };
    let is_queue = |id| aya::maps::MapInfo::from_id(id).map_or(true, |map| map.name() == b"limiter_samples");
    Ok(maps.into_iter().any(is_queue))
}

#[test]
fn a_capture_holds_the_dropped_frames_as_they_came_with_their_reasons() -> Result<()> {
    let rules = ten_a_day() + &rule("web", "tcp/443", "1/day") + "action = 'reject'";
    let (lab, _daemon) = Lab::running(&format!("block = '203.0.113.9'\n{rules}"))?;
    assert!(!is_sampling(&lab)?);
    let mut capture = started(lab.limiter.command("capture -w drops.pcapng -c 5"))?;
    assert!(is_sampling(&lab)?);

    let limited = Packet::udp(CLIENT_V4, PORT).payload(1400);
    let (syn, blocked) = (Packet::syn(ip("198.51.100.1"), 443).bytes(), Packet::udp(ip("203.0.113.9"), 53).bytes());
    assert_eq!(lab.inject(&limited, 12)?, 10);
    lab.wire.send(&syn, 2)?;
    lab.wire.send(&blocked[..30], 1)?;
    lab.wire.send(&blocked, 9)?;
    assert_eq!(capture.wait()?.success()?, "captured 5 dropped packets\n");

    let file = fs::read(lab.limiter.folder().join("drops.pcapng"))?;
    assert!([&limited.bytes(), &syn, &blocked].iter().all(|frame| holds(&file, frame)));
    for comment in ["limited by rule main", "rejected by rule web", "malformed", "blocked"] {
        assert!(holds(&file, comment.as_bytes()), "{comment}");
    }
    let text = run(&mut lab.limiter.script("tcpdump -nr - < drops.pcapng", ""))?.success()?;
    assert_eq!((text.lines().count(), text.matches("192.0.2.1.9000: UDP, length 1400").count()), (5, 2), "{text}");
    wait_for("sampling to end", || Ok((!is_sampling(&lab)?).then_some(())))
}

#[test]
fn a_capture_of_two_kinds_of_link_pipes_into_tcpdump() -> Result<()> {
    let lab = Lab::new()?;
    let tun = Wire::tun(&lab.network.server, "tun0")?;
    let _daemon = lab.limiter.start_with(&config(&ten_a_day()).replace("\"]", "\", \"tun0\"]"))?;
    let mut pipe = started(lab.limiter.script("\"$@\" | tcpdump -nr -", "capture -w - -c 2 --for 1min -s 96"))?;
    let packet = Packet::udp(ip("2001:db8:7::1"), PORT).payload(500);
    lab.wire.send(&packet.bytes(), 11)?;
    tun.send(&packet.no_ethernet().bytes(), 1)?;
    let text = pipe.wait()?.success()?;
    assert_eq!(text.lines().filter(|line| line.contains("IP6 2001:db8:7::1.")).count(), 2, "{text}");
    Ok(())
}

#[test]
fn a_daemon_that_dies_during_a_capture_leaves_the_limits_and_the_next_ends_the_sampling() -> Result<()> {
    let (lab, daemon) = Lab::running(&ten_a_day())?;
    let mut interrupted = started(lab.limiter.command("capture -w first.pcapng"))?;
    let mut orphan = started(lab.limiter.command("capture -w second.pcapng"))?;
    interrupted.signal(Signal::INT)?;
    assert_eq!(interrupted.wait()?.success()?, "captured 0 dropped packets\n");
    daemon.kill()?;
    orphan.wait()?.assert_fails(1, &["stopped"]);
    assert_eq!(lab.send(CLIENT_V4, 30)?, 10);
    let _daemon = lab.limiter.restart()?;
    assert!(!is_sampling(&lab)?);
    Ok(())
}
