//! The size of the counters.

use aya::maps::MapInfo;

use crate::cases::rig::{Rig, from};

fn pages(rig: &Rig) -> u32 {
    let maps = rig.engine.kernel.program().unwrap().info().unwrap().map_ids().unwrap().unwrap();
    let mut maps = maps.into_iter().map(|id| MapInfo::from_id(id).unwrap());
    maps.find(|map| map.name() == b"limiter_counts").unwrap().max_entries()
}

#[test]
fn counters_grow_with_the_rules_and_lose_no_count() {
    let mut rig = Rig::new(&[]);
    for (round, (rules, expected)) in (1..).zip([(1, 1), (64, 1), (65, 2), (300, 8), (1, 8)]) {
        let rule = |n| format!("[[rule]]\nname = 'r{n}'\nmatch = 'udp/{}'\nrate = '5/min'\n", 53 + n);
        rig.change(&(0..rules).map(rule).collect::<String>());
        rig.burst(&from(round as u32), 7);
        let (rule, dropped) = (rig.rule("r0"), rig.counted("limited"));
        assert_eq!((pages(&rig), rule.passed.packets, rule.limited.packets), (expected, 5 * round, 2 * round));
        assert_eq!(dropped, 2 * round);
    }
}
