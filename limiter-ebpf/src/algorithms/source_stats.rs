//! What a fair limit remembers of a source: what it gets now, how hard it pushes, and what was usual for it.
//!
//! A source's usual rate is its average over the last minute or two in which the limit was calm. Those averages add up
//! to no more than the limit then passed, so a flood cannot earn more by behaving first. Sizes are in packets, or in
//! units of 64 bytes.

use super::gcra::MAX_SKEW;
use crate::{
    base::{
        time::Nanos,
        verifier::{branchless_min, less_mask},
    },
    collections::set::EvictionScore,
};

/// Time counts in slices of 2^28 ns, about a quarter of a second.
const SLICE_SHIFT: u32 = 28;
/// A load loses an eighth in each slice, and so is the sum of about this many.
const LOAD_SLICES: u64 = 8;
/// Loads and debts count in this many parts of a packet.
const PARTS: u64 = 16;

/// A table ranks these as numbers, so it keeps a source with a history longest, and then the one that sent last.
///
/// ```text
///  63                       44       43        42    41      39           38           37   36   27 26   0
/// | slice in which it expires | has history | calm | pressure | refused in its slice | seen | rank  | load |
/// ```
#[derive(Clone, Copy, Debug)]
pub struct SourceStats(pub u64);

impl SourceStats {
    const TIME_SHIFT: u32 = 44;
    /// A silent source is remembered for five minutes if it has a history, and otherwise for eight seconds.
    const LONG_MEMORY: u64 = 1120;
    const SHORT_MEMORY: u64 = 30;
    const HAS_HISTORY: u64 = 1 << 43;
    /// The limit was calm when the source last sent.
    const CALM: u64 = 1 << 42;
    /// Pressure rises by two with each slice in which it was refused, and falls by one with each other in which it sent.
    const PRESSURE_SHIFT: u32 = 39;
    const MAX_PRESSURE: u64 = 7;
    const REFUSED: u64 = 1 << 38;
    const SEEN: u64 = 1 << 37;
    /// Until the slice ends or a packet is admitted, none can rank before this. It counts from the first that is kept.
    const RANK_SHIFT: u32 = 27;
    const RANK: u64 = 1023 << Self::RANK_SHIFT;
    const FIRST_RANK: u64 = 256;
    /// This is four million packets a second, or two gigabits.
    const MAX_LOAD: u64 = (1 << 27) - 1;

    const NEW: Self = Self(0);
    /// A record with no history is evicted at once.
    pub const EVICT_BELOW: u64 = (Self::SHORT_MEMORY + 1) << Self::TIME_SHIFT;
    /// Its side word is a [`History`].
    pub const SIDE_WORDS: u32 = 1;

    #[inline(always)]
    pub fn score(now: Nanos) -> EvictionScore {
        let horizon = (Self::LONG_MEMORY + (MAX_SKEW >> SLICE_SHIFT)) << Self::TIME_SHIFT;
        EvictionScore { now: now.0 >> SLICE_SHIFT << Self::TIME_SHIFT, horizon, debt: u64::MAX }
    }

    /// Gives the load of a source that gets this size a second.
    pub fn load_at(per_second: f64) -> u64 {
        ((per_second * ((LOAD_SLICES * PARTS) << SLICE_SHIFT) as f64 / 1e9) as u64).min(Self::MAX_LOAD)
    }

    #[inline(always)]
    pub fn load_of(size: u64) -> u64 {
        size.wrapping_mul(PARTS)
    }

    /// Gives the record in a slot's state word, and the number of slices since it was written.
    #[inline(always)]
    pub fn recall(state: u64, score: EvictionScore) -> (Self, u64) {
        let lead = state.wrapping_sub(score.now);
        if lead.wrapping_sub(1) >= score.horizon {
            return (Self::NEW, 0);
        }
        (Self(state), Self(state).memory().saturating_sub(lead >> Self::TIME_SHIFT))
    }

    #[inline(always)]
    fn memory(self) -> u64 {
        Self::SHORT_MEMORY + u64::from(self.has_history()) * (Self::LONG_MEMORY - Self::SHORT_MEMORY)
    }

    /// Gives the state word for it, as of the present slice.
    #[inline(always)]
    pub fn stamped(self, score: EvictionScore) -> u64 {
        score.now.wrapping_add(self.memory() << Self::TIME_SHIFT) | self.0 & !(!0 << Self::TIME_SHIFT)
    }

    /// Gives the state word for `next`, in the same slice.
    #[inline(always)]
    pub fn followed_by(self, next: Self) -> u64 {
        let memory = if self.is_new() { 0 } else { self.memory() };
        next.0.wrapping_add(next.memory().wrapping_sub(memory) << Self::TIME_SHIFT)
    }

