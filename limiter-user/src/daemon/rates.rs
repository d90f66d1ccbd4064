//! Recent readings of the counters, from which `status` works out the present rates.

use std::{cmp::Reverse, time::Instant};

use crate::{
    api::status::Reading,
    state::{
        layout::Layout,
        totals::{RuleTotals, Totals},
    },
};

/// With fewer packets a second, code of its own saves a rule less than it takes to make that.
const BUSY: u64 = 100_000;

/// The last two, a second apart. A rate is taken from the older, so over one to two seconds.
pub struct Rates([(Instant, Totals); 2]);

impl Rates {
    pub fn new(totals: Totals) -> Self {
        Self([(Instant::now(), totals.clone()), (Instant::now(), totals)])
    }

    pub fn push(&mut self, totals: Totals) {
        self.0.swap(0, 1);
        self.0[1] = (Instant::now(), totals);
    }

    /// Gives the numbers of the rules that had many packets between the two readings, the busiest first.
    pub fn busy(&self, layout: &Layout) -> Vec<u32> {
        let [(_, before), (_, now)] = &self.0;
        let packets = |&id: &u32| {
            let RuleTotals { passed, limited, .. } = now.rule(id).since(before.rule(id));
            passed.packets + limited.packets
        };
        let mut busy = Vec::from_iter(layout.rules.values().map(|place| place.id).filter(|id| packets(id) >= BUSY));
        busy.sort_by_key(|id| Reverse(packets(id)));
        busy
    }

    pub fn reading<'a>(&'a self, now: &'a Totals) -> Reading<'a> {
        let (taken, before) = &self.0[0];
        Reading { now, before, elapsed: taken.elapsed() }
    }
}
