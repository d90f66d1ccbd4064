use limiter::compile::Target;
use limiter_tests::packet::{self, Extension::*, Packet};

use super::rig::{Fate, Rig, from, ip, ms, rules, source};

fn v6() -> Packet {
    Packet::udp(ip("2001:db8:1::1"), 53)
}

#[test]
fn every_form_of_a_packet_meets_the_bucket_of_the_plain_form() {
    let forms = [
        ("one tag", from(1), from(1).vlans(1)),
        ("two tags", from(1), from(1).vlans(2)),
        ("four tags", from(1), from(1).vlans(4)),
        ("options", from(1), from(1).options(10)),
        ("a first fragment", from(1), from(1).payload(64).first_fragment()),
        ("a tagged IPv6 packet", v6(), v6().vlans(2)),
        ("two extensions", v6(), v6().extensions(&[HopByHop, DestinationOptions])),
        (
            "every extension",
            v6(),
            v6().extensions(&[HopByHop, DestinationOptions, Routing, Fragment, Authentication, DestinationOptions]),
        ),
        ("eight extensions", v6(), v6().extensions(&[DestinationOptions; 8])),
        ("a first IPv6 fragment", v6(), v6().payload(64).first_fragment()),
    ];
    let mut rig = Rig::new(&["match = 'udp/53'; rate = '2/s'"]);
    for (second, (name, plain, form)) in (0..).zip(&forms) {
        rig.at(ms(1000 * second));
        assert_eq!([form, plain, form, plain].map(|packet| rig.passes(packet)), [true, true, false, false], "{name}");
    }
    assert_eq!(rig.counted("limited"), 2 * forms.len() as u64);
}

#[test]
fn a_device_with_no_ethernet_header_meets_the_same_rules() {
    // A test run arrives on the loopback device.
    let target = Target { bare_interfaces: vec![7, 1], ..Target::default() };
    let mut rig = Rig::with(&rules(&["match = 'udp/53'; rate = '2/s'"]), target);
    assert_eq!(rig.burst(&from(1).no_ethernet(), 5), 2);
    assert_eq!(rig.burst(&v6().extensions(&[HopByHop]).no_ethernet(), 5), 2);
}

#[test]
fn later_fragments_meet_only_the_rules_that_name_no_port() {
    let mut rig = Rig::new(&["match = 'udp/53'; rate = '1/min'", "match = 'udp'; rate = '3/min'"]);
    for packet in [from(1), v6()] {
        assert_eq!(rig.burst(&packet.payload(64).later_fragment(), 5), 3);
    }
    assert_eq!((rig.rule("a").passed.packets, rig.rule("b").limited.packets), (0, 4));
}

#[test]
fn a_packet_that_is_cut_short_or_too_deep_is_dropped_under_its_own_reason() {
    let mut rig = Rig::new(&[]);
    let mut cuts = 0;
    for packet in
        [from(1), Packet::syn(source(1), 80).options(2), v6().extensions(&[Routing]), Packet::icmp(source(1), 8, 0)]
    {
        let frame = packet.bytes();
        for length in 14..14 + packet.ip_len() {
            assert_eq!(rig.fate(&frame[..length]), Fate::Drop, "{length} bytes of {packet:?}");
            cuts += 1;
        }
    }
    // A first fragment that ends before the TCP flags, in a frame whose padding looks like the rest.
    let mut tiny = Packet::syn(source(1), 80).first_fragment().bytes();
    tiny[17] = 28;
    assert_eq!(rig.fate(&tiny), Fate::Drop);
    assert_eq!(rig.counted("malformed"), cuts + 1);

    assert!(!rig.passes(&v6().extensions(&[DestinationOptions; 9])));
    assert!(!rig.passes(&from(1).vlans(5)));
    assert_eq!(rig.counted("too_deep"), 2);
}

#[test]
fn padding_is_no_part_of_a_packet() {
    let mut rig = Rig::new(&["rate = '1/min'"]);
    assert_eq!(rig.fate(&[from(1).bytes(), vec![0; 30]].concat()), Fate::Pass);
    assert_eq!(rig.rule("a").passed.bytes, from(1).ip_len() as u64);
}

#[test]
fn arp_and_neighbour_discovery_pass_a_source_that_is_over_its_limit() {
    let (mut rig, neighbour) = (Rig::new(&["rate = '1/min'"]), ip("2001:db8::2"));
    assert_eq!(rig.burst(&Packet::icmp(neighbour, 128, 0), 3), 1);
    for kind in 133..=137 {
        assert_eq!(rig.burst(&Packet::icmp(neighbour, kind, 0).ttl(255), 3), 3);
    }
    assert!(!rig.passes(&Packet::icmp(neighbour, 135, 0).ttl(254)), "one that was routed is ordinary");
    assert!((0..3).all(|_| rig.fate(&packet::arp("192.0.2.2".parse().unwrap())) == Fate::Pass));
    assert_eq!((rig.counted("neighbour_discovery"), rig.counted("not_ip")), (15, 3));
}

#[test]
fn packet_too_big_has_a_small_allowance_of_its_own() {
    let mut rig = Rig::new(&["match = 'icmp'; rate = '1/min'"]);
    for (second, router, kind, code) in [(0, source(1), 3, 4), (1, ip("2001:db8::2"), 2, 0)] {
        assert_eq!(rig.at(ms(1000 * second)).burst(&Packet::icmp(router, 1, 0), 3), 1);
        assert_eq!(rig.burst(&Packet::icmp(router, kind, code), 150), 100);
    }
}
