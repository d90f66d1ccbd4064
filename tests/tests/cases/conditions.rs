//! Each condition, in both families and every form of packet.

use limiter::compile::Target;
use limiter_tests::packet::{ACK, Extension::*, FIN, Packet, RST, SYN};

use super::rig::{Rig, from, ip, ms, rules, source};

const QUERY: &[u8] = b"\xff\xff\xff\xffTSource Engine Query\0";

#[test]
fn each_condition_holds_in_both_families_and_through_tags_options_and_extensions() {
    let mut seconds = 0;
    let long: Vec<u8> = (1..=64).collect();
    let hex: String = long.iter().map(|byte| format!("{byte:02x}")).collect();
    let far = format!("payload = '{hex}'; payload_offset = 1003");
    let mut rig = Rig::new(&[]);
    for source in [source(1), ip("2001:db8:1::1")] {
        let (udp, tcp) = (|| Packet::udp(source, 53), || Packet::tcp(source, 80));
        let icmp = |v4, v6| Packet::icmp(source, if source.is_ipv4() { v4 } else { v6 }, 0);
        let padded = |bytes: &[u8]| [&[0; 1003], bytes].concat();
        // The keys, the packets that meet them, and those that do not.
        let rows: [(&str, Vec<Packet>, Vec<Packet>); _] = [
            (
                "source_port = '0,123,1000-1009'",
                vec![udp().source_port(0), tcp().source_port(123), udp().source_port(1009).first_fragment()],
                vec![udp().source_port(1010), udp().source_port(123).later_fragment(), icmp(0, 129)],
            ),
            (
                "length = '1000-1200'",
                vec![udp().payload(1000), icmp(8, 128).payload(1000)],
                vec![udp(), tcp().payload(1200)],
            ),
            ("ttl = '<10'", vec![udp().ttl(9), udp().ttl(0).later_fragment()], vec![udp().ttl(10), tcp().ttl(255)]),
            (
                "tcp_flags = 'syn,ack'",
                vec![tcp().flags(SYN | ACK), tcp().flags(0xff)],
                vec![tcp(), tcp().flags(SYN), udp()],
            ),
            (
                "tcp_flags = 'none'",
                vec![tcp().flags(0)],
                vec![tcp().flags(FIN), udp(), tcp().flags(0).later_fragment()],
            ),
            ("tcp_flags = 'rst,!ack'", vec![tcp().flags(RST)], vec![tcp().flags(RST | ACK)]),
            ("icmp_type = 'echo-reply'", vec![icmp(0, 129)], vec![icmp(129, 0), icmp(0, 129).later_fragment(), udp()]),
            (
                "fragment = true",
                vec![udp().first_fragment(), tcp().later_fragment(), udp().later_fragment()],
                vec![udp()],
            ),
            (
                "match = 'ip/47,253'",
                vec![Packet::other(source, 47), Packet::other(source, 253)],
                vec![Packet::other(source, 50)],
            ),
            (
                "payload = 'ff ff ?? ff 54'",
                vec![udp().data(QUERY), tcp().data(&QUERY[..5]), udp().data(b"\xff\xff\0\xffT")],
                vec![udp().data(&QUERY[..4]), udp().data(&QUERY[1..]), udp(), udp().data(QUERY).later_fragment()],
            ),
            ("payload = '00 00'; payload_offset = 7", vec![udp().payload(9)], vec![udp().payload(8), tcp()]),
            (&far, vec![udp().data(&padded(&long))], vec![udp().data(&padded(&long[..63])), udp().data(&long)]),
        ];
        for (keys, meeting, others) in rows {
            rig.change(&rules(&[&format!("{keys}; rate = '0/s'")]));
            for (packet, passes) in
                meeting.into_iter().map(|it| (it, false)).chain(others.into_iter().map(|it| (it, true)))
            {
                let longer = if source.is_ipv4() {
                    packet.clone().options(10)
                } else {
                    packet.clone().extensions(&[HopByHop, Routing])
                };
                for form in [packet.clone(), packet.vlans(3), longer] {
                    // By then the fragments before it are forgotten.
                    seconds += 10;
                    assert_eq!(rig.at(ms(seconds * 1000)).passes(&form), passes, "{keys}: {form:?}");
                }
            }
        }
    }
}

#[test]
fn a_payload_starts_after_the_tcp_options_and_ends_before_the_padding() {
    let mut rig = Rig::new(&["payload = '01 02'; rate = '0/s'"]);
    let mut with_options = Packet::tcp(source(1), 80).data(&[1, 1, 1, 1, 1, 2]).bytes();
    with_options[46] = 0x60;
    let padded = [from(1).data(&[1]).bytes(), vec![2; 17]].concat();
    assert_eq!([with_options, padded].map(|frame| rig.fate(&frame) == super::rig::Fate::Pass), [false, true]);
}

#[test]
fn conditions_hold_on_a_device_with_no_ethernet_header() {
    let target = Target { bare_interfaces: vec![1], ..Target::default() };
    let mut rig = Rig::with(&rules(&["ttl = 64; payload = 'ffffffff54'; rate = '0/s'"]), target);
    let packets =
        [from(1).data(QUERY), Packet::udp(ip("2001:db8::7"), 53).data(QUERY), from(1).data(QUERY).ttl(9), from(1)];
    assert_eq!(rig.fates(&packets.map(Packet::no_ethernet)), "DDPP");
}

#[test]
fn game_queries_are_limited_apart_from_play_on_the_same_port() {
    let mut rig = Rig::new(&[
        "match = 'udp/53'; payload = 'ff ff ff ff 54'; per = 'total'; rate = '5/min'",
        "match = 'udp/53'; unless = { payload = 'ff ff ff ff 54' }; rate = '100/min'",
    ]);
    assert_eq!((0..50).filter(|&n| rig.passes(&from(n).data(QUERY))).count(), 5);
    assert_eq!(rig.burst(&from(1).payload(60), 150), 100);
}

#[test]
fn a_source_and_its_port_are_a_flow() {
    let mut rig = Rig::new(&["per = ['source', 'source_port']; rate = '2/min'"]);
    let flows = [
        from(1).source_port(1),
        from(1).source_port(2),
        from(2).source_port(1),
        Packet::udp(source(1), 54).source_port(1),
    ];
    assert_eq!(flows.map(|flow| rig.burst(&flow, 5)), [2, 2, 2, 0]);
}

#[test]
fn a_thousand_rules_load_with_sixty_four_on_one_port_and_each_meets_its_own_packets() {
    // Those on one port differ in their payload, whose length varies, and some have more conditions.
    let prefix = |n: u32| [vec![n as u8], vec![0xee; n as usize % 13]].concat();
    let rule = |n: u32| {
        let hex: String = prefix(n).iter().map(|byte| format!("{byte:02x}")).collect();
        let more = ["", "ttl = 64", "source_port = '>1023'", "unless = { ttl = 1, length = '>1000' }"][n as usize % 4];
        format!(
            "[[rule]]\nname = {n}\nmatch = 'udp/{}'\npayload = '{hex}'\nrate = '{}/min'\n{more}\n",
            1000 + n / 64,
            1 + n % 3
        )
    };
    let mut rig = Rig::with(&(0..1000).map(rule).collect::<String>(), Target::default());
    for n in (0..1000).step_by(7) {
        let packet = Packet::udp(source(1), 1000 + n as u16 / 64).data(&prefix(n));
        assert_eq!(rig.burst(&packet, 4), 1 + n as usize % 3, "{n}");
    }
    assert_eq!(rig.burst(&Packet::udp(source(1), 1000).data(&[200]), 4), 4);
}
