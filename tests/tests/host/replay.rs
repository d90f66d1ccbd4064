//! `replay`, on captures that are built here.

use std::{net::IpAddr, path::Path, time::Duration};

use limiter::{
    config::Config,
    lists::{configured::ConfiguredLists, feed::FeedCopies},
    sim::replay::{Replay, ReplayReport},
};
use limiter_tests::{
    packet::Packet,
    pcap::{ETHERNET, Pcap},
};

use crate::cases::rig::{from, ip, ms, rules, source};

fn attempt(config: &str, file: &[u8]) -> anyhow::Result<ReplayReport> {
    let config = Config::parse(config)?;
    Replay::new(&config, &ConfiguredLists::read(&config, Path::new(""), &FeedCopies::new(Path::new("")))?, &[])?
        .run(file, 10)
}

fn replay(config: &str, packets: impl IntoIterator<Item = (Duration, Packet)>) -> ReplayReport {
    let mut packets = Vec::from_iter(packets);
    packets.sort_by_key(|(time, _)| *time);
    let mut file = Pcap::new(ETHERNET, 128);
    packets.iter().for_each(|(time, packet)| file.add(*time, &packet.bytes()));
    attempt(config, &file.bytes).unwrap()
}

/// Evenly, for some seconds.
fn steady(packet: Packet, rate: u32, seconds: u32) -> impl Iterator<Item = (Duration, Packet)> {
    (0..rate * seconds).map(move |n| (Duration::from_secs(n.into()) / rate, packet.clone()))
}

fn dropped_from(report: &ReplayReport, source: IpAddr) -> u64 {
    report.sources.iter().find(|row| row.address.contains(&source.into())).expect("a listed source").dropped
}

#[test]
fn every_kind_of_link_and_a_short_snap_length_give_the_same_result() {
    let config = rules(&["rate = '3000B/min'; match = 'udp/53, tcp/443'"]);
    let packets = [from(1).payload(972), Packet::syn(ip("2001:db8:7::1"), 443).payload(940)];
    // The link type, and the bytes that come before and after the protocol in its header.
    let links: [(u32, Option<[&[u8]; 2]>); 4] =
        [(ETHERNET, Some([&[0; 12], &[]])), (113, Some([&[0; 14], &[]])), (276, Some([&[], &[0; 18]])), (101, None)];
    for ((link, header), snaplen) in links.into_iter().flat_map(|link| [(link, 74), (link, 65535)]) {
        let mut file = Pcap::new(link, snaplen);
        for frame in packets.iter().cycle().take(20).map(Packet::bytes) {
            let header = header.map(|[before, after]| [before, &frame[12..14], after].concat()).unwrap_or_default();
            file.add(ms(0), &[&header, &frame[14..]].concat());
        }
        let status = attempt(&config, &file.bytes).unwrap().status;
        assert_eq!((status.passed.bytes, status.dropped.packets), (6000, 14), "link {link}, snap length {snaplen}");
    }
}

#[test]
fn ppp_is_read_in_each_of_its_framings() {
    let config = rules(&["rate = '2/min'; match = 'udp/53'"]);
    let packets = [(0x21, from(1)), (0x57, Packet::udp(ip("2001:db8:7::1"), 53))];
    // The link type, what comes before the protocol's last byte, and the same for a packet that was sent.
    let links: [(_, &[u8], Option<&[u8]>); _] = [
        (9, &[0xff, 3, 0], None),
        (9, &[], None),
        (50, &[0xff, 3, 0], None),
        (51, &[0x11, 0, 0, 1, 0, 50, 0], None),
        (166, &[0, 3, 0], Some(&[1, 3, 0])),
        (204, &[0, 0xff, 3, 0], Some(&[1, 0xff, 3, 0])),
    ];
    for (link, received, sent) in links {
        let mut file = Pcap::new(link, 128);
        for (protocol, packet) in packets.iter().cycle().take(10) {
            let rest = [&[*protocol], &packet.bytes()[14..]].concat();
            [received].into_iter().chain(sent).for_each(|header| file.add(ms(0), &[header, &rest].concat()));
        }
        let ReplayReport { status, capture, .. } = attempt(&config, &file.bytes).unwrap();
        let outgoing = 10 * u64::from(sent.is_some());
        assert_eq!((status.passed.packets, status.dropped.packets, capture.outgoing), (4, 6, outgoing), "link {link}");
    }
}

