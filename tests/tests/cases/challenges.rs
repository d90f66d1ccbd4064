//! Truncated answers, limits that count handshakes, and bans that spare what an address can prove.

use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use limiter_ebpf::{
    abi::bans::{Ban, BanIndex},
    base::time::Nanos,
    net::address::Family,
};
use limiter_tests::{dns::QUERY, packet::Packet};

use super::rig::{Fate, Rig, from, ip, ms, source};

#[test]
fn an_excess_query_gets_itself_back_truncated_with_a_valid_checksum() {
    let (mut rig, mut random) = (Rig::new(&["rate = '0/s'; action = 'challenge'"]), fastrand::Rng::with_seed(17));
    for (turn, padding) in (0..40).chain([512 - QUERY.len()]).enumerate() {
        let (client, message) = ([source(1), ip("2001:db8:1::1")][turn % 2], QUERY.iter().copied());
        let message: Vec<_> = message.chain((0..padding).map(|_| random.u8(..))).collect();
        let query = Packet::udp(client, 53).data(&message).vlans(turn % 3).bytes();
        let Fate::Answer(frame) = rig.fate(&query) else { panic!("no answer to {query:02x?}") };
        let answer = SlicedPacket::from_ethernet(&frame).unwrap();
        let Some(TransportSlice::Udp(udp)) = answer.transport else { panic!("not UDP") };
        assert_eq!((udp.source_port(), udp.destination_port(), frame.len()), (53, 40_000, query.len()));
        assert_eq!(udp.payload(), [&message[..2], &[0x83], &message[3..]].concat());
        let checksum = match answer.net.unwrap() {
            NetSlice::Ipv4(net) => udp.to_header().calc_checksum_ipv4(&net.header().to_header(), udp.payload()),
            NetSlice::Ipv6(net) => udp.to_header().calc_checksum_ipv6(&net.header().to_header(), udp.payload()),
            NetSlice::Arp(_) => panic!("not IP"),
        };
        assert_eq!(udp.checksum(), checksum.unwrap());
        assert_eq!(rig.fate(&Packet::udp(client, 53).data(udp.payload()).bytes()), Fate::Drop);
    }
    assert_eq!((rig.counted("challenged"), rig.counted("limited"), rig.rule("a").limited.packets), (41, 41, 82));
}

#[test]
fn nothing_but_a_whole_query_between_two_hosts_is_answered() {
    let (mut rig, query) = (Rig::new(&["rate = '0/s'; action = 'challenge'"]), from(1).data(QUERY));
    let with = |at: usize, byte: u8| from(1).data(&[&QUERY[..at], &[byte], &QUERY[at + 1..]].concat());
    let others = [
        with(2, 0x29),
        with(5, 2),
        with(7, 1),
        from(1).data(&QUERY[..16]),
        from(1).data(&[QUERY, &[0; 500]].concat()),
        query.clone().source_port(0),
        query.clone().first_fragment(),
        query.clone().options(1),
        query.to(ip("224.0.0.251")),
        Packet::tcp(source(1), 53),
    ];
    others.iter().for_each(|packet| assert_eq!(rig.fate(&packet.bytes()), Fate::Drop, "{packet:?}"));
    // No listener can make it a cookie.
    assert!(rig.passes(&Packet::syn(source(1), 53)) && rig.counted("left_to_kernel") == 1);
}

#[test]
fn a_shared_limit_on_connections_counts_completed_handshakes_once_each() {
    let mut rig =
        Rig::new(&["match = 'tcp/443'; count = 'connections'; per = 'total'; rate = '5/day'; shed = 'random'"]);
    for n in 0..25_000 {
        assert!(
            rig.receive(&Packet::syn(source(n), 443)) && rig.receive(&Packet::tcp(source(n), 443).acknowledging(n))
        );
    }
    assert_eq!(rig.counted("left_to_kernel"), 5000);
    let syn = Packet::syn(source(1), 443);
    for _ in 0..5 {
        assert!(rig.connects(&syn));
        assert_eq!(rig.burst(&Packet::tcp(source(1), 443).acknowledging(7001), 10), 10);
    }
    assert!(!rig.connects(&syn));
    assert_eq!((rig.rule("a").passed.packets, rig.rule("a").limited.packets), (5, 1));
}

/// Bans source 1 as the daemon would, for the last offence, and says whether that was a proven one.
fn ban(rig: &mut Rig) -> bool {
    let is_proven = rig.engine.offences().pop().expect("an offence").is_proven != 0;
    let key = BanIndex::key_of(&rig.lists.ban_secret, Family::V4, source(1).into(), 32);
    rig.engine.set_ban(key, Some(Ban::new(Nanos(u64::MAX), 0).spoofable(!is_proven)));
    is_proven
}

#[test]
fn spoofed_syns_ban_nothing_that_the_address_can_prove_and_real_ones_ban_all() {
    let rule = "match = 'tcp/443'; count = 'connections'; rate = '10/s'; ban = { after = 100 }";
    let mut rig = Rig::new(&[rule, "match = 'tcp/81'; rate = '0/s'"]);
    let (syn, reply) = (Packet::syn(source(1), 443), Packet::udp(source(1), 50_000));
    assert!(rig.connects(&syn));
    rig.transmit(&reply.reversed());
    rig.burst(&syn.clone().source_port(9), 3000);
    assert!(!ban(&mut rig));
    rig.at(ms(1000)).burst(&syn.clone().source_port(9), 3000);
    let (open, stray) = (Packet::tcp(source(1), 443), Packet::tcp(source(1), 443).source_port(9));
    assert_eq!(rig.fates(&[open.clone(), reply.clone(), stray, from(1), Packet::syn(source(1), 81)]), "PPDDD");

    assert_eq!((1..=200).filter(|&port| rig.connects(&syn.clone().source_port(1000 + port))).count(), 10);
    assert!(ban(&mut rig));
    assert_eq!(rig.at(ms(5000)).fates(&[open, syn, reply]), "DDP");
}

#[test]
fn a_ban_for_datagrams_spares_the_flows_that_did_not_cause_it() {
    let mut rig = Rig::new(&["match = 'udp/53'; per = 'source, source_port'; rate = '400/s'; ban = { after = 5000 }"]);
    let (player, spoofed) = (from(1), from(1).source_port(9));
    for flow in [&player, &spoofed] {
        assert!(rig.receive(flow));
        rig.transmit(&flow.reversed());
    }
    rig.burst(&spoofed, 6000);
    assert!(!ban(&mut rig));
    rig.burst(&spoofed, 4);
    assert_eq!(rig.at(ms(2000)).fates(&[player, spoofed, from(1).source_port(10)]), "PDD");
}
