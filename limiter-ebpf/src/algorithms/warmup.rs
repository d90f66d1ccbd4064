//! A rule's warmth, which rises with time while the rule is busy and falls twice as fast while it is quiet.
//!
//! Each packet buys a little more busy time. CPUs that race lose a packet's worth, which does no harm.

use bytemuck::{Pod, Zeroable};

use super::share::Share;
use crate::base::{time::Nanos, word::Word};

#[repr(C)]
#[derive(Debug, Default)]
pub struct Warmth {
    busy_until: Word,
    warming_since: Word,
}

impl Warmth {
    /// Makes the rule cold.
    pub fn reset(&self) {
        self.busy_until.set(0);
        self.warming_since.set(0);
    }
}

/// The cold share has so few bits that it times a day of nanoseconds fits a word.
pub const COLD_BITS: u32 = 16;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Warmup {
    /// The time from cold to warm, in nanoseconds.
    pub length: u64,
    /// The share when cold, in [`COLD_BITS`].
    pub cold: u64,
    /// The busy time that a packet or byte buys, in 1/256 nanoseconds.
    pub credit: u64,
    /// Busy time can be bought this far ahead.
    pub hold: u64,
}

impl Warmup {
    /// Notes that `amount` has arrived, and gives the warmth.
    #[inline(always)]
    pub fn feed(&self, state: &Warmth, now: Nanos, amount: u64) -> Share {
        let Warmth { busy_until, warming_since: since } = state;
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
            return Share::WHOLE;
        }
        let gain = (1u64 << COLD_BITS).wrapping_sub(self.cold).wrapping_mul(warmth);
        Share::of_parts(self.cold.wrapping_add(gain.checked_div(self.length).unwrap_or(0)) << (Share::BITS - COLD_BITS))
    }
}
