//! A bounded, unbiased sample of verdicts, for `top` and `capture`.
//!
//! Each CPU reports every packet until it has seen its budget in a period, and from there one in `weight`, drawn at
//! random so that no sender can time its packets to go unseen. The weights of a source's samples then add up to its
//! packets on average. Passed and dropped packets have a budget each, so neither hides the other.

use bytemuck::{Pod, Zeroable};

use super::counters::{Reason, RuleId};
use crate::{
    base::time::Nanos,
    net::{
        address::{Address, Family},
        packet::Selector,
    },
};

/// A period is 2^28 ns, about a quarter of a second.
const PERIOD_SHIFT: u32 = 28;
/// The most bytes of a frame that follow its sample.
pub const MAX_CAPTURED: u32 = 2048;

/// What the daemon asks for, as one word of [`crate::env::Shared`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Order {
    /// Samples for each CPU in a period.
    pub budget: u32,
    /// Nonzero to sample passed packets too.
    pub passes: u16,
    /// Nonzero to copy the bytes of dropped frames.
    pub frames: u16,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Sample {
    /// On the fine clock.
    pub time: Nanos,
    /// Zero for a frame that has none that could be read.
    pub source: Address,
    pub family: Family,
    pub selector: Selector,
    /// A [`Reason`].
    pub reason: u32,
    /// The [`RuleId`] that refused it, or [`Sample::NO_RULE`].
    pub rule: u32,
    /// How many packets it stands for.
    pub weight: u32,
    /// Samples before this one that found the queue full.
    pub missed: u32,
    pub interface: u32,
    /// Of the IP packet, and of the frame.
    pub length: u32,
    pub frame_length: u32,
    /// How many of the frame's bytes follow.
    pub captured: u32,
}

impl Sample {
    pub const NO_RULE: u32 = u32::MAX;

    pub fn refuser(&self) -> Option<RuleId> {
        (self.rule != Self::NO_RULE).then_some(RuleId(self.rule))
    }

    pub fn reason(&self) -> Option<(Reason, &'static str)> {
        Reason::ALL.into_iter().find(|&(reason, _)| reason as u32 == self.reason)
    }
}

/// How many packets one CPU has seen lately.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    period: u64,
    seen: u32,
    seen_before: u32,
}

impl Pace {
    /// Counts a packet, and gives its weight if it is drawn.
    ///
    /// Steady traffic yields at most `budget` samples in a period. The first period of a flood of `n` packets yields
    /// `budget * (1 + ln(n / budget))`.
    #[inline(always)]
    pub fn draw(&mut self, now: Nanos, budget: u32, random: impl FnOnce() -> u32) -> Option<u32> {
        let period = now.0 >> PERIOD_SHIFT;
        if period != self.period {
            self.seen_before = if period.wrapping_sub(self.period) == 1 { self.seen } else { 0 };
            (self.period, self.seen) = (period, 0);
        }
        let weight = self.seen.max(self.seen_before).checked_div(budget)?.wrapping_add(1);
        self.seen = self.seen.wrapping_add(1);
        (weight == 1 || (u64::from(random()) * u64::from(weight)) >> 32 == 0).then_some(weight)
    }
}