#[test]
fn what_cannot_be_judged_is_counted_and_a_cut_file_is_read_to_its_end() {
    let (config, frame) = (rules(&["rate = '1/s'"]), from(1).bytes());
    let mut file = Pcap::new(ETHERNET, 36);
    file.add(ms(0), &frame);
    assert_eq!(attempt(&config, &file.bytes).unwrap().capture.clipped, 1);

    let mut file = Pcap::new(113, 128);
    for (time, direction) in [(5000, 0), (5000, 4), (0, 0), (5000, 0)] {
        file.add(ms(time), &[&[0, direction], &frame[..]].concat());
    }
    let ReplayReport { status, capture, .. } = attempt(&config, &file.bytes[..file.bytes.len() - 1]).unwrap();
    assert_eq!((capture.outgoing, capture.out_of_order, status.passed.packets, status.dropped.packets), (1, 1, 1, 1));
    assert!(capture.damage.unwrap().contains("middle of a packet"));

    let mut wireless = Pcap::new(105, 128);
    wireless.add(ms(0), &frame);
    for (file, word) in [(&b""[..], "not a pcap"), (b"\x1f\x8b\x08\0", "zcat"), (&wireless.bytes, "link type")] {
        assert!(attempt(&config, file).err().unwrap().to_string().contains(word), "{word}");
    }
}

#[test]
fn a_packet_is_left_out_only_if_its_rules_read_a_part_of_its_payload_that_was_not_captured() {
    let query = |port| Packet::udp(source(1), port).data(&[&[0xff; 4][..], &[0; 200], b"late"].concat());
    let config = rules(&[
        "match = 'udp/1'; payload = 'ffffffff'; rate = '0/s'",
        "match = 'udp/2'; payload = '6c617465'; payload_offset = 204; rate = '0/s'",
    ]);
    let ReplayReport { status, capture, .. } = replay(&config, [1, 2, 3].map(|port| (ms(0), query(port))));
    assert_eq!((status.dropped.packets, capture.clipped, status.passed.packets), (1, 1, 1));
}

#[test]
fn a_damaged_file_never_panics() {
    let mut file = Pcap::new(276, 128);
    (0..20).for_each(|n| file.add(ms(n), &[&[8, 0][..], &[0; 18], &from(1).bytes()[14..]].concat()));
    let config = format!("memory = '1MB'\n{}", rules(&["rate = '5/s'; action = 'reject'; ban = { after = 2 }"]));
    let mut random = fastrand::Rng::with_seed(6);
    let read = (0..150).filter(|_| {
        let mut bytes = file.bytes.clone();
        (0..12).for_each(|_| bytes[random.usize(..file.bytes.len())] = random.u8(..));
        attempt(&config, &bytes).is_ok_and(|report| report.capture.packets > 0)
    });
    assert!(read.count() > 50);
}

#[test]
fn rates_give_the_peak_and_the_percentile_of_each_source() {
    let crowd = (1..=200).flat_map(|n| steady(from(n), n.div_ceil(2), 3));
    let report =
        replay(&rules(&["rate = '50/s'", "rate = '1M/s'; per = 'total'"]), crowd.chain(steady(from(999), 700, 1)));
    let rates: Vec<_> = report.rates.iter().map(|rates| (rates.p99, rates.peak, rates.estimated)).collect();
    assert_eq!(rates, [(100, 700, false), (10_800, 10_800, false)]);
}

