//! A set: one cache line of a [table](super::table), with four slots.
//!
//! ```text
//! | key | state | key | state | key | state | key | state |
//!
//!  63                    4      3    2       0
//! | hash of the key       | SPILLED | REFUSED |
//! ```

use crate::base::{
    verifier::{branchless_min, in_order, less_mask, opaque},
    word::{CacheLine, Word, after},
};

pub const WAYS: u32 = 4;
/// These bits of a slot's key say how often and how lately it was refused. Three refusals set them all, and they count
/// down with each key that comes into its set. The last goes only when refused keys are being evicted.
pub const REFUSED: u64 = 7;
/// This bit of a set's first key says that some key of this set has gone to its secondary set. It is never cleared.
pub const SPILLED: u64 = 8;
/// A rank has those bits here, above all but the deepest debts.
const REFUSED_SHIFT: u32 = 57;
pub const FLAGS: u64 = REFUSED | SPILLED;

/// Tells what a state word owes at one moment, whichever algorithm wrote it.
///
/// Every state is a time plus a debt, and wraps. It is live while it is at most `horizon` ahead of `now`.
#[derive(Clone, Copy, Debug)]
pub struct EvictionScore {
    pub now: u64,
    /// This is below 2^59.
    pub horizon: u64,
    /// The bits of the lead over `now` that are debt.
    pub debt: u64,
}

impl EvictionScore {
    /// Gives zero for a free slot. Otherwise the rank is below 2^60, and higher the more an eviction would cost.
    #[inline(always)]
    pub fn rank(&self, key: u64, state: u64) -> u64 {
        let lead = state.wrapping_sub(self.now);
        // The lead is 1 to `horizon`. It is halved so that `less_mask` holds for any state.
        let live = less_mask(lead.wrapping_sub(1) >> 1, self.horizon >> 1);
        (lead & self.debt | (key & REFUSED) << REFUSED_SHIFT) & live
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InsertOutcome {
    Known,
    New,
    /// The key is new, and an active entry was evicted for it.
    Evicted,
}

/// The slot of one key.
#[derive(Clone, Copy, Debug)]
pub struct Slot<'a> {
    /// The index of the word that holds the key. The state follows it.
    pub index: u32,
    pub key: &'a Word,
    pub state: &'a Word,
    pub outcome: InsertOutcome,
}

impl Slot<'_> {
    #[inline(always)]
    pub fn was_refused(&self) -> bool {
        self.key.get() & REFUSED != 0
    }

    /// Marks the key. After the third, refusals write nothing, so a flood from one source moves no cache line between CPUs.
    #[inline(always)]
    pub fn note_refusal(&self) {
        let key = self.key.get();
        if key & REFUSED != REFUSED {
            self.key.compare_exchange(key, key | (key << 1 | 1) & REFUSED);
        }
    }
}

/// A candidate for eviction. The lowest goes first.
///
/// ```text
///  63      3       2        1   0
/// | rank    | not refused | way  |
/// ```
///
/// Of the free slots, those that keep a stale mark go first, and then those that a search reaches soonest.
#[derive(Clone, Copy)]
pub struct Victim(pub u64);

impl Victim {
    #[inline(always)]
    pub fn rank(self) -> u64 {
        self.0 >> 3
    }
}

#[inline(always)]
pub fn same_key(stored: u64, key: u64) -> bool {
    stored ^ key <= FLAGS
}

#[derive(Clone, Copy, Debug)]
pub struct Set<'a> {
    pub line: &'a CacheLine,
    /// The index of that line.
    pub number: u32,
}

