//! The finder by itself, over longer times than a capture could hold.

use std::time::{Duration, SystemTime};

use bytemuck::Zeroable;
use fastrand::Rng;
use limiter::{
    protect::{Finder, Host, Observation},
    sim::simulator::HostFrame,
};
use limiter_ebpf::{
    abi::{sample::Sample, verdict::RuleId},
    net::parse,
};
use limiter_tests::{
    attacks::{UDP_PORT, request, spoofed},
    packet::Packet,
};

use super::{client, seed};

fn observed(packet: &Packet) -> Observation {
    let (mut sample, mut bytes) = (Sample { rule: RuleId::NONE, ..Sample::zeroed() }, packet.bytes());
    parse::any(&HostFrame::ethernet(&mut bytes), &mut sample.packet).unwrap();
    Observation::new(&sample, &bytes, |_| None).unwrap()
}

/// Gives a second of traffic at this rate, as some samples from a pool.
fn second(pool: &[Observation], rate: f64, samples: usize, random: &mut Rng) -> Vec<Observation> {
    (0..samples).map(|_| Observation { weight: rate / samples as f64, ..pool[random.usize(..pool.len())] }).collect()
}

fn tick(finder: &mut Finder, samples: Vec<Observation>, host: &Host) -> usize {
    finder.tick(samples, Duration::from_secs(1), host, SystemTime::UNIX_EPOCH).len()
}

#[test]
fn a_day_of_ordinary_traffic_is_no_attack_and_what_it_has_taught_outlasts_a_restart() {
    let (random, host) = (&mut Rng::with_seed(seed()), Host { udp_ports: [UDP_PORT].into(), ..Host::default() });
    let mut pool = |packet: fn(&mut Rng) -> Packet| Vec::from_iter((0..5000).map(|_| observed(&packet(random))));
    let requests = pool(|random| {
        Packet::udp(client(random.u32(..1 << 17)), UDP_PORT).source_port(random.u16(32_768..)).data(&request(random))
    });
    let scans = pool(|random| Packet::syn(spoofed(random, false), random.u16(..)));
    let flood = pool(|random| Packet::udp(spoofed(random, false), UDP_PORT).payload(700));

    let mut finder = Finder::default();
    for time in 0..86_400 {
        // It goes from 300 to 30,000 a second and back, and trebles for one minute in twenty.
        let rate = 3000.0 * 10f64.powf(-(f64::from(time) / 86_400.0 * std::f64::consts::TAU).cos());
        let is_rush = time % 1200 >= 1140;
        let mut samples = second(
            &requests,
            rate * (0.7 + 0.6 * random.f64()) * if is_rush { 3.0 } else { 1.0 },
            if is_rush { 16 } else { 4 },
            random,
        );
        samples.extend(second(&scans, 50.0, 1, random));
        assert_eq!(tick(&mut finder, samples, &host), 0, "at {time} s");
    }
    let stored = serde_json::to_string(&finder).unwrap();
    assert!(stored.len() < 1 << 20);
    let mut finder: Finder = serde_json::from_str(&stored).unwrap();
    assert_eq!([(); 3].map(|()| tick(&mut finder, second(&flood, 100_000.0, 100, random), &host)), [0, 0, 1]);
}

#[test]
fn a_flood_that_looks_real_is_limited_only_when_the_service_overflows_and_only_to_what_that_reads() {
    let (random, mut host) = (&mut Rng::with_seed(seed()), Host { udp_ports: [UDP_PORT].into(), ..Host::default() });
    let query = |random: &mut Rng| {
        observed(
            &Packet::udp(spoofed(random, false), UDP_PORT).source_port(random.u16(32_768..)).data(&request(random)),
        )
    };
    let (pool, mut finder) = (Vec::from_iter((0..50_000).map(|_| query(random))), Finder::default());
    for rate in [[200.0; 20], [100_000.0; 20]].concat() {
        assert_eq!(tick(&mut finder, second(&pool, rate, 200, random), &host), 0);
    }
    host.overflow.insert(UDP_PORT, 60_000.0);
    assert_eq!((0..2).map(|_| tick(&mut finder, second(&pool, 100_000.0, 200, random), &host)).sum::<usize>(), 1);
    let rule = finder.rules(&host)[0].1.toml();
    assert!(rule.contains("rate = \"36000/s\"\nper = \"total\"") && rule.contains("state = \"new\""), "{rule}");
}