    /// Brings it forward by some slices, which are not none.
    #[inline(always)]
    #[must_use]
    pub fn aged(self, slices: u64) -> Self {
        // These are the first five powers of 7/8, in 128ths. The next is about a half.
        const POWERS: u64 = u64::from_le_bytes([128, 112, 98, 86, 75, 0, 0, 0]);
        let load = (self.load() * (POWERS >> (slices % 5 * 8) & 0xff)) >> branchless_min(7 + slices / 5, 63);
        let change = if self.0 & Self::REFUSED != 0 { 3 } else { 0 };
        let pressure = branchless_min((self.pressure() + change).saturating_sub(1), Self::MAX_PRESSURE);
        Self(self.0 & Self::HAS_HISTORY | Self::SEEN | pressure << Self::PRESSURE_SHIFT | load)
    }

    /// `rank` is the best that its next packets can have, or zero.
    #[inline(always)]
    #[must_use]
    pub fn refused(self, rank: u64) -> Self {
        Self(
            self.0 & !Self::RANK
                | Self::REFUSED
                | Self::SEEN
                | rank.saturating_sub(Self::FIRST_RANK) << Self::RANK_SHIFT & Self::RANK,
        )
    }

    #[inline(always)]
    pub fn best_rank(self) -> Option<u64> {
        (self.0 & Self::RANK != 0).then_some(((self.0 & Self::RANK) >> Self::RANK_SHIFT) + Self::FIRST_RANK)
    }

    #[inline(always)]
    #[must_use]
    pub fn charged(self, size: u64, is_calm: bool) -> Self {
        let load = branchless_min(self.load() + Self::load_of(size), Self::MAX_LOAD);
        Self(
            self.0 & !(Self::CALM | Self::RANK | Self::MAX_LOAD)
                | Self::SEEN
                | load
                | (u64::from(is_calm) * (Self::HAS_HISTORY | Self::CALM)),
        )
    }

    #[inline(always)]
    pub fn is_new(self) -> bool {
        self.0 & Self::SEEN == 0
    }

    #[inline(always)]
    pub fn has_history(self) -> bool {
        self.0 & Self::HAS_HISTORY != 0
    }

    #[inline(always)]
    pub fn was_calm(self) -> bool {
        self.0 & Self::CALM != 0
    }

    /// Gives what it has lately been admitted.
    #[inline(always)]
    pub fn load(self) -> u64 {
        self.0 & Self::MAX_LOAD
    }

    #[inline(always)]
    fn pressure(self) -> u64 {
        self.0 >> Self::PRESSURE_SHIFT & Self::MAX_PRESSURE
    }

    /// Says whether it has been refused in this slice.
    #[inline(always)]
    pub fn is_refused_now(self) -> bool {
        self.0 & Self::REFUSED != 0
    }

    /// Says whether it has been refused in more than one slice of late.
    #[inline(always)]
    pub fn is_pushing(self) -> bool {
        self.pressure() > 2
    }

    /// Gives the levels to add to that of its load. One that is often refused ranks as if it got twice as much, which
    /// leaves a source within its share room for its ups and downs.
    #[inline(always)]
    pub fn penalty(self) -> u64 {
        self.pressure().saturating_sub(2) * 7 / 2
    }
}

/// How a source's traffic compares with its history.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conduct {
    /// With half of this packet it is ahead of its usual rate by this many 1,024ths of its history, and that is tolerated.
    Usual(u64),
    /// Its history has only a few packets, and its next one is due.
    Seldom,
    /// The same, but its next one is not due.
    Early,
    /// It is further ahead, but by no more than all that its history has counted.
    Bursting,
    Unusual,
}

/// What a source was admitted while the limit was calm, and how far it has since run ahead of that.
///
/// ```text
///  63  36 35    26 25       0
/// | debt | slices | admitted |
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct History(pub u64);

impl History {
    pub const NONE: Self = Self(0);
    const MAX_ADMITTED: u64 = (1 << 26) - 1;
    const MAX_DEBT: u64 = (1 << 28) - 1;
    /// When it is this long, over two minutes, both its length and its count are halved.
    const LONGEST: u64 = 512;
    /// A source may be ahead of its usual rate by two seconds of that and this many packets, and by as many again if they
    /// are no more than an eighth of its history.
    const SLACK: u64 = 4;
    /// A history with fewer packets than this gives no rate to go by.
    const FEW: u64 = 6;
    /// This is 54 seconds.
    const MOST_OF_A_MINUTE: u64 = 200;

