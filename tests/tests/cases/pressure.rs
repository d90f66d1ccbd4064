//! More sources than a table starts with. Those that take long are cut down by `shrunk`, with their tables.

use std::time::Duration;

use limiter::compile::Target;

use super::rig::{Rig, ms, rules};
use crate::shrunk;

/// One rule on port 53 beside idle ones, which leave it a small table to start with.
fn beside_idle(idle: u32, memory: &str, keys: &str) -> Rig {
    let other = |n| format!("[[rule]]\nname = 'idle{n}'\nmatch = 'tcp/{}'\nrate = '1/min'\n", 1000 + n);
    let text = format!("{memory}\n{}", rules(&[&format!("match = 'udp/53'; {keys}")]));
    Rig::with(&(text + &(0..idle).map(other).collect::<String>()), Target::default())
}

fn cut_down(keys: &str) -> Rig {
    beside_idle(if shrunk() == 1 { 0 } else { 999 }, "", keys)
}

/// Has each source send `turns` packets, 40 a minute, and gives how many pass of each on average.
fn at_forty_a_minute(rig: &mut Rig, sources: u32, turns: u32) -> f64 {
    let time = |turn, source| ms(1500) * turn + ms(1500) * source / sources;
    let all = (0..turns).flat_map(|turn| (0..sources).map(move |source| (source, time(turn, source))));
    all.filter(|&(source, time)| rig.sends(source, time)).count() as f64 / f64::from(sources)
}

const SLOW: &str = "rate = '10/min'; burst = 5";

#[test]
fn a_million_real_sources_are_held_to_a_slow_limit() {
    let mut rig = cut_down(SLOW);
    let passed = at_forty_a_minute(&mut rig, 1_000_000 / shrunk(), 12);
    assert!((7.0..7.7).contains(&passed) && !rig.rule("a").table.overflowing, "{passed}");
}

#[test]
fn a_table_among_999_idle_rules_grows_and_shrinks_again() {
    let mut rig = beside_idle(999, "", SLOW);
    let (quiet, lines) = (rig.rule("a").table.slots, rig.engine.layout().lines);
    let passed = at_forty_a_minute(&mut rig, 5000, 40);
    assert!((14.0..14.5).contains(&passed) && rig.rule("a").table.slots >= 8192, "{passed}");
    (100..400).for_each(|second| _ = rig.sends(0, ms(second * 1000)));
    assert_eq!((rig.rule("a").table.slots, rig.engine.layout().lines), (quiet, lines));
}

#[test]
fn past_its_budget_a_table_holds_the_sources_together_and_says_so() {
    let few = |keys| beside_idle(if shrunk() == 1 { 0 } else { 15 }, "memory = '1MB'", keys);
    for (keys, limit) in [(SLOW, 9.0), ("rate = '5/min'; algorithm = 'sliding-window'", 5.0)] {
        let mut rig = few(keys);
        let passed = at_forty_a_minute(&mut rig, if keys == SLOW { 100_000 } else { 40_000 }, 20);
        assert!(passed < limit * 1.3 && passed > limit * 0.8 && rig.rule("a").table.overflowing, "{keys}: {passed}");
        assert!(u64::from(rig.engine.layout().lines) * 64 <= 1_000_000);

        // Sources that never return owe nothing, and so cost a newcomer nothing.
        let passed = (0..50_000).filter(|&n| rig.sends(200_000 + n, ms(32_000) + Duration::from_micros(n.into())));
        assert_eq!(passed.count(), 50_000, "{keys}");
    }
}

#[test]
fn flooders_are_held_among_a_million_spoofed_packets_a_second_whatever_those_repeat() {
    for (repeats, memory) in [(2, ""), (4, ""), (2, "memory = '16MB'"), (4, "memory = '16MB'")] {
        let mut rig = beside_idle(0, memory, "rate = '1/day'");
        let (mut flooders, mut newcomers, packets) = (0, 0, 2_000_000 / shrunk());
        for n in 0..packets {
            let time = Duration::from_micros(n.into());
            rig.sends(100_000 + n / repeats, time);
            // Each flooder sends 200 a second.
            flooders += u32::from(n % 50 == 0 && rig.sends(n / 50 % 100, time));
            newcomers += u32::from(n % 100 == 0 && rig.sends(100 + n / 100, time));
        }
        assert!(flooders <= 110 && newcomers >= packets / 101, "{repeats} {memory}: {flooders}, {newcomers}");
    }
}

#[test]
fn a_slow_sender_is_remembered_among_spoofed_sources() {
    let (mut rig, mut passed) = (cut_down("rate = '5/hour'"), 0);
    let each_second = 10_000 / shrunk() / 2;
    for n in 0..600 * each_second {
        let time = ms(1000) * n / each_second;
        passed += u32::from(n % (40 * each_second) == 0 && rig.sends(0, time));
        rig.sends(1 + n, time);
    }
    assert!((5..=6).contains(&passed), "{passed}");
}

#[test]
fn counting_strikes_keeps_up_with_the_limit() {
    let (mut rig, sources) = (cut_down("rate = '1/min'; ban = { after = 5, within = '1min' }"), 200_000 / shrunk());
    let mut reported = std::collections::HashSet::new();
    // Six packets each earn a ban. The few that are evicted, by the luck of the hash, have to earn theirs again.
    for n in 0..20 * sources {
        if n >= 10 * sources && n % sources == 0 {
            assert!(reported.len() as u32 > sources - sources / 100);
            if reported.len() as u32 == sources {
                break;
            }
        }
        rig.sends(n % sources, ms(1000) * n / sources);
        if n % 1000 == 999 {
            reported.extend(rig.engine.offences().iter().map(|offence| offence.source.high));
        }
    }
    assert_eq!(reported.len() as u32, sources);
}
