//! Chooses which packets to drop when a limit that many sources share is full.
//!
//! Nothing is shed until the limit itself refuses a packet. That fills the pacer, a second bucket that drains at the
//! limit's rate and that every admitted packet adds to. While the pacer holds anything the limit is overloaded, and a
//! packet passes only if it leaves its own reserve of the pacer free. The level settles where what passes equals the
//! rate, and every packet with a smaller reserve than that gets through.
//!
//! Under `random`, the reserve is drawn afresh for each packet. Under `fair` it grows with what the source has lately
//! been admitted, which levels the heavy sources and spares the light ones, and it is smallest for established
//! sources: those that have gone two seconds without a refusal.

use bytemuck::{Pod, Zeroable};

use super::gcra::{Bucket, MAX_SKEW};
use crate::{
    base::{time::Nanos, verifier::less_mask, word::Word},
    collections::{set::EvictionScore, table::Table},
};

/// A source's load halves, and its reputation changes, once in 2^28 ns, about a quarter of a second.
const SLICE_SHIFT: u32 = 28;
/// A record holds a number of slices, which wraps, above this bit.
const TIME_SHIFT: u32 = 40;
/// A silent source is remembered for this many slices.
const MEMORY: u64 = 120;

/// The load of a source that gets the whole rate, at the end of a slice. Loads are in nanoseconds of that rate.
pub const FULL_LOAD: u64 = 2 << SLICE_SHIFT;
/// A source's first packet ranks as if it had a 32nd of that: above a flooder, below a light source that is known.
const NEW_LEVEL: u64 = 16 * ((FULL_LOAD / 32).ilog2() as u64 - 3);

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Shed {
    /// The bucket whose debt is the level of the overload.
    pub pacer: Bucket,
    /// The reserve that each step of [`level`] adds, when a load's whole range is to span the shedding zone.
    pub step: u64,
    /// The level of one small packet's load, and the levels from there to [`FULL_LOAD`].
    pub floor: u32,
    pub levels: u32,
    /// The load of a packet or byte, in 1/256 nanoseconds.
    pub weight: u64,
    /// The table of [`SourceStats`], under `fair`.
    pub source_stats: Table,
}

/// Gives about sixteen times the base-two logarithm, for loads below 2^36.
#[inline(always)]
pub fn level(load: u64) -> u64 {
    let (mut rest, mut halvings) = (load, 0);
    for shift in [16, 8, 4, 2, 1] {
        let by = less_mask(0, rest >> (shift + 4)) & shift;
        rest >>= by;
        halvings += by;
    }
    halvings * 16 + rest
}

impl Shed {
    /// Gives the part of the zone that `load` stands for. It is logarithmic, so that it tells light sources apart as
    /// well as heavy ones, and so that a random load still spreads the drops at a thousandfold overload.
    #[inline(always)]
    fn reserve(&self, load: u64) -> u64 {
        self.reserve_at(level(load))
    }

    #[inline(always)]
    fn reserve_at(&self, level: u64) -> u64 {
        level.saturating_sub(self.floor.into()).min(self.levels.into()).wrapping_mul(self.step)
    }

    #[inline(always)]
    pub fn random_reserve(&self, random: u64) -> u64 {
        self.reserve((random >> 32) % FULL_LOAD)
    }

    /// Established sources, and those that have proved their address, share the top third of the zone. Everyone else
    /// shares the lower five eighths. Neither standing protects more than half of the rate.
    #[inline(always)]
    pub fn fair_reserve(&self, stats: SourceStats, is_proven: bool) -> u64 {
        let reserve =
            if stats.is_new() && !is_proven { self.reserve_at(NEW_LEVEL) } else { self.reserve(stats.load()) };
        if (is_proven || stats.reputation() >= SourceStats::ESTABLISHED) && stats.load() <= FULL_LOAD / 2 {
            reserve * 5 / 16
        } else {
            (u64::from(self.levels).wrapping_mul(self.step) * 3 + reserve * 5) / 8
        }
    }
}

/// What a fair limit remembers of a source. A table ranks it by the same order.
///
/// ```text
///  63                         40 39        36 35  2       1             0
/// | slice in which it expires   | reputation | load | refused lately | seen |
/// ```
#[derive(Clone, Copy, Debug)]
pub struct SourceStats(u64);

impl SourceStats {
    const SEEN: u64 = 1;
    const REFUSED: u64 = 2;
    const LOAD_SHIFT: u32 = 2;
    const MAX_LOAD: u64 = (1 << 33) - 1;
    const REPUTATION_SHIFT: u32 = 36;
    const MAX_REPUTATION: u64 = 15;
    const ESTABLISHED: u64 = 8;
    /// A slice with a refusal costs this much reputation. A long-established source outlasts two, as at the start of an
    /// overload.
    const PENALTY: u64 = 3;
    /// A record with no load and no reputation is evicted at once.
    pub const EVICT_BELOW: u64 = Self::SEEN | Self::REFUSED;

    #[inline(always)]
    pub fn score(now: Nanos) -> EvictionScore {
        let horizon = (MEMORY + (MAX_SKEW >> SLICE_SHIFT)) << TIME_SHIFT;
        EvictionScore { now: now.0 >> SLICE_SHIFT << TIME_SHIFT, horizon, debt: !(!0 << TIME_SHIFT) }
    }

    /// Brings the record `state` up to the present slice.
    #[inline(always)]
    pub fn recall(state: u64, score: EvictionScore, overloaded: bool) -> Self {
        let fresh = score.now.wrapping_add(MEMORY << TIME_SHIFT);
        let (old, lead) = (Self(state), state.wrapping_sub(score.now));
        if lead > score.horizon || state & Self::SEEN == 0 {
            return Self(fresh);
        }
        let age = MEMORY.saturating_sub(lead >> TIME_SHIFT);
        if age == 0 {
            return old;
        }
        let reputation = if state & Self::REFUSED != 0 {
            old.reputation().saturating_sub(Self::PENALTY)
        } else {
            // In an overload, a source that was lucky twice must not pass for one that is always there.
            (old.reputation() + age.min(if overloaded { 1 } else { 4 })).min(Self::MAX_REPUTATION)
        };
        let load = old.load() >> age.min(63);
        Self(fresh | reputation << Self::REPUTATION_SHIFT | load << Self::LOAD_SHIFT | Self::SEEN)
    }

    #[inline(always)]
    fn reputation(self) -> u64 {
        self.0 >> Self::REPUTATION_SHIFT & Self::MAX_REPUTATION
    }

    #[inline(always)]
    fn load(self) -> u64 {
        self.0 >> Self::LOAD_SHIFT & Self::MAX_LOAD
    }

    #[inline(always)]
    fn is_new(self) -> bool {
        self.0 & Self::SEEN == 0
    }

    #[inline(always)]
    pub fn refused(self) -> Self {
        Self(self.0 | Self::REFUSED)
    }

    #[inline(always)]
    pub fn loaded(self, load: u64) -> Self {
        let added = load.min(FULL_LOAD / 4).min(Self::MAX_LOAD - self.load());
        Self(self.0 + (added << Self::LOAD_SHIFT))
    }

    /// Writes only a change: outside an overload that is once a slice, and in one it is once for each admission.
    #[inline(always)]
    pub fn store(self, state: &Word) {
        if state.get() != self.0 | Self::SEEN {
            state.set(self.0 | Self::SEEN);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_new_source_has_the_level_of_its_load() {
        assert_eq!(super::level(super::FULL_LOAD / 32), super::NEW_LEVEL);
    }
}
