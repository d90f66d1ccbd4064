//! Replies, and the state of flows.

use std::{net::IpAddr, time::Duration};

use limiter::compile::lists::Listed;
use limiter_ebpf::abi::policy::Listing;
use limiter_tests::packet::{ACK, FIN, Packet, RST, SYN};

use super::rig::{Rig, from, ip, ms, source};

const NOTHING: &str = "rate = '0/s'";

fn peers() -> [IpAddr; 2] {
    [source(1), ip("2001:db8:1::1")]
}

/// The ICMP error that a router would send about a packet.
fn error_about(sent: &Packet, family: IpAddr) -> Packet {
    let error = if family.is_ipv4() { Packet::icmp(source(9), 11, 0) } else { Packet::icmp(ip("2001:db8:9::1"), 3, 0) };
    error.data(&sent.clone().no_ethernet().bytes())
}

#[test]
fn replies_and_their_errors_meet_no_rule_and_nothing_else_passes_for_one() {
    let mut rig = Rig::new(&[NOTHING]);
    for peer in peers() {
        let (datagram, segment) =
            (Packet::udp(peer, 50_000).source_port(53), Packet::tcp(peer, 50_001).source_port(443));
        let [request, reply] = if peer.is_ipv4() { [8, 0] } else { [128, 129] }.map(|kind| Packet::icmp(peer, kind, 0));
        let sent = [datagram.reversed(), segment.reversed().flags(SYN), request.reversed()];
        let errors = sent.each_ref().map(|sent| error_about(sent, peer));
        let replies =
            [&[datagram.clone(), segment.clone().flags(SYN | ACK), segment.clone().vlans(1), reply][..], &errors]
                .concat();
        assert_eq!(rig.fates(&replies), "DDDDDDD");
        sent.iter().for_each(|packet| rig.transmit(packet));
        assert_eq!(rig.fates(&replies), "PPPPPPP");

        let elsewhere = if peer.is_ipv4() { ip("192.0.2.9") } else { ip("2001:db8::9") };
        let others = [
            datagram.clone().source_port(54),
            datagram.to(elsewhere),
            segment.flags(SYN),
            request,
            errors[0].clone().to(elsewhere),
        ];
        assert_eq!(rig.fates(&others), "DDDDD");
    }
    assert_eq!((rig.counted("reply"), rig.rule("a").passed.packets), (14, 0));
}

#[test]
fn a_rule_can_limit_replies_too_and_a_block_always_does() {
    let mut rig = Rig::new(&["rate = '2/day'; replies = true", "rate = '1/day'"]);
    rig.transmit(&from(1).reversed());
    assert_eq!((rig.burst(&from(1), 5), rig.burst(&from(2), 5)), (2, 1));
    rig.lists.recent = vec![Listed::permanent(source(3).into(), Listing::BLOCK)];
    rig.apply(None);
    rig.transmit(&from(3).reversed());
    assert!(!rig.passes(&from(3)));
}

#[test]
fn a_flow_lasts_while_it_is_used_and_an_idle_connection_for_days() {
    let (mut rig, segment) = (Rig::new(&[NOTHING]), Packet::tcp(source(1), 50_000));
    [from(1).reversed(), segment.reversed().flags(SYN), segment.reversed()].iter().for_each(|sent| rig.transmit(sent));
    assert!((0..10).all(|turn| rig.at(ms(turn * 100_000 + 20_000)).receive(&from(1))));
    assert!(!rig.at(ms(1_100_000)).passes(&from(1)));
    assert!(rig.at(Duration::from_secs(4 * 24 * 3600)).passes(&segment));
    rig.transmit(&segment.reversed().flags(FIN | ACK));
    assert!(!rig.at(Duration::from_secs(4 * 24 * 3600 + 130)).passes(&segment));
}

