use std::time::Duration;

use super::rig::{Rig, from, source};
use crate::SPOOFED;
use limiter_tests::packet::Packet;

/// The smallest tables, so that a flood fills them many times over.
fn cramped(keys: &[&str]) -> Rig {
    Rig::with(&format!("memory = '1MB'\n{}", super::rig::rules(keys)), Default::default())
}

#[test]
fn spoofed_sources_neither_free_a_flooder_nor_shut_out_a_client_nor_touch_another_rule() {
    for keys in [
        "rate = '5/min'",
        "rate = '1/min'",
        "rate = '5/min'; algorithm = 'sliding-window'",
        "rate = '5/min'; algorithm = 'fixed-window'",
    ] {
        let mut rig = cramped(&[&format!("match = 'udp/53'; {keys}"), "match = 'udp/54'; rate = '1/min'"]);
        let elsewhere = Packet::udp(source(0), 54);
        assert!(rig.passes(&elsewhere));
        let mut flooder = 0;
        for n in 0..SPOOFED {
            if n % 100 == 0 {
                flooder += rig.at(Duration::from_micros(n.into())).burst(&from(0), 1);
            }
            assert!(rig.passes(&from(1 + n)), "{keys}: new source {n} was refused");
        }
        assert_eq!(flooder, if keys.contains("1/min") { 1 } else { 5 }, "{keys}");
        assert!(!rig.passes(&elsewhere));
        let table = rig.rule("a").table;
        assert!(table.evicted >= u64::from(SPOOFED - table.slots), "{keys}: {table:?}");
        assert_eq!(rig.rule("b").table.evicted, 0);
    }
}

#[test]
fn a_table_that_is_a_tenth_full_forgets_nobody() {
    let mut rig = Rig::new(&["rate = '1/min'"]);
    let sources = rig.rule("a").table.slots / 10;
    let passed = (0..2).map(|_| (0..sources).filter(|&n| rig.passes(&from(n))).count() as u32).collect::<Vec<_>>();
    assert_eq!((passed, rig.rule("a").table.evicted), (vec![sources, 0], 0));
}

#[test]
fn a_slot_whose_time_has_passed_is_free() {
    let mut rig = cramped(&["rate = '1000/s'"]);
    for n in 0..3 * rig.rule("a").table.slots {
        assert!(rig.at(Duration::from_micros(200 * u64::from(n))).passes(&from(n)));
    }
    assert_eq!(rig.rule("a").table.evicted, 0);
}

#[test]
fn a_fast_window_holds_a_flooder_among_spoofed_sources_with_a_table_that_stops_growing() {
    for algorithm in ["fixed-window", "sliding-window"] {
        let mut rig = Rig::new(&[&format!("rate = '20k/s'; algorithm = '{algorithm}'")]);
        let (slots, mut flooder) = (rig.rule("a").table.slots, 0);
        for n in 0..100_000 {
            let time = Duration::from_micros(4 * u64::from(n));
            assert!(rig.sends(1 + n, time));
            flooder += u32::from(n % 3 == 0 && rig.sends(0, time));
        }
        let table = rig.rule("a").table;
        assert!((20_000..=20_010).contains(&flooder), "{algorithm}: {flooder}");
        assert!(table.evicted > 0 && table.slots == slots && !table.overflowing, "{algorithm}: {table:?}");
    }
}
