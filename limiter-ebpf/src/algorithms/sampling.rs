//! A bounded, unbiased sample of verdicts, for `[protect]`, `top` and `capture`.
//!
//! Each CPU reports every packet until it has seen its budget in a period, and from there one in `weight`, drawn at
//! random so that no sender can time its packets to go unseen. The weights of a source's samples then add up to its
//! packets on average. Passed and dropped packets have a budget each, so neither hides the other.

use crate::base::time::Nanos;

/// A period is 2^28 ns, about a quarter of a second.
const PERIOD_SHIFT: u32 = 28;

/// How many packets one CPU has seen lately.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    period: u64,
    seen: u64,
    seen_before: u64,
    /// The state of Knuth's linear congruential generator, which costs a packet no call.
    random: u64,
}

impl Pace {
    /// Counts a packet, and gives its weight if it is drawn. The budget is two to the power of `budget_bits`.
    ///
    /// Steady traffic yields at most the budget in a period. The first period of a flood of `n` packets yields
    /// `budget * (1 + ln(n / budget))`.
    #[inline(always)]
    pub fn draw(&mut self, now: Nanos, budget_bits: u16) -> Option<u32> {
        let period = now.0 >> PERIOD_SHIFT;
        if period != self.period {
            self.seen_before = if period.wrapping_sub(self.period) == 1 { self.seen } else { 0 };
            (self.period, self.seen) = (period, 0);
        }
        let weight = (self.seen.max(self.seen_before) >> (budget_bits % 64)).wrapping_add(1);
        self.seen = self.seen.wrapping_add(1);
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        ((self.random >> 32).wrapping_mul(weight) >> 32 == 0).then_some(weight as u32)
    }

    /// Mixes in a number that no sender can foresee. It is for after each sample.
    #[inline(always)]
    pub fn reseed(&mut self, random: u32) {
        self.random ^= u64::from(random);
    }
}

#[cfg(test)]
mod tests;