#[test]
fn no_flood_makes_an_answer_a_start_or_pushes_a_reply_out() {
    let mut rig = Rig::new(&["rate = '1/day'; from = '203.0.113.0/24'"]);
    let [own, early, late] = [1, 2, 3].map(|host| Packet::udp(ip(&format!("203.0.113.{host}")), 40_000 + host));
    let late = late.source_port(7);
    rig.transmit(&own.reversed());
    assert!(rig.receive(&early) && rig.receive(&late));
    // The answer may leave from another address than was asked.
    let elsewhere = early.clone().to(ip("192.0.2.9"));
    rig.transmit(&elsewhere.reversed());
    for n in 0..crate::SPOOFED / 2 {
        let query = Packet::udp(source(n), 40_003);
        rig.receive(&query);
        rig.transmit(&query.reversed());
    }
    [&early, &late].iter().for_each(|query| rig.transmit(&query.reversed()));
    assert_eq!(rig.fates(&[early, elsewhere, late, own.clone(), own]), "DDDPP");
}

#[test]
fn a_segment_is_invalid_unless_it_is_of_a_connection_or_completes_one() {
    let mut rig = Rig::new(&["rate = '0/s'; state = 'invalid'"]);
    for peer in peers() {
        let segment = Packet::tcp(peer, 443).acknowledging(7001);
        let strays = [ACK, RST, SYN | ACK, FIN | ACK, SYN | FIN, 0].map(|flags| segment.clone().flags(flags));
        assert_eq!(rig.fates(&strays), "DDDDDD");
        assert!(rig.receive(&segment.clone().flags(SYN)));
        rig.transmit(&segment.reversed().flags(SYN | ACK).seq(7000));
        // Neither a guess, nor the bare ACK that it may draw, makes a connection.
        let guess = segment.clone().acknowledging(7002);
        rig.transmit(&segment.reversed());
        assert!(!rig.receive(&guess) && rig.receive(&segment) && rig.receive(&guess));
        assert_eq!(rig.fates(&strays[..4]), "PPPP");
        assert!(rig.passes(&segment.clone().source_port(1).later_fragment()) && !rig.passes(&segment.source_port(1)));
    }
}

#[test]
fn a_datagram_is_new_until_its_flow_has_been_answered() {
    let mut rig =
        Rig::new(&["match = 'udp'; count = 'connections'; rate = '2/day'", "state = 'established'; rate = '5/day'"]);
    assert!(rig.receive(&from(1)) && rig.receive(&from(1)) && !rig.receive(&from(1)));
    rig.transmit(&from(1).reversed());
    assert_eq!((rig.burst(&from(1), 9), rig.burst(&from(1).source_port(9), 9)), (5, 0));
}

#[test]
fn default_deny_can_let_established_flows_through() {
    let mut rig =
        Rig::new(&["rate = '0/s'; unless = [{ state = 'established' }, { match = 'tcp/443', state = 'new' }]"]);
    assert!(rig.connects(&Packet::syn(source(1), 443)) && rig.passes(&Packet::tcp(source(1), 443)));
    assert_eq!(rig.fates(&[Packet::tcp(source(2), 443), Packet::syn(source(1), 80), from(1)]), "DDD");
}

#[test]
fn a_source_that_has_completed_a_handshake_outranks_a_spoofed_flood() {
    let mut rig = Rig::new(&["match = 'udp'; per = 'total'; rate = '1000/s'"]);
    let client = |n: u32| ip(&format!("203.0.113.{n}"));
    assert!((0..100).all(|n| rig.connects(&Packet::syn(client(n), 443))));
    let mut served = [0, 0];
    for step in 0..60_000 {
        rig.at(Duration::from_micros(u64::from(step) * 50)).passes(&from(step));
        if step >= 20_000 && step % 200 == 0 {
            let n = (step - 20_000) / 200;
            served[n as usize % 2] += u32::from(rig.passes(&Packet::udp(client(n / 2 + n % 2 * 100), 53)));
        }
    }
    assert!(served[0] == 100 && served[1] < 30, "{served:?}");
}
