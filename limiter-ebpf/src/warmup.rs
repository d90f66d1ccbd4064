//! A rule's warmth, which rises with time while the rule is busy and falls twice as fast while it is quiet.
//!
//! Two words of the arena hold it: the time until which the rule counts as busy, and the time from which it has been
//! warming. Each packet buys a little more of the first. CPUs that race lose a packet's worth, which does no harm.

use bytemuck::{Pod, Zeroable};

use crate::{Machine, clock::Nanos};

/// The share of its rate that a rule admits now, out of [`Chill::WARM`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chill(u64);

impl Chill {
    const BITS: u32 = 16;
    pub const WARM: Self = Self(1 << Self::BITS);

    pub fn share(self) -> f64 {
        self.0 as f64 / Self::WARM.0 as f64
    }

    #[inline(always)]
    pub fn dearer(self, cost: u64) -> u64 {
        if self == Self::WARM {
            return cost;
        }
        // In two steps, since a slow rule's cost has no bits to spare.
        let share = self.0.max(1);
        ((cost / share) << Self::BITS).wrapping_add(((cost % share) << Self::BITS) / share)
    }

    #[inline(always)]
    pub fn fewer(self, limit: u64) -> u64 {
        limit.wrapping_mul(self.0) >> Self::BITS
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Warmup {
    /// Nanoseconds from cold to warm, or zero for a rule that is always warm.
    pub length: u64,
    /// The share when cold, out of 2^16.
    pub cold: u64,
    /// The busy time that a packet or byte buys, in 1/256 nanoseconds.
    pub credit: u64,
    /// How far ahead busy time can be bought.
    pub hold: u64,
    /// The arena's line that holds the two words.
    pub line: u64,
}

impl Warmup {
    /// Notes that `amount` has arrived, and gives the warmth.
    #[inline(always)]
    pub fn feed(&self, machine: &impl Machine, now: Nanos, amount: u64) -> Chill {
        if !machine.settings().warmup.on() || self.length == 0 {
            return Chill::WARM;
        }
        let Some(line) = machine.line(self.line as u32) else { return Chill::WARM };
        let [busy_until, since, ..] = &line.0;
        let (now, until) = (now.0, busy_until.get());
        let mut warmth = until.min(now).saturating_sub(since.get()).min(self.length);
        if until < now {
            warmth = warmth.saturating_sub((now - until).wrapping_mul(2));
            since.set(now.wrapping_sub(warmth));
        }
        // A busy rule skips the write, so that CPUs share the line.
        if until < now.wrapping_add(self.hold - self.hold / 8) {
            let bought = amount.wrapping_mul(self.credit) >> 8;
            busy_until.set(until.max(now).wrapping_add(bought).min(now.wrapping_add(self.hold)));
        }
        if warmth == self.length {
            return Chill::WARM;
        }
        let gain = Chill::WARM.0.wrapping_sub(self.cold).wrapping_mul(warmth);
        Chill(self.cold.wrapping_add(gain.checked_div(self.length).unwrap_or(0)))
    }
}
