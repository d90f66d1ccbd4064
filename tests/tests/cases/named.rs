//! Named lists in rules, and under `allow` and `block`.

use limiter::compile::Target;
use limiter_tests::packet::Packet;

use super::rig::{Rig, from, ip, rules, source};

fn rig(top: &str, all: &[&str]) -> Rig {
    let lists = "list = [{ name = 'home', addresses = '100.64.0.0/24, 2001:db8:1::/48' }, \
        { name = 'cdn', addresses = '100.64.0.128/25, 100.64.1.0/24' }, { name = 'late', url = 'https://feeds.example/' }]";
    Rig::with(&format!("{top}\n{lists}\n{}", rules(all)), Target::default())
}

#[test]
fn ssh_comes_only_from_one_list_and_https_from_another_which_still_counts_towards_a_total() {
    // With a block, the lookup for it finds the class too.
    for top in ["", "block = '203.0.113.1'"] {
        let mut rig = rig(
            top,
            &[
                "match = 'tcp/22,443'; rate = '0/s'; unless = [{ match = 'tcp/22', from = '@home' }, { match = 'tcp/443', from = '@cdn' }]",
                "match = 'tcp/443'; per = 'total'; rate = '3/min'",
            ],
        );
        let sources = [source(1), ip("2001:db8:1::9"), source(200), source(300), source(600)];
        assert_eq!(rig.fates(&sources.map(|source| Packet::syn(source, 22))), "PPPDD");
        assert_eq!(rig.fates(&sources.map(|source| Packet::syn(source, 443))), "DDPPD");
        assert_eq!(rig.burst(&Packet::syn(source(301), 443), 5), 1);
    }
}

#[test]
fn a_list_can_be_blocked_or_allowed_and_still_tell_rules_apart() {
    let mut rig = rig("block = '@cdn'\nallow = '100.64.0.200'", &["from = '@home'; rate = '0/s'"]);
    assert_eq!(rig.fates(&[1, 199, 200, 300, 600].map(from)), "DDPDP");
    assert_eq!((rig.counted("blocked"), rig.counted("limited")), (2, 1));
}

#[test]
fn a_list_that_has_not_been_fetched_causes_no_drop() {
    for keys in ["from = '@late'", "except = '@late'", "unless = { from = '@late' }", "to = '@late'"] {
        let mut rig = rig("block = '@late'", &[&format!("match = 'tcp/22'; rate = '0/s'; {keys}")]);
        assert!(rig.passes(&Packet::syn(source(1), 22)), "{keys}");
    }
}

#[test]
fn two_hundred_lists_that_have_no_address_in_common_each_have_a_rule_on_one_port() {
    let both = |n: u32| {
        let list = format!("[[list]]\nname = 'l{n}'\naddresses = '{}/24, {}'\n", source(n << 9), source(1 << 20 | n));
        format!("{list}[[rule]]\nname = {n}\nmatch = 'udp/53'\nfrom = '@l{n}'\nrate = '{}/min'\n", 1 + n % 3)
    };
    let mut rig = Rig::with(&(0..200).map(both).collect::<String>(), Target::default());
    for n in (0..200).step_by(11) {
        let limit = 1 + n as usize % 3;
        assert_eq!([n << 9, 1 << 20 | n, n << 9 | 256].map(|n| rig.burst(&from(n), 4)), [limit, limit, 4]);
    }
}
