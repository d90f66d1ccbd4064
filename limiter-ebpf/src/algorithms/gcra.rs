//! The token bucket, as one word: the time at which it is full again (GCRA). A leaky bucket is the same with a
//! capacity of one.

use bytemuck::{Pod, Zeroable};

use crate::{
    base::{time::Nanos, word::Word},
    collections::set::EvictionScore,
};

/// The longest that a CPU may be held up between reading the clock and reading a state that another CPU has since
/// written.
pub const MAX_SKEW: u64 = 4 * Nanos::SECOND;

/// A bucket counts time in `2^shift / scale` nanoseconds, chosen so that a token costs a whole number of them and the
/// largest debt fits.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Bucket {
    pub scale: u32,
    pub shift: u32,
    /// The cost of one packet or byte.
    pub cost: u64,
    pub capacity: u64,
    /// This is more than any real debt. Scaled time wraps, and a state further ahead than this is an old one.
    pub horizon: u64,
}

impl Bucket {
    /// Makes a bucket that admits one packet every `interval` nanoseconds.
    pub const fn every(interval: u64, burst: u64) -> Self {
        Self { scale: 1, shift: 0, cost: interval, capacity: interval * burst, horizon: interval * burst + MAX_SKEW }
    }

    #[inline(always)]
    pub fn score(&self, now: Nanos) -> EvictionScore {
        let now = now.0.wrapping_shr(self.shift).wrapping_mul(self.scale.into());
        EvictionScore { now, horizon: self.horizon, debt: u64::MAX }
    }

    #[inline(always)]
    pub fn debt(&self, full_at: u64, now: u64) -> u64 {
        let lead = full_at.wrapping_sub(now);
        if lead > self.horizon { 0 } else { lead }
    }

    /// Takes `cost` at the scaled time `now`. A refusal changes nothing.
    ///
    /// A full bucket admits any one packet, so that none is too large ever to pass. No CPU waits or retries.
    #[inline(always)]
    pub fn take(&self, state: &Word, now: u64, cost: u64) -> bool {
        let full_at = state.get();
        let debt = self.debt(full_at, now);
        if debt == 0 {
            if state.compare_exchange(full_at, now.wrapping_add(cost)) {
                return true;
            }
        } else if debt + cost > self.capacity {
            return false;
        }
        let fits = self.debt(state.add(cost), now) + cost <= self.capacity;
        if !fits {
            refund(state, cost);
        }
        fits
    }

    /// Takes `cost` whether it fits or not.
    #[inline(always)]
    pub fn overdraw(&self, state: &Word, now: u64, cost: u64) {
        let full_at = state.get();
        if self.debt(full_at, now) != 0 || !state.compare_exchange(full_at, now.wrapping_add(cost)) {
            state.add(cost);
        }
    }

    /// Says whether [`Self::take`] would succeed. It only reads.
    #[inline(always)]
    pub fn has_room(&self, state: &Word, now: u64, cost: u64) -> bool {
        let debt = self.debt(state.get(), now);
        debt == 0 || debt + cost <= self.capacity
    }

    /// Takes one packet.
    #[inline(always)]
    pub fn admit(&self, state: &Word, now: Nanos) -> bool {
        self.take(state, self.score(now).now, self.cost)
    }
}

#[inline(always)]
pub fn refund(state: &Word, cost: u64) {
    state.add(cost.wrapping_neg());
}
