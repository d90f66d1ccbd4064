use limiter_tests::packet::Packet;

use super::rig::{Rig, from, ip, rules, source};

fn udp(address: &str) -> Packet {
    Packet::udp(ip(address), 53)
}

#[test]
fn one_source_is_an_ipv4_address_or_an_ipv6_network() {
    let mut rig = Rig::new(&["rate = '1/min'"]);
    let sources = ["2001:db8::1", "2001:db8::ffff:2", "2001:db8:0:1::1", "32.1.13.184", "32.1.13.185"];
    assert_eq!(sources.map(|address| rig.passes(&udp(address))), [true, false, true, true, true]);
    rig.change(&rules(&["rate = '1/min'; ipv4_prefix = 31; ipv6_prefix = 128"]));
    assert_eq!(sources.map(|address| rig.passes(&udp(address))), [true, true, true, true, false]);
}

#[test]
fn each_player_has_an_allowance_on_each_of_a_thousand_servers() {
    let mut rig = Rig::new(&["match = 'udp/27000-27999'; rate = '2/min'; per = ['source', 'port']"]);
    for (player, port) in (1..=2).flat_map(|player| (27_000..28_000).map(move |port| (player, port))) {
        assert_eq!(rig.burst(&Packet::udp(source(player), port), 3), 2);
    }
}

#[test]
fn address_subnet_and_total_stack_and_a_flooder_uses_up_only_its_own() {
    let mut rig = Rig::new(&["rate = '30/min'; per = 'total'", "rate = '20/min'; per = 'subnet'", "rate = '5/min'"]);
    assert_eq!(rig.burst(&from(1), 1000), 5);
    assert_eq!([2, 3, 4, 5].map(|n| rig.burst(&from(n), 10)), [5, 5, 5, 0], "the subnet is full");
    assert_eq!([256, 257, 258].map(|n| rig.burst(&from(n), 10)), [5, 5, 0], "the total is full");
    assert_eq!(["a", "b", "c"].map(|name| rig.rule(name).limited.packets), [10, 10, 995 + 25]);
}

#[test]
fn only_syns_count_as_connections() {
    let mut rig = Rig::new(&["match = 'tcp/443'; rate = '5/s'; count = 'connections'"]);
    assert_eq!(rig.burst(&Packet::syn(source(1), 443), 20), 5);
    assert_eq!(rig.burst(&Packet::tcp(source(1), 443), 1000), 1000);
    assert_eq!(rig.rule("a").passed.packets, 5);
}

#[test]
fn a_thousand_customers_each_meet_their_own_rule() {
    let rule = |n: u32| {
        format!("[[rule]]\nname = {n}\nmatch = 'udp/53'\nfrom = '{}/24'\nrate = '{}/min'\n", source(n << 8), 1 + n % 3)
    };
    let mut rig = Rig::with(&(0..1000).map(rule).collect::<String>(), Default::default());
    for n in (0..1000).step_by(37) {
        assert_eq!(rig.burst(&from(n << 8 | 9), 4), 1 + n as usize % 3);
    }
    assert_eq!(rig.burst(&from(1000 << 8), 4), 4);
}

#[test]
fn hosts_behind_nat64_or_teredo_or_on_the_link_each_stand_alone() {
    let pairs = [
        ["64:ff9b::c000:201", "64:ff9b::c000:202"],
        ["64:ff9b:1::c000:201", "64:ff9b:1::c000:202"],
        ["2001:0:4136:e378:8000:63bf:3fff:fdd2", "2001:0:4136:e378:8000:63bf:3fff:fdd3"],
        ["fe80::1", "fe80::2"],
    ];
    for algorithm in ["token-bucket", "sliding-window"] {
        let mut rig = Rig::new(&[&format!("rate = '2/min'; algorithm = '{algorithm}'")]);
        for pair in pairs {
            assert_eq!(pair.map(|address| rig.burst(&udp(address), 5)), [2, 2], "{pair:?}");
        }
    }
    let mut rig = Rig::new(&["rate = '2/min'; per = 'subnet'"]);
    let sources = ["64:ff9b::c000:201", "64:ff9b::c000:202", "64:ff9b::c000:301"];
    assert_eq!(sources.map(|address| rig.burst(&udp(address), 5)), [2, 0, 2], "a subnet is the IPv4 one");
}

#[test]
fn an_ipv4_mapped_source_is_dropped() {
    let mut rig = Rig::new(&[]);
    assert!(!rig.passes(&udp("::ffff:198.51.100.7")) && rig.passes(&udp("::fffe:198.51.100.7")));
    assert_eq!(rig.counted("malformed"), 1);
}

#[test]
fn the_ipv6_network_whose_public_digest_is_an_ipv4_address_s_has_its_own_bucket() {
    for keys in ["", "; per = 'source, port'"] {
        let mut rig = Rig::new(&[&format!("rate = '2/min'{keys}")]);
        assert_eq!(["c584:74f7:f454:98e0::1", "198.51.100.7"].map(|address| rig.burst(&udp(address), 5)), [2, 2]);
    }
}