    #[inline(always)]
    fn new(admitted: u64, slices: u64, debt: u64) -> Self {
        Self(branchless_min(debt, Self::MAX_DEBT) << 36 | slices << 26 | branchless_min(admitted, Self::MAX_ADMITTED))
    }

    #[inline(always)]
    fn admitted(self) -> u64 {
        self.0 & Self::MAX_ADMITTED
    }

    #[inline(always)]
    fn slices(self) -> u64 {
        self.0 >> 26 & (2 * Self::LONGEST - 1)
    }

    #[inline(always)]
    fn debt(self) -> u64 {
        self.0 >> 36
    }

    /// Gives the part of `parts` that falls in this many of its slices. A history is taken to be at least as long as a
    /// load, so that the first packets of a flood earn little.
    #[inline(always)]
    fn within(self, parts: u64, slices: u64) -> u64 {
        parts.wrapping_mul(slices) / self.slices().max(LOAD_SLICES)
    }

    /// Says whether a source with only a few packets has been silent for about as long as it was between those. It is
    /// taken to send once a minute if they came together.
    #[inline(always)]
    fn is_due_after(self, slices: u64) -> bool {
        let gaps = self.admitted().saturating_sub(1);
        slices >= Self::MOST_OF_A_MINUTE
            || slices >= Self::MOST_OF_A_MINUTE / Self::FEW
                && slices * gaps * 8 >= self.slices().max(Self::MOST_OF_A_MINUTE) * 7
    }

    /// Brings it forward by some slices, to where the source has these statistics. They lengthen it if the limit is
    /// calm, or was before them.
    #[inline(always)]
    #[must_use]
    pub fn aged(self, stats: SourceStats, slices: u64, is_calm: bool, was_calm: bool) -> Self {
        let parts = self.admitted() * PARTS;
        // An average may be too low by chance, and more so if it is of few packets.
        let earned = parts + parts / 8 + branchless_min(parts / 4, 8 * PARTS);
        let debt = match self.admitted() {
            ..Self::FEW => u64::from(!self.is_due_after(slices)),
            _ => self.debt().saturating_sub(self.within(earned, slices)),
        };
        if !is_calm && !was_calm {
            return Self::new(self.admitted(), self.slices(), debt);
        }
        let length = self.slices() + slices;
        let halvings = (less_mask(Self::LONGEST - 1, length) & 1) + (less_mask(2 * Self::LONGEST - 1, length) & 1);
        let aged = Self::new(
            ((self.admitted() + 3) >> halvings).saturating_sub(3 >> halvings).max(1),
            length >> halvings,
            debt,
        );
        // A source that has stepped its rate up starts a new history.
        if is_calm && stats.load() > 2 * aged.within(parts, LOAD_SLICES) + Self::SLACK * PARTS {
            return Self::new(stats.load() / PARTS, LOAD_SLICES, 0);
        }
        aged
    }

    #[inline(always)]
    #[must_use]
    pub fn charged(self, size: u64, is_calm: bool) -> Self {
        if is_calm {
            return Self::new(self.admitted() + size, self.slices(), 0);
        }
        Self::new(self.admitted(), self.slices(), self.debt() + SourceStats::load_of(size))
    }

    /// A refused packet counts too, until the source is well past what is tolerated. So one that pushes stays there.
    #[inline(always)]
    #[must_use]
    pub fn refused(self, size: u64, full_packet: u64) -> Self {
        if self.debt() < 2 * self.tolerated(full_packet) { self.charged(size, false) } else { self }
    }

    /// `full_packet` is the size of one.
    #[inline(always)]
    fn tolerated(self, full_packet: u64) -> u64 {
        self.within(self.admitted() * PARTS, LOAD_SLICES)
            + branchless_min(self.admitted() * PARTS / 8, Self::SLACK * PARTS)
            + Self::SLACK * SourceStats::load_of(full_packet)
    }

    #[inline(always)]
    pub fn conduct(self, stats: SourceStats, size: u64, full_packet: u64) -> Conduct {
        let (debt, tolerated) = (self.debt() + SourceStats::load_of(size), self.tolerated(full_packet));
        match self.admitted() {
            1..Self::FEW if self.debt() == 0 => Conduct::Seldom,
            1..Self::FEW => Conduct::Early,
            0 => Conduct::Unusual,
            admitted if debt < tolerated => Conduct::Usual(debt.midpoint(self.debt()) * (1024 / PARTS) / admitted),
            admitted if debt < tolerated + admitted * PARTS && !stats.is_pushing() => Conduct::Bursting,
            _ => Conduct::Unusual,
        }
    }
}
