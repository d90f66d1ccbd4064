//! A set of hashes, each with a deadline and a few flags, in one word apiece.
//!
//! ```text
//!  63                  36 35            4 3     0
//! | deadline in 2^30 ns  | fingerprint   | flags |
//! ```
//!
//! A new entry takes the place of the one in its row that expires first. So entries with a short life, however many,
//! push out each other and no others. A hash that is not in the set is taken for one that is at most once in 2^29
//! times.

use crate::base::{
    time::Nanos,
    verifier::{bounded_index, branchless_min, in_order, less_mask},
    word::Word,
};

const TIME_SHIFT: u32 = 30;
const DEADLINE_SHIFT: u32 = 36;
const FLAGS: u64 = 15;
const FINGERPRINT: u64 = (1 << DEADLINE_SHIFT) - 1 - FLAGS;

/// A time in the form that entries have it. It is exact to about a second, and lasts for nine years of uptime.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub u64);

impl Time {
    #[inline(always)]
    pub fn of(now: Nanos) -> Self {
        Self(now.0 >> TIME_SHIFT << DEADLINE_SHIFT)
    }

    /// Gives a time that is at least this many seconds later.
    #[inline(always)]
    pub fn after(self, seconds: u64) -> Self {
        Self(self.0.wrapping_add((((seconds * Nanos::SECOND) >> TIME_SHIFT) + 1) << DEADLINE_SHIFT))
    }
}

/// `ROWS` and `WAYS` are powers of two, and `WAYS` is at most eight.
#[repr(transparent)]
#[derive(Debug)]
pub struct ExpiringSet<const ROWS: usize, const WAYS: usize = 8>([[Word; WAYS]; ROWS]);

impl<const ROWS: usize, const WAYS: usize> ExpiringSet<ROWS, WAYS> {
    #[inline(always)]
    pub fn row(&self, hash: u64) -> Row<'_, WAYS> {
        let words = &self.0[bounded_index((hash >> DEADLINE_SHIFT) as usize, ROWS)];
        Row { words, fingerprint: hash & FINGERPRINT }
    }
}

/// The places where one hash may be.
#[derive(Clone, Copy, Debug)]
pub struct Row<'a, const WAYS: usize = 8> {
    words: &'a [Word; WAYS],
    fingerprint: u64,
}

impl<'a, const WAYS: usize> Row<'a, WAYS> {
    /// Gives the word that has the hash, or else the one that expires first. It takes no branch.
    #[inline(always)]
    fn place(self) -> Entry<'a> {
        let rank = |(way, word): (usize, &Word)| {
            let value = word.get();
            value >> 4 << 3 & !less_mask(value & FINGERPRINT ^ self.fingerprint, 1) | way as u64
        };
        let lowest = self.words.iter().enumerate().map(rank).reduce(|a, b| in_order(branchless_min(a, b)));
        let word = &self.words[bounded_index(lowest.unwrap_or(0) as usize, WAYS)];
        Entry { word, value: word.get() }
    }

    #[inline(always)]
    pub fn find(self, now: Time) -> Option<Entry<'a>> {
        let way = self.words.iter().position(|word| word.get() & FINGERPRINT == self.fingerprint)?;
        let word = &self.words[bounded_index(way, WAYS)];
        Some(Entry { word, value: word.get() }).filter(|entry| entry.value >= now.0)
    }

    /// Says whether the row has no room, because of this hash or of others.
    #[inline(always)]
    pub fn is_full(self, now: Time) -> bool {
        self.words.iter().all(|word| word.get() >= now.0)
    }

    /// Enters the hash afresh, with no flags. It tries once more if another CPU has taken the place.
    #[inline(always)]
    pub fn insert(self, deadline: Time) {
        let put = || self.place().replace(deadline.0 | self.fingerprint);
        _ = put() || WAYS > 1 && put();
    }

    #[inline(always)]
    pub fn remove(self, now: Time) {
        self.find(now).inspect(|entry| _ = entry.replace(0));
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    word: &'a Word,
    value: u64,
}

impl Entry<'_> {
    #[inline(always)]
    pub fn flags(self) -> u64 {
        self.value & FLAGS
    }

    #[inline(always)]
    pub fn deadline(self) -> Time {
        Time(self.value & !(FINGERPRINT | FLAGS))
    }

    /// A busy flow writes once a second.
    #[inline(always)]
    pub fn update(self, deadline: Time, flags: u64) {
        self.replace(deadline.0 | self.value & FINGERPRINT | flags);
    }

    #[inline(always)]
    fn replace(self, value: u64) -> bool {
        value == self.value || self.word.compare_exchange(self.value, value)
    }
}
