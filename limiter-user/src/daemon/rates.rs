//! Recent readings of the counters, from which `status` works out the present rates.

use std::time::Instant;

use crate::{api::status::Reading, state::totals::Totals};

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

    pub fn reading<'a>(&'a self, now: &'a Totals) -> Reading<'a> {
        let (taken, before) = &self.0[0];
        Reading { now, before, elapsed: taken.elapsed() }
    }
}
