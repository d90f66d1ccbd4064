//! Rules whose rate is zero.

use limiter::compile::Target;
use limiter_tests::packet::Packet;

use super::rig::{Fate, Rig, from, ip, rules, source};

#[test]
fn reflections_are_dropped_by_their_source_port_with_no_table_and_at_no_cost_to_other_rules() {
    let mut rig = Rig::new(&["rate = '2/min'", "match = 'udp'; source_port = '123,389,11211'; rate = '0/s'"]);
    let packets = [123, 389, 11_211, 124, 125, 126].map(|port| from(1).source_port(port));
    assert_eq!(rig.fates(&packets), "DDDPPD");
    assert_eq!((rig.rule("b").limited.packets, rig.rule("b").table.slots, rig.rule("a").limited.packets), (3, 0, 1));
}

#[test]
fn short_datagrams_to_a_game_port_and_any_from_port_zero_are_dropped() {
    let mut rig =
        Rig::new(&["match = 'udp/53'; length = '0-32'; rate = '0/s'", "match = 'udp'; source_port = 0; rate = '0/s'"]);
    let other = Packet::udp(source(1), 54);
    assert_eq!(rig.fates(&[from(1).payload(4), from(1).payload(5), other.clone(), other.source_port(0)]), "DPPD");
}

#[test]
fn all_udp_to_a_subnet_is_dropped_but_for_one_port_of_two_hosts() {
    let mut rig = Rig::new(&[
        "match = 'udp'; to = '192.0.2.0/24'; rate = '0/s'; unless = { match = 'udp/53', to = '192.0.2.1, 192.0.2.2' }",
    ]);
    let packets = [("192.0.2.1", 53), ("192.0.2.2", 53), ("192.0.2.3", 53), ("192.0.2.1", 54), ("192.0.3.3", 54)];
    assert_eq!(rig.fates(&packets.map(|(to, port)| Packet::udp(source(1), port).to(ip(to)))), "PPDDP");
    // The rest of a large datagram cannot show its port.
    assert_eq!(rig.fates(&["192.0.2.1", "192.0.2.3"].map(|to| from(1).to(ip(to)).later_fragment())), "PD");
}

#[test]
fn a_management_port_is_spared_unless_the_rule_names_it() {
    let packets = [
        Packet::syn(source(1), 22),
        Packet::tcp(source(1), 22),
        Packet::syn(source(2), 22),
        Packet::syn(source(1), 23),
    ];
    let mut rig = Rig::new(&[]);
    for (keys, fates) in [
        ("", "PPPD"),
        ("match = 'tcp'", "PPPD"),
        ("match = 'tcp/1-1023'", "PPPD"),
        ("unless = { match = 'tcp/443' }", "PPPD"),
        ("match = 'tcp/22,23'", "DDDD"),
        ("unless = { match = 'tcp/22', from = '100.64.0.2' }", "DDPD"),
    ] {
        rig.change(&rules(&[&format!("rate = '0/s'; {keys}")]));
        assert_eq!(rig.fates(&packets), fates, "{keys}");
    }
}

#[test]
fn default_deny_leaves_the_host_its_addresses() {
    let mut rig = Rig::new(&["rate = '0/s'; unless = { match = 'tcp/443' }"]);
    let router = ip("fe80::1");
    let needed = [
        Packet::udp(source(1), 68).source_port(67),
        Packet::udp(router, 546).source_port(547),
        Packet::icmp(router, 134, 0).ttl(255),
    ];
    assert_eq!(rig.fates(&needed), "PPP");
    assert_eq!(rig.fates(&[Packet::udp(source(1), 68), from(1).source_port(67), from(1).later_fragment()]), "DDD");
}

#[test]
fn a_drop_can_observe_reject_and_ban() {
    let mut rig = Rig::new(&[
        "match = 'udp'; rate = '0/s'; action = 'observe'",
        "match = 'tcp/23'; rate = '0/s'; action = 'reject'",
        "match = 'tcp/445'; rate = '0/s'; ban = { after = 3 }",
    ]);
    assert_eq!((rig.burst(&from(1), 4), rig.rule("a").limited.packets), (4, 4));
    assert!(matches!(rig.fate(&Packet::syn(source(1), 23).bytes()), Fate::Answer(_)));
    assert_eq!((rig.burst(&Packet::syn(source(1), 445), 2), rig.engine.offences().len()), (0, 0));
    assert_eq!((rig.burst(&Packet::syn(source(1), 445), 1), rig.engine.offences().len()), (0, 1));
}

#[test]
fn any_number_of_drops_may_overlap_and_a_limit_can_become_one_and_come_back() {
    let drop = |n: u32| {
        let keys = [format!("source_port = {n}"), format!("length = {}", 1000 + n), format!("payload = 'aa{n:04x}'")];
        format!("[[rule]]\nname = {n}\nrate = '0/s'\n{}\n", keys[n as usize % 3])
    };
    let mut rig = Rig::with(&(0..1000).map(drop).collect::<String>(), Target::default());
    let packets = [
        from(1).source_port(999),
        from(1).payload(1997 - 28),
        from(1).data(&[0xaa, 0, 2]),
        from(1).data(&[0xaa, 0, 3]),
    ];
    assert_eq!(rig.fates(&packets), "DDDP");
    for (rate, passed) in [("3/min", 3), ("0/s", 0), ("0/s'; ban.after = '9", 0), ("2/min", 2)] {
        rig.change(&rules(&[&format!("rate = '{rate}'")]));
        assert_eq!(rig.burst(&from(1), 5), passed, "{rate}");
    }
}
