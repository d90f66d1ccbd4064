//! Who is limited, to how much, and how that is counted.

use std::{
    net::{IpAddr, Ipv4Addr},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use limiter_tests::{
    network::{CLIENT_V4, CLIENT_V6, DEVICE},
    packet::Packet,
    process::{Process, wait_for},
    status::Count,
    traffic::{Sender, Sink},
};

use crate::lab::{Lab, PORT, rule, ten_a_day};

fn from(source: &str) -> Packet {
    Packet::udp(source.parse::<IpAddr>().expect("an address"), PORT)
}

#[test]
fn flags_make_one_rule_that_holds_each_source_to_its_limit() -> Result<()> {
    let lab = Lab::new()?;
    let neighbour = Ipv4Addr::new(192, 0, 2, 3);
    lab.network.add_client(neighbour.into())?;
    let _daemon = lab.limiter.start(&format!("{DEVICE} --rate 1/day --burst 100"))?;
    assert_eq!(lab.send(CLIENT_V4, 150)?, 100);
    assert_eq!(lab.send(neighbour, 20)?, 20);
    assert_eq!(lab.send(CLIENT_V6, 150)?, 100);
    assert_eq!(lab.limiter.status()?.rule_names(), ["default"]);
    Ok(())
}

#[test]
fn a_bucket_refills_at_its_rate() -> Result<()> {
    let (lab, _daemon) = Lab::running(&rule("main", "udp/9000", "100/s"))?;
    let start = Instant::now();
    let first = lab.send(CLIENT_V4, 200)?;
    thread::sleep(Duration::from_millis(500));
    let second = lab.send(CLIENT_V4, 200)?;
    let most = 101 + (start.elapsed().as_secs_f64() * 100.0) as u64;
    assert!(first >= 100 && second >= 50 && first + second <= most, "{first} + {second} of {most}");
    Ok(())
}

#[test]
fn a_sliding_window_admits_its_limit() -> Result<()> {
    let (lab, _daemon) = Lab::running(&(ten_a_day() + "algorithm = \"sliding-window\""))?;
    assert_eq!((lab.send(CLIENT_V4, 30)?, lab.send(CLIENT_V6, 30)?), (10, 10));
    assert_eq!(lab.send(CLIENT_V4, 30)?, 0);
    Ok(())
}

#[test]
fn counters_hold_the_exact_packets_and_ip_bytes() -> Result<()> {
    let (lab, _daemon) = Lab::running(&ten_a_day())?;
    Sender::new(&lab.network.client, CLIENT_V4, PORT)?.send(25, 100)?;
    Sender::new(&lab.network.client, CLIENT_V6, PORT)?.send(12, 200)?;
    assert_eq!(lab.sink.count()?, 20);

    let (v4, v6) = (20 + 8 + 100, 40 + 8 + 200);
    let status = lab.limiter.status()?;
    let limited = Count { packets: 17, bytes: 15 * v4 + 2 * v6 };
    assert_eq!(status.rule("main").passed, Count { packets: 20, bytes: 10 * v4 + 10 * v6 });
    assert_eq!((status.rule("main").limited, status.dropped), (limited, limited));
    // The client's kernel also announces its multicast groups.
    assert!(status.passed.packets >= 20, "{status:?}");
    Ok(())
}

#[test]
fn status_is_the_default_verb_and_can_repeat() -> Result<()> {
    let (lab, _daemon) = Lab::running(&rule("queries", "udp/9000", "10/day"))?;
    lab.send(CLIENT_V4, 187)?;
    for words in ["", "status"] {
        let text = lab.limiter.cli(words)?;
        assert!([DEVICE, "native", "queries", "177"].iter().all(|word| text.contains(word)), "{text}");
    }
    let watch = Process::spawn(&mut lab.limiter.command("status --watch"))?;
    wait_for("a second report", || Ok((watch.stdout()?.matches("queries").count() > 1).then_some(())))
}

#[test]
fn other_ports_and_allowed_sources_are_not_limited() -> Result<()> {
    let (lab, _daemon) = Lab::running(&format!("allow = [\"198.51.100.0/24\"]\n{}", ten_a_day()))?;
    assert_eq!(lab.inject(&from("198.51.100.7"), 50)?, 50);
    assert_eq!(lab.inject(&from("198.51.101.7"), 50)?, 10);

    let other = Sink::new(&lab.network.server, PORT + 1)?;
    Sender::new(&lab.network.client, CLIENT_V4, PORT + 1)?.send(50, 32)?;
    assert_eq!(other.count()?, 50);
    Ok(())
}

#[test]
fn an_ipv6_source_is_a_64_unless_the_rule_says_otherwise() -> Result<()> {
    let (lab, _daemon) = Lab::running(&ten_a_day())?;
    let sources = ["2001:db8:0:1::1", "2001:db8:0:1::2", "2001:db8:0:2::1"];
    let arrivals = || -> Result<Vec<_>> { sources.iter().map(|source| lab.inject(&from(source), 20)).collect() };
    assert_eq!(arrivals()?, [10, 0, 10]);
    lab.limiter.cli("set main --ipv6-prefix 128")?;
    assert_eq!(arrivals()?, [10, 10, 10]);
    Ok(())
}

#[test]
fn two_senders_at_once_share_the_allowance_of_their_address() -> Result<()> {
    let (lab, _daemon) = Lab::running(&(rule("main", "udp/9000", "20/day") + "burst = 5000"))?;
    let frame = Packet::udp(CLIENT_V4, PORT).bytes();
    thread::scope(|scope| {
        let senders = [(); 2].map(|()| scope.spawn(|| lab.wire.send(&frame, 10_000)));
        senders.into_iter().try_for_each(|sender| sender.join().expect("it does not panic"))
    })?;
    let arrived = lab.sink.count()?;
    assert!((5000..=5001).contains(&arrived), "{arrived}");
    assert_eq!(lab.limiter.status()?.rule("main").packets(), (arrived, 20_000 - arrived));
    Ok(())
}

#[test]
fn a_million_spoofed_sources_free_no_flooder_and_shut_out_no_client() -> Result<()> {
    // The spoofed packets go to a port where nothing listens, under the same rule.
    let (lab, _daemon) = Lab::running(&rule("main", "udp/9000-9001", "100/day"))?;
    let flooder = Packet::udp(CLIENT_V4, PORT).bytes();
    lab.wire.send(&flooder, 100)?;
    for number in 0..1_000_000 {
        lab.wire.send(&Packet::udp(Ipv4Addr::from(0x0a00_0000 + number), PORT + 1).bytes(), 1)?;
        if number % 1000 == 0 {
            lab.wire.send(&flooder, 1)?;
        }
    }
    assert_eq!(lab.sink.count()?, 100);
    assert_eq!(lab.inject(&from("198.51.100.7"), 20)?, 20);
    let status = lab.limiter.status()?;
    let table = &status.rule("main").table;
    assert!(table.slots + table.evicted >= 1_000_000, "{table:?}");
    Ok(())
}
