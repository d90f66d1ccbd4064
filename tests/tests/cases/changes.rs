use limiter_tests::packet::Packet;

use super::rig::{Rig, from, ms, rules, source};

#[test]
fn a_changed_rule_obeys_its_new_limit_at_once_and_keeps_its_counters() {
    let mut rig = Rig::new(&["rate = '1/day'"]);
    assert_eq!(rig.burst(&from(1), 5), 1);
    rig.change(&rules(&["rate = '100/s'"]));
    assert_eq!(rig.burst(&from(1), 150), 100);
    rig.change(&rules(&["rate = '3/min'"]));
    assert_eq!([1, 2].map(|n| rig.burst(&from(n), 150)), [0, 3]);
    assert_eq!(rig.rule("a").passed.packets, 104);
    rig.change(&rules(&["rate = '3/min'; match = 'udp'"]));
    assert_eq!(rig.burst(&from(2), 5), 0, "the same limit on other traffic keeps its buckets");
}

#[test]
fn untouched_rules_keep_their_state_while_the_arena_grows_and_their_tables_shrink() {
    let kept =
        rules(&["match = 'udp/53'; rate = '2/min'", "match = 'udp/54'; rate = '3/min'; algorithm = 'sliding-window'"]);
    let other = |n| format!("[[rule]]\nname = {n}\nmatch = 'tcp/{n}'\nrate = '1/min'\n");
    let mut rig = Rig::with(&kept, Default::default());
    let packets: Vec<_> = (0..50).flat_map(|n| [from(n), Packet::udp(source(n), 54)]).collect();
    let passed = |rig: &mut Rig, copies| packets.iter().map(|packet| rig.burst(packet, copies)).sum::<usize>();
    assert_eq!(passed(&mut rig, 1) + passed(rig.at(ms(7000)), 5), 250);
    let mut sizes = Vec::new();
    for others in [1, 5, 300, 0] {
        rig.change(&(kept.clone() + &(1..=others).map(other).collect::<String>()));
        assert_eq!(passed(&mut rig, 1), 0, "with {others} other rules");
        sizes.push(rig.rule("a").table.slots);
    }
    assert!(sizes[2] < sizes[0] && sizes[3] == sizes[0], "{sizes:?}");
    assert_eq!(rig.at(ms(66_000)).burst(&packets[1], 5), 1, "the window's closed cells came along");
}

#[test]
fn a_new_rule_counts_from_zero_and_the_totals_never_fall() {
    let mut rig = Rig::new(&[]);
    for name in 0..4 {
        rig.change(&format!("[[rule]]\nname = {name}\nrate = '2/min'"));
        assert_eq!(rig.burst(&from(1), 5), 2);
        let rule = rig.rule(&name.to_string());
        assert_eq!((rule.passed.packets, rule.limited.packets), (2, 3));
    }
    assert_eq!((rig.status().passed.packets, rig.status().dropped.packets), (8, 12));
}

#[test]
fn a_tighter_limit_hands_out_no_fresh_allowance_whatever_its_algorithm() {
    const FORMS: [&str; 5] = [
        "",
        "algorithm = 'fixed-window'",
        "algorithm = 'sliding-window'",
        "clock = 'fine'",
        "warmup = '1s'; cold_factor = 1",
    ];
    let mut rig = Rig::new(&[]);
    for (per, before, after) in ["source", "total"]
        .into_iter()
        .flat_map(|per| FORMS.into_iter().flat_map(move |before| FORMS.map(|after| (per, before, after))))
    {
        for (used, left) in [(5, 0), (3, 1), (0, 4)] {
            rig.change("");
            rig.change(&rules(&[&format!("rate = '5/hour'; per = '{per}'; {before}")]));
            assert_eq!(rig.burst(&from(1), used), used);
            rig.change(&rules(&[&format!("rate = '4/hour'; per = '{per}'; {after}")]));
            assert_eq!(rig.burst(&from(1), 5), left, "{used} used per {per}, from {before:?} to {after:?}");
        }
    }
}

#[test]
fn a_changed_limit_or_ban_forgets_no_strikes() {
    for after in ["rate = '1/day'; ban = { after = 10 }", "rate = '1/hour'; ban = { after = 10, within = '1min' }"] {
        let mut rig = Rig::new(&["rate = '1/hour'; ban = { after = 10 }"]);
        assert_eq!(rig.burst(&from(1), 8), 1);
        rig.change(&rules(&[after]));
        assert_eq!((rig.burst(&from(1), 2), rig.engine.offences().len()), (0, 0), "{after}");
        assert_eq!((rig.burst(&from(1), 1), rig.engine.offences().len()), (0, 1), "{after}");
    }
}
