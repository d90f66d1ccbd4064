//! Limits that many sources share, and limits in bytes.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use limiter_tests::{instance::CONFIG, network::CLIENT_V4, packet::Packet};

use crate::lab::{Lab, PORT, config, ip, rule, spoofed, ten_a_day};

fn total(rate: &str) -> String {
    rule("total", "udp/9000", rate) + "per = 'total'\n"
}

fn flood(lab: &Lab, mut sources: std::ops::Range<u32>) -> Result<()> {
    sources.try_for_each(|n| lab.wire.send(&Packet::udp(spoofed(n), PORT).bytes(), 1))
}

#[test]
fn a_total_holds_with_the_daemon_dead_and_a_flooder_uses_only_its_own_part() -> Result<()> {
    let (lab, daemon) = Lab::running(&(ten_a_day() + &total("100/day")))?;
    daemon.kill()?;
    assert_eq!(lab.send(CLIENT_V4, 500)?, 10);
    flood(&lab, 0..5000)?;
    assert_eq!(lab.sink.count()?, 90);
    Ok(())
}

#[test]
fn a_regular_client_keeps_its_packets_through_a_flood_of_spoofed_sources() -> Result<()> {
    let (lab, daemon) = Lab::running(&total("1000/s"))?;
    daemon.kill()?;
    // The client sends at most 20 packets a second, and `each` spoofed ones come between two of them.
    let run = |each: u32| {
        (0..100).try_for_each(|turn| {
            let next = Instant::now() + Duration::from_millis(50);
            flood(&lab, turn * each..(turn + 1) * each)?;
            thread::sleep(next.saturating_duration_since(Instant::now()));
            lab.wire.send(&Packet::udp(CLIENT_V4, PORT).bytes(), 1)
        })
    };
    run(0)?;
    assert_eq!(lab.sink.count()?, 100);

    let start = Instant::now();
    run(1000)?;
    let (mut regular, mut all) = (0, 0);
    while let Some((source, _)) = lab.sink.receive()? {
        regular += u32::from(source == CLIENT_V4);
        all += 1;
    }
    assert!(regular >= 95, "the client kept {regular} of 100");
    assert!((1000.0..=1000.0 * (1.0 + start.elapsed().as_secs_f64())).contains(&f64::from(all)), "{all} passed");
    Ok(())
}

#[test]
fn a_limit_in_bytes_counts_ip_lengths() -> Result<()> {
    let (lab, _daemon) = Lab::running(&rule("main", "udp/9000", "10kB/day"))?;
    let packet = Packet::udp(ip("198.51.100.1"), PORT).payload(972);
    assert_eq!((packet.ip_len(), lab.inject(&packet, 30)?), (1000, 10));
    assert_eq!(lab.limiter.status()?.rule("main").limited.bytes, 20_000);
    Ok(())
}

#[test]
fn check_refuses_a_limit_in_bytes_that_no_full_packet_fits() -> Result<()> {
    let lab = Lab::new()?;
    for (rate, keys) in [("1kB/s", ""), ("1MB/s", "burst = 1000"), ("8kbit/s", "algorithm = 'fixed-window'")] {
        lab.limiter.write(CONFIG, &config(&(rule("main", "udp", rate) + keys)))?;
        lab.limiter.attempt("check limiter.toml")?.assert_fails(1, &["full-size packet"]);
    }
    Ok(())
}
