//! What a rule that delays lets in. The queues themselves are tested across a veth.

use limiter_tests::packet::Packet;

use crate::cases::rig::{Rig, from, ip, ms};

#[test]
fn it_admits_its_burst_and_what_can_leave_within_the_longest_delay() {
    for (keys, at_once, waiting) in
        [("", 1, 30), ("burst = 5", 5, 30), ("per = 'total'", 1, 30), ("warmup = '10s'", 1, 9)]
    {
        let mut rig = Rig::new(&[&format!("rate = '100/s'\naction = 'delay'\nmax_delay = '300ms'\n{keys}")]);
        assert_eq!(rig.burst(&from(1), 100), at_once + waiting, "{keys}");
        assert_eq!([rig.counted("within_limits"), rig.counted("delayed")], [at_once as u64, waiting as u64], "{keys}");
        assert_eq!(rig.status().rules[0].passed.packets, (at_once + waiting) as u64, "{keys}");
    }
}

#[test]
fn a_source_within_its_rate_never_waits() {
    let mut rig = Rig::new(&["rate = '100/s'\naction = 'delay'"]);
    rig.burst(&from(1), 100);
    assert_eq!(rig.trace(&from(2), &[0, 10, 20, 30]), "PPPP");
    assert_eq!(rig.counted("delayed"), 50);
}

#[test]
fn bytes_wait_by_their_length_and_connections_by_their_syns() {
    let mut rig = Rig::new(&[
        "match = 'udp'\nrate = '100kB/s'\naction = 'delay'\nmax_delay = '100ms'",
        "match = 'tcp'\ncount = 'connections'\nrate = '10/s'\naction = 'delay'",
    ]);
    assert_eq!(rig.burst(&from(1).payload(972), 100), 11);
    assert_eq!(rig.at(ms(50)).burst(&from(1).payload(972), 100), 5);
    assert_eq!(rig.burst(&Packet::syn(ip("203.0.113.7"), 80), 100), 6);
    assert_eq!(rig.burst(&Packet::tcp(ip("203.0.113.7"), 80), 100), 100);
}
