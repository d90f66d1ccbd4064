//! A rule's warmth, which rises with time while the rule is busy and falls twice as fast while it is quiet.
//!
//! Two words of the rule's first line hold it: the time until which the rule counts as busy, and the time from which it has been
//! warming. Each packet buys a little more of the first. CPUs that race lose a packet's worth, which does no harm.

use bytemuck::{Pod, Zeroable};

use super::share::Share;
use crate::{Env, base::time::Nanos};

/// The words at the start of a rule's first line that hold its warmth.
pub const WORDS: usize = 2;
/// Few enough that a share times a day of nanoseconds fits a word.
pub const COLD_BITS: u32 = 16;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Warmup {
    /// Nanoseconds from cold to warm, or zero for a rule that is always warm.
    pub length: u64,
    /// The share when cold, in [`COLD_BITS`].
    pub cold: u64,
    /// The busy time that a packet or byte buys, in 1/256 nanoseconds.
    pub credit: u64,
    /// How far ahead busy time can be bought.
    pub hold: u64,
}

impl Warmup {
    /// Notes that `amount` has arrived, and gives the warmth.
    #[inline(always)]
    pub fn feed(&self, env: &impl Env, line: u64, now: Nanos, amount: u64) -> Share {
        if !env.settings().warmup.on() || self.length == 0 {
            return Share::WHOLE;
        }
        let Some(line) = env.line(line as u32) else { return Share::WHOLE };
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
            return Share::WHOLE;
        }
        let gain = (1u64 << COLD_BITS).wrapping_sub(self.cold).wrapping_mul(warmth);
        Share::of_parts(self.cold.wrapping_add(gain.checked_div(self.length).unwrap_or(0)) << (Share::BITS - COLD_BITS))
    }
}
