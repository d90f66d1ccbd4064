//! How much each key of a rule sent in each window of time: the peak, and the 99th percentile.
//!
//! Both are exact until one window has more keys than there is room for. From then on the percentile is taken over a
//! share of the keys, chosen by their hash, and of the others only the heavier are kept, for the peak.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

/// Amounts are rounded up to this many significant bits, which bounds the histogram.
const PRECISION: u32 = 12;

pub struct Rates {
    /// The length of a window, in nanoseconds.
    window: u64,
    ends: u64,
    room: usize,
    amounts: FxHashMap<u64, u64>,
    /// The keys with this many leading zeroes count towards the percentile.
    level: u32,
    /// The number of times that a key sent each amount in a window.
    histogram: BTreeMap<u64, u64>,
    peak: u64,
    estimated: bool,
}

pub struct Summary {
    pub peak: u64,
    pub p99: u64,
    pub estimated: bool,
}

impl Rates {
    pub fn new(window: u64, room: usize) -> Self {
        let (amounts, histogram) = Default::default();
        Self { window, ends: 0, room, amounts, level: 0, histogram, peak: 0, estimated: false }
    }

    /// `key` is a hash, and `now` never goes back.
    pub fn count(&mut self, now: u64, key: u64, amount: u64) {
        if now >= self.ends {
            self.close();
            self.ends = (now - now % self.window).saturating_add(self.window);
        } else if self.amounts.len() >= self.room {
            self.thin();
        }
        *self.amounts.entry(key).or_default() += amount;
    }

    fn thin(&mut self) {
        self.estimated = true;
        let mut all: Vec<_> = self.amounts.drain().collect();
        while all.iter().filter(|(key, _)| key.leading_zeros() >= self.level).count() > self.room / 4 {
            self.level += 1;
        }
        let (_, &mut (_, floor), _) = all.select_nth_unstable_by_key(self.room / 4 * 3, |&(_, amount)| amount);
        self.peak = self.peak.max(floor);
        self.amounts
            .extend(all.into_iter().filter(|&(key, amount)| amount > floor || key.leading_zeros() >= self.level));
    }

    fn close(&mut self) {
        let keys = self.amounts.len();
        for (key, amount) in self.amounts.drain() {
            self.peak = self.peak.max(amount);
            if key.leading_zeros() >= self.level {
                let step = 1 << (64 - amount.leading_zeros()).saturating_sub(PRECISION);
                *self.histogram.entry(amount.next_multiple_of(step)).or_default() += 1 << self.level;
            }
        }
        // Else each quiet window after a flood would sweep a large table.
        self.amounts.shrink_to(2 * keys);
        self.level = 0;
    }

    pub fn finish(mut self) -> Summary {
        self.close();
        let mut above = self.histogram.values().sum::<u64>() / 100;
        let p99 = self
            .histogram
            .iter()
            .rev()
            .find(|&(_, &times)| above.checked_sub(times).map(|left| above = left).is_none());
        Summary { peak: self.peak, p99: p99.map_or(0, |(&amount, _)| amount.min(self.peak)), estimated: self.estimated }
    }
}