#[test]
fn bans_and_lists_take_part() {
    let config = format!(
        "block = '100.64.0.9'\nservice = {{ name = 'web', match = 'tcp/80' }}\n{}",
        rules(&["rate = '10/min'; ban = { after = 20, for = '5s' }"])
    );
    let others = [(1, 80), (1, 22), (9, 22)].map(|(n, port)| (ms(3000), Packet::syn(source(n), port)));
    let status = replay(&config, steady(from(1), 100, 1).chain(others).chain([(ms(20_000), from(1))])).status;
    let counts = ["within_limits", "limited", "banned", "blocked"].map(|reason| status.reasons[reason].packets);
    assert_eq!((counts, status.lists.bans), ([11, 22, 70, 1], 1));
}

#[test]
fn the_ten_heaviest_are_found_among_a_million_spoofed_sources() {
    let mut file = Pcap::new(ETHERNET, 128);
    let mut frame = from(0).bytes();
    for n in 0..1_000_000u32 {
        // The lightest of the ten sends 200 packets, and the heaviest 2,000.
        let heavy = (1..=10).filter(|rank| n % 5000 < *rank).map(|rank| 0xcb00_7100 + rank);
        for source in heavy.chain([0x6440_0000 + n]) {
            frame[26..30].copy_from_slice(&source.to_be_bytes());
            file.add(Duration::from_micros(n.into()), &frame);
        }
    }
    let report = attempt(&rules(&["rate = '100/s'; burst = 50"]), &file.bytes).unwrap();
    let top: Vec<_> = report.sources.iter().map(|row| (row.address.to_string(), row.passed + row.dropped)).collect();
    assert_eq!(top[..9], Vec::from_iter((2..=10).rev().map(|rank| (format!("203.0.113.{rank}"), 200 * rank))));
    assert_eq!(top[9].0, "203.0.113.1");
    let rates = &report.rates[0];
    assert!(rates.estimated && rates.p99 == 1 && (1980..=2000).contains(&rates.peak), "{}", rates.peak);
}

const RECIPES: &str = include_str!("../../../docs/recipes.md");

#[test]
fn each_recipe_serves_a_client_and_holds_a_flood() {
    let (client, flooder) = (ip("198.51.100.1"), ip("203.0.113.1"));
    let recipes: Vec<_> = RECIPES.split("```toml").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    type Build = fn(IpAddr) -> Packet;
    let loads: [(Build, u32); 3] = [
        (|from| Packet::udp(from, 53), 1000),
        (|from| Packet::udp(from, 27015).payload(200), 390),
        (|from| Packet::syn(from, 443), 20),
    ];
    assert_eq!(recipes.len(), loads.len());
    for (recipe, (packet, rate)) in recipes.into_iter().zip(loads) {
        let report = replay(recipe, steady(packet(client), rate, 2).chain(steady(packet(flooder), 25_000, 2)));
        assert_eq!(dropped_from(&report, client), 0, "{recipe}");
        assert!(dropped_from(&report, flooder) > 45_000, "{recipe}");
    }
}

#[test]
fn each_translation_admits_what_the_other_tool_would() {
    // Of a flood that lasts two seconds: the burst, and what is earned before its last packet.
    let expected = [2049, 204, 5, 3145, 219, 219, 204, 40, 20];
    let rows = RECIPES
        .split("### Matches")
        .next()
        .unwrap()
        .lines()
        .filter_map(|line| line.strip_suffix("` |")?.rsplit_once("| `--"));
    let admitted = rows.map(|(_, flags)| {
        let keys = flags.split(" --").map(|flag| flag.replacen(' ', " = '", 1) + "'").collect::<Vec<_>>().join(";");
        let port = flags.split_once("tcp/").and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
        let packet = port.map_or(from(1).payload(972), |port| Packet::syn(ip("198.51.100.1"), port));
        replay(&rules(&[&keys]), steady(packet, 5000, 2)).status.passed.packets
    });
    // Of a shared limit, a flooder leaves a little for the other sources.
    let admitted: Vec<_> = admitted.collect();
    let close = |(ours, theirs): (&u64, u64)| (theirs - theirs / 15..=theirs).contains(ours);
    assert!(admitted.len() == expected.len() && admitted.iter().zip(expected).all(close), "{admitted:?}");
}
