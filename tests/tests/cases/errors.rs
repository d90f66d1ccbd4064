//! A compiled policy that is wrong.

use limiter::compile;

use super::rig::{Rig, from};

#[test]
fn a_packet_that_meets_an_index_out_of_range_passes_and_is_counted() {
    for rules in [&["rate = '1/day'"][..], &["rate = '1/day'; algorithm = 'fixed-window'"], &["rate = '1/day'"; 2]] {
        let mut rig = Rig::new(rules);
        let damaged = |old: &_, bank| {
            let mut compiled = compile::compile(&rig.config, &rig.lists, &rig.target, old, bank).unwrap();
            compiled.rules.last_mut().unwrap().meter.table.first = 1 << 30;
            compiled
        };
        rig.engine.apply(damaged, None);
        assert!(rig.passes(&from(1)));
        assert_eq!((rig.counted("internal_error"), rig.status().passed.packets), (1, 1), "{rules:?}");
    }
}
