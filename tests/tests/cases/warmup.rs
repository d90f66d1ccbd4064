use super::rig::{Rig, from, ms};

/// What passes of 1,000 packets a second, in each of these seconds.
fn flood(rig: &mut Rig, seconds: std::ops::Range<u64>) -> Vec<usize> {
    seconds.map(|second| (0..1000).filter(|time| rig.at(ms(1000 * second + time)).passes(&from(1))).count()).collect()
}

#[test]
fn a_rule_starts_cold_warms_under_load_and_cools_when_quiet() {
    let mut rig = Rig::new(&["rate = '100/s'; warmup = '10s'"]);
    for start in [0, 23] {
        assert_eq!(rig.at(ms(1000 * start)).burst(&from(2), 200), 33, "the burst is cold too");
        rig.burst(&from(1), 200);
        let passed = flood(&mut rig, start..start + 12);
        for (second, &count) in passed.iter().enumerate() {
            let expected = (33.3 + 6.67 * (second as f64 + 0.5)).min(100.0);
            assert!((count as f64 - expected).abs() <= 2.0, "{passed:?}");
        }
        assert_eq!(rig.burst(&from(3), 200), 100, "warmth is the rule's, so a new source has it too");
    }
}

#[test]
fn a_window_warms_up_too() {
    let mut rig = Rig::new(&["rate = '100/s'; warmup = '4s'; cold_factor = 4; algorithm = 'fixed-window'"]);
    assert_eq!(rig.burst(&from(2), 200), 25);
    assert_eq!(flood(&mut rig, 0..6)[4..], [100, 100]);
}

#[test]
fn a_trickle_does_not_warm_a_rule() {
    let mut rig = Rig::new(&["rate = '300/s'; warmup = '10s'"]);
    assert!((0..60).all(|second| rig.at(ms(1000 * second)).passes(&from(2))));
    assert_eq!(rig.at(ms(60_000)).burst(&from(1), 400), 100);
}

#[test]
fn a_very_low_rate_still_admits() {
    let mut rig = Rig::new(&["rate = '1/min'; warmup = '1h'"]);
    assert_eq!(rig.trace(&from(1), &[0, 1, 61_000, 181_000]), "PDDP");
}