impl<'a> Set<'a> {
    #[inline(always)]
    pub fn slot(self, way: u32, outcome: InsertOutcome) -> Slot<'a> {
        let word = way % WAYS * 2;
        let index = self.number.wrapping_mul(CacheLine::WORDS).wrapping_add(word);
        Slot { index, key: &self.line.0[word as usize], state: &self.line.0[word as usize + 1], outcome }
    }

    /// Gives the same set, to be read after the load that gave `loaded`.
    #[inline(always)]
    pub fn after(self, loaded: u64) -> Self {
        Self { line: after(loaded, self.line), ..self }
    }

    #[inline(always)]
    pub fn key(self, way: u32) -> u64 {
        self.slot(way, InsertOutcome::Known).key.get()
    }

    #[inline(always)]
    fn state(self, way: u32) -> u64 {
        self.slot(way, InsertOutcome::Known).state.get()
    }

    #[inline(always)]
    pub fn has_flags(self) -> bool {
        (self.key(0) | self.key(1) | self.key(2) | self.key(3)) & FLAGS != 0
    }

    #[inline(always)]
    pub fn has_spilled(self) -> bool {
        self.key(0) & SPILLED != 0
    }

    /// Marks the set. A key that spills and loses this race is forgotten at once, which costs its one packet.
    #[inline(always)]
    pub fn note_spill(self) {
        let key = self.key(0);
        if key & SPILLED == 0 {
            self.line.0[0].compare_exchange(key, key | SPILLED);
        }
    }

    /// Counts every key's mark of refusal down, but not below `floor`, which is zero or one.
    #[inline(always)]
    pub fn age(self, floor: u64) {
        for word in self.line.0.iter().step_by(2) {
            let key = word.get();
            if key & REFUSED > floor {
                word.compare_exchange(key, key - 1);
            }
        }
    }

    #[inline(always)]
    pub fn lookup(self, key: u64) -> Option<Slot<'a>> {
        (0..WAYS).find(|&way| same_key(self.key(way), key)).map(|way| self.slot(way, InsertOutcome::Known))
    }

    /// Does a [`Self::lookup`] without branches. In a crowded table they could not be predicted.
    #[inline(always)]
    pub fn lookup_branchless(self, key: u64) -> Option<Slot<'a>> {
        let [first, second, third, fourth] = [0, 1, 2, 3].map(|way| less_mask((self.key(way) ^ key) >> 4, 1));
        let way = opaque(!first & (second & 1 | !second & (third & 2 | !third & 3)));
        (first | second | third | fourth != 0).then(|| self.slot(way as u32, InsertOutcome::Known))
    }

    #[inline(always)]
    pub fn victim(self, score: &EvictionScore) -> Victim {
        Victim(lowest(|way| {
            let key = self.key(way);
            in_order(score.rank(key, self.state(way)) << 3 | (!key & 4) | u64::from(way))
        }))
    }

    /// Inserts a key with plain stores, for records that may be lost in a race. It takes only a slot whose rank is at
    /// most `evict_below`, and none if the key may be in its secondary set.
    #[inline(always)]
    pub fn insert_lossy(self, key: u64, score: &EvictionScore, evict_below: u64) -> Option<Slot<'a>> {
        let victim = Victim(lowest(|way| score.rank(0, self.state(way)) << 3 | u64::from(way)));
        if victim.rank() > evict_below || self.has_spilled() {
            return None;
        }
        let slot = self.slot(victim.0 as u32, InsertOutcome::New);
        slot.state.set(score.now);
        slot.key.set(key);
        Some(slot)
    }

    /// Inserts a key with its first packet charged, in one compare-and-swap. Every packet of a spoofed flood comes this
    /// way. It gives the number of evictions, 0 or 1. After `None` nothing has been charged, though the key may be in a
    /// slot for the next search to find.
    ///
    /// It evicts a debt of up to `evict_below`. That cannot wear a flooder down, since it leaves alone a set that has
    /// seen a refusal.
    #[inline(always)]
    pub fn insert_charged(self, key: u64, score: &EvictionScore, charged: u64, evict_below: u64) -> Option<u64> {
        let (now, charged) = (score.now, in_order(charged));
        // This is the slot that is free again soonest: its state, with its way in the two lowest bits. Times
        // wrap, so it may be wrong for a very old slot, which is then judged by its real state below.
        let best = lowest(|way| self.state(way) & !3 | u64::from(way));
        let slot = self.slot(opaque(best) as u32, InsertOutcome::New);
        let full_at = slot.state.get();

        // The keys are read after the states, and ours is written before the state moves. So two CPUs that meet one new
        // key either choose the same slot, or the second sees the first one's key.
        let lost = full_at.wrapping_sub(now) & score.debt & !less_mask(full_at, now);
        if lost > evict_below || self.after(full_at).has_key_or_flags(key) {
            return None;
        }
        slot.key.set(key);
        if slot.state.compare_exchange(full_at, charged) {
            return Some(lost.wrapping_neg() >> 63);
        }
        // If this CPU was held up, the key may have run up a debt in another slot, which this one must not hide.
        let set = self.after(slot.state.get());
        if (0..WAYS).filter(|&way| same_key(set.key(way), key)).count() > 1 {
            slot.key.compare_exchange(key, 0);
        }
        None
    }

    #[inline(always)]
    fn has_key_or_flags(self, key: u64) -> bool {
        let mut flags = 0;
        (0..WAYS)
            .map(|way| self.key(way))
            .inspect(|stored| flags = in_order(flags | stored))
            .any(|stored| stored == key)
            || flags & FLAGS != 0
    }
}

/// Gives the lowest of the four ways' values.
#[inline(always)]
fn lowest(value: impl Fn(u32) -> u64) -> u64 {
    branchless_min(branchless_min(value(0), value(1)), branchless_min(value(2), value(3)))
}
