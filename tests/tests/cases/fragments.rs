use std::net::IpAddr;

use limiter_tests::packet::Packet;

use super::rig::{Rig, from, ip, ms, rules, source};

fn both(number: u32) -> [IpAddr; 2] {
    [source(number), ip(&format!("2001:db8:{number:x}::1"))]
}

/// Sends a datagram's fragments, and says whether all of them pass or none does. Anything else is `None`.
fn whole(rig: &mut Rig, datagram: &Packet, is_reversed: bool) -> Option<bool> {
    let mut fragments = datagram.fragments();
    if is_reversed {
        fragments.reverse();
    }
    let fates = rig.fates(&fragments);
    Some(fates.contains('P')).filter(|&passes| passes != fates.contains('D'))
}

#[test]
fn every_fragment_has_the_verdict_of_the_first_and_counts_under_its_rule() {
    for algorithm in ["token-bucket", "fixed-window", "sliding-window"] {
        let mut rig = Rig::new(&[&format!("match = 'udp/53'; rate = '20/day'; algorithm = '{algorithm}'")]);
        for source in both(1) {
            let send = |id| whole(&mut rig, &Packet::udp(source, 53).payload(8000).id(id), false).unwrap();
            assert_eq!(Vec::from_iter((0..5).map(send)), [true, true, true, false, false], "{algorithm}");
        }
        let rule = rig.rule("a");
        assert_eq!((rule.passed.packets, rule.limited.packets, rig.counted("limited")), (36, 24, 24));
    }
}

#[test]
fn a_limit_in_bytes_holds_against_the_largest_datagrams() {
    for keys in ["", "per = 'total'", "algorithm = 'fixed-window'"] {
        let mut rig = Rig::new(&[&format!("match = 'udp/53'; rate = '2Mbit/s'; {keys}")]);
        let send = |&id: &u16| whole(rig.at(ms(u64::from(id) * 100)), &from(1).payload(65_000).id(id), false).unwrap();
        let bytes = (0..50).filter(send).count() * 65_000;
        assert!((950_000..=250_000 * 6).contains(&bytes), "{keys}: {bytes}");
    }
}

#[test]
fn a_datagram_that_does_not_tell_its_length_is_finished_and_then_paid_for() {
    for (source, request) in both(1).into_iter().zip([8, 128]) {
        let mut rig = Rig::new(&["match = 'icmp'; icmp_type = 'echo-request'; rate = '10/s'"]);
        let ping = |id| Packet::icmp(source, request, 0).payload(8000).id(id);
        let passed = (0..100).filter(|&id| whole(rig.at(ms(u64::from(id) * 100)), &ping(id), false).unwrap()).count();
        assert_eq!(passed, (10 + 100usize).div_ceil(6));
    }
}

#[test]
fn one_first_fragment_lets_no_more_than_a_datagram_past_the_limit() {
    let mut rig = Rig::new(&["match = 'udp/53'; rate = '10/day'"]);
    assert!(rig.passes(&from(1).first_fragment()));
    assert_eq!(rig.burst(&from(1).later_fragment(), 500), 9 + 128);
}

#[test]
fn a_plain_drop_by_source_port_takes_the_later_fragments_too() {
    let mut rig = Rig::new(&["match = 'udp'; source_port = 389; rate = '0/s'"]);
    for source in both(1) {
        let datagram = |port| Packet::udp(source, 5000).source_port(port).payload(3000).id(port);
        assert_eq!([389, 390].map(|port| whole(&mut rig, &datagram(port), false)), [Some(false), Some(true)]);
    }
    assert_eq!(rig.rule("a").limited.packets, 6);
}

#[test]
fn a_client_within_its_limit_may_send_its_fragments_in_any_order_and_pays_once() {
    for traffic in ["udp/53", "udp"] {
        let mut rig = Rig::new(&[&format!("match = '{traffic}'; rate = '1245/day'")]);
        for source in both(1) {
            let datagram = |id| Packet::udp(source, 53).payload(if id == 0 { 65_000 } else { 8000 }).id(id);
            assert!((0..=200).all(|id| whole(&mut rig, &datagram(id), true) == Some(true)), "{traffic}");
            assert!(!rig.passes(&Packet::udp(source, 53)), "{traffic}");
        }
    }
}

#[test]
fn orphans_take_under_half_of_the_kernels_memory_and_leave_room_for_clients() {
    for (family, timeout) in [(0, 30), (1, 60)] {
        let mut rig = Rig::new(&["match = 'udp/53'; rate = '1000/s'"]);
        let datagram = |number, id| Packet::udp(both(number)[family], 53).payload(4000).id(id);
        let orphan = |number, id| datagram(number, id).later_fragment().payload(1400);
        let one_source = (0..500).filter(|&id| rig.passes(&orphan(1, id))).count();
        assert_eq!((one_source, whole(&mut rig, &datagram(2, 0), true)), (16, Some(true)));

        let mut spoofed = 0;
        for n in 0..timeout * 20 {
            spoofed += rig.at(ms(u64::from(n) * 50)).burst(&orphan(100 + n, 0), 3);
            assert_eq!(whole(&mut rig, &datagram(2, 1 + n as u16), true), Some(true));
        }
        assert!((one_source + spoofed) * 4400 < 2 << 20, "{spoofed}");
        assert_eq!(rig.counted("orphan_fragment") as usize + one_source + spoofed, 500 + timeout as usize * 60);

        // A newcomer loses its first such datagram whole, and no more.
        rig.burst(&orphan(3, 0), 100);
        assert_eq!([0, 1].map(|id| whole(&mut rig, &datagram(4, id), true)), [Some(false), Some(true)]);
    }
}

#[test]
fn fragments_keep_their_verdict_across_a_change_of_policy() {
    let mut rig = Rig::new(&["match = 'udp/53'; rate = '2/day'"]);
    let [passed, refused] = [1, 2].map(|id| from(1).payload(2000).id(id).fragments());
    assert_eq!(rig.fates(&[passed[0].clone(), refused[0].clone()]), "PD");
    ["rate = '0/s'", "match = 'tcp'; rate = '5/s'"].into_iter().for_each(|keys| rig.change(&rules(&[keys])));
    assert_eq!(rig.fates(&[passed[1].clone(), refused[1].clone()]), "PD");
    assert_eq!(rig.counted("internal_error"), 0);
}
