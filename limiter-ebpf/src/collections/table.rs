//! A hash table of fixed size, with one word of state for each key.
//!
//! A key lives in its primary [set](super::set) or, if that was full, in its secondary one. A slot whose time has
//! passed is free, so nothing is ever collected. When all eight slots are in use, a new key evicts the one that owes
//! least. A key that has been refused outranks any that has not, and of those the one that was refused last stays
//! longest. So spoofed sources evict each other, not a flooder.

use bytemuck::{Pod, Zeroable};

use super::{
    hash::Secret,
    set::{EvictionScore, FLAGS, InsertOutcome, REFUSED, SPILLED, Set, Slot, WAYS, same_key},
};
use crate::base::{
    hints::Hint,
    verifier::{in_order, less_mask, reloaded, untracked_by},
    word::{CacheLine, Word},
};

/// This is a mebibyte, which a table has only once it has grown or if its rule is slow.
const CACHED_SETS: u32 = 1 << 14;

/// The memory that tables lie in. An index out of range gives `None`.
pub trait Memory {
    fn line(&self, index: u32) -> Option<&CacheLine>;

    #[inline(always)]
    fn word(&self, index: u32) -> Option<&Word> {
        Some(&self.line(index / CacheLine::WORDS)?.0[(index % CacheLine::WORDS) as usize])
    }

    /// Gives two words. The index counts in pairs.
    #[inline(always)]
    fn pair(&self, index: u32) -> Option<&[Word; 2]> {
        self.line(index / (CacheLine::WORDS / 2))?.0.as_chunks().0.get((index % (CacheLine::WORDS / 2)) as usize)
    }

    /// Runs [`Table::insert_or_evict`]. In XDP that is a subprogram, so that the paths around it stay in registers.
    #[inline(always)]
    fn insert_or_evict(&self, table: &Table, key: u64, now: u64) -> SlotHandle {
        table.insert_or_evict(self, key, now).into()
    }
}

impl Memory for [CacheLine] {
    fn line(&self, index: u32) -> Option<&CacheLine> {
        self.get(index as usize)
    }
}

/// A slot as one number, which is all that a subprogram can return.
///
/// ```text
///  63           32 31                   0
/// | InsertOutcome | index of the key word |
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotHandle(pub u64);

impl SlotHandle {
    /// This one leads to no slot.
    pub const NONE: Self = Self(u32::MAX as u64);

    #[inline(always)]
    fn new(index: u32, outcome: InsertOutcome) -> Self {
        Self((outcome as u64) << 32 | u64::from(index))
    }

    #[inline(always)]
    pub fn slot(self, memory: &(impl Memory + ?Sized)) -> Option<Slot<'_>> {
        let (index, [key, state]) = (self.0 as u32, memory.pair(self.0 as u32 / 2)?);
        Some(Slot { index, key, state, outcome: self.outcome() })
    }

    #[inline(always)]
    pub fn outcome(self) -> InsertOutcome {
        match self.0 >> 32 {
            0 => InsertOutcome::Known,
            1 => InsertOutcome::New,
            _ => InsertOutcome::Evicted,
        }
    }
}

impl From<Option<Slot<'_>>> for SlotHandle {
    #[inline(always)]
    fn from(slot: Option<Slot>) -> Self {
        slot.map_or(Self::NONE, |slot| Self::new(slot.index, slot.outcome))
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Table {
    pub secret: Secret,
    /// The index of its first line.
    pub first: u32,
    /// A table of one set is a total's, and has a single slot with no key.
    pub sets: u32,
    /// The index of the first side word. Each slot has `side_words` of those, for state that one word cannot hold.
    pub side: u32,
    pub side_words: u32,
    /// These two make an [`EvictionScore`] of a time.
    pub horizon: u64,
    pub debt: u64,
    /// A rank up to this is evicted without a look in the secondary set, unless the primary one has seen a refusal.
    pub evict_below: u64,
}

impl Table {
    /// Gives a table that evicts by the score of an algorithm, at any time.
    pub fn evicting(self, EvictionScore { horizon, debt, .. }: EvictionScore, evict_below: u64) -> Self {
        Self { horizon, debt, evict_below, ..self }
    }

    /// Gives the score at `now`, which is in the units of the table's algorithm.
    #[inline(always)]
    pub fn score(&self, now: u64) -> EvictionScore {
        EvictionScore { now, horizon: self.horizon, debt: self.debt }
    }

    #[inline(always)]
    pub fn key(&self, digest: u64) -> u64 {
        self.secret.hash(digest) & !FLAGS
    }

    /// Gives the index of a slot's first side word.
    #[inline(always)]
    pub fn side_of(&self, slot: &Slot) -> u32 {
        let number = slot.index.wrapping_sub(self.first.wrapping_mul(CacheLine::WORDS)) / 2;
        self.side.wrapping_add(number.wrapping_mul(self.side_words))
    }

    #[inline(always)]
    pub fn primary<'a>(&self, memory: &'a (impl Memory + ?Sized), key: u64) -> Option<Set<'a>> {
        self.set(memory, key >> 32)
    }

    #[inline(always)]
    fn secondary<'a>(&self, memory: &'a (impl Memory + ?Sized), key: u64) -> Option<Set<'a>> {
        self.set(memory, key & 0xffff_ffff)
    }

    #[inline(always)]
    fn set<'a>(&self, memory: &'a (impl Memory + ?Sized), half: u64) -> Option<Set<'a>> {
        let number = self.first.wrapping_add(((half * u64::from(self.sets)) >> 32) as u32);
        Some(Set { line: memory.line(number)?, number })
    }

    /// Gives the same slot by a pointer whose offset the verifier cannot know. The nine ways to reach a slot then meet
    /// in one state, and the code that follows is checked once.
    #[inline(always)]
    pub fn untracked<'a>(&self, memory: &'a (impl Memory + ?Sized), slot: Slot) -> Option<Slot<'a>> {
        SlotHandle::new(untracked_by(slot.index, self.first), slot.outcome).slot(memory)
    }

    /// Gives the one slot of a total.
    #[inline(always)]
    pub fn only<'a>(&self, memory: &'a (impl Memory + ?Sized)) -> Option<Slot<'a>> {
        let index = untracked_by(self.first.wrapping_mul(CacheLine::WORDS), self.first);
        SlotHandle::new(index, InsertOutcome::Known).slot(memory)
    }

    /// Gives the slot of `key`, if it has one.
    #[inline(always)]
    pub fn lookup<'a>(&self, memory: &'a (impl Memory + ?Sized), key: u64) -> Option<Slot<'a>> {
        let primary = self.primary(memory, key)?;
        if self.sets == 1 {
            return Some(primary.slot(0, InsertOutcome::Known));
        }
        primary.lookup(key).or_else(|| self.secondary(memory, key).filter(|_| primary.has_spilled())?.lookup(key))
    }

    /// Gives the slot of `key`, which is inserted if it has none. A new slot owes nothing.
    #[inline(always)]
    pub fn lookup_or_insert<'a>(&self, memory: &'a (impl Memory + ?Sized), key: u64, now: u64) -> Option<Slot<'a>> {
        if self.sets == 1 {
            return self.only(memory);
        }
        match self.primary(memory, key)?.lookup(key) {
            Some(slot) => self.untracked(memory, slot),
            None => memory.insert_or_evict(self, key, now).slot(memory),
        }
    }

    /// Does the same for a record that may be lost in a race, which spares most inserts a call and two atomic operations.
    #[inline(always)]
    pub fn lookup_or_insert_lossy(
        &self,
        memory: &(impl Memory + ?Sized),
        key: u64,
        score: &EvictionScore,
    ) -> Option<SlotHandle> {
        let primary = self.primary(memory, in_order(key))?;
        Some(match primary.lookup(key).or_else(|| primary.insert_lossy(key, score, self.evict_below)) {
            Some(slot) => self.untracked(memory, slot).into(),
            None => memory.insert_or_evict(self, key, score.now),
        })
    }

    /// Starts to fetch the lines that a key needs, if the table is too large for the cache. Other work then overlaps that.
    #[inline(always)]
    pub fn prefetch(&self, memory: &(impl Memory + ?Sized), key: impl FnOnce() -> u64, with_side: bool) -> Option<()> {
        let primary = (self.sets > CACHED_SETS).then(|| self.primary(memory, key()))??;
        Hint::Keep.give(primary.key(0));
        if with_side {
            Hint::Keep.give(memory.word(self.side_of(&primary.slot(0, InsertOutcome::Known)))?.get());
        }
        Some(())
    }

    /// Does the rest of [`Self::lookup_or_insert`], for a key that was not in its primary set.
    #[inline(always)]
    pub fn insert_or_evict<'a>(&self, memory: &'a (impl Memory + ?Sized), key: u64, now: u64) -> Option<Slot<'a>> {
        let primary = self.primary(memory, key)?;
        if primary.has_spilled()
            && let Some(slot) = self.secondary(memory, key)?.lookup(key)
        {
            return Some(slot);
        }

        let (mut set, mut victim) = (primary, primary.victim(&self.score(now)));
        // The line is read again from here on, which saves stack.
        let primary = Set { line: reloaded(primary.line), ..primary };
        if victim.rank() > self.evict_below || victim.rank() != 0 && primary.has_flags() {
            let secondary = reloaded(self).secondary(memory, key)?;
            let other = secondary.victim(&reloaded(self).score(now));
            if other.rank() < victim.rank() {
                primary.note_spill();
                (set, victim) = (secondary, other);
            }
        }
        // Another CPU may have inserted this key since the search, and so made its slot look taken.
        if let Some(slot) = primary.after(victim.0).lookup(key).or_else(|| set.after(victim.0).lookup(key)) {
            return Some(slot);
        }
        let outcome = if victim.rank() == 0 { InsertOutcome::New } else { InsertOutcome::Evicted };
        let slot = set.slot(victim.0 as u32, outcome);
        let (owner, state) = (slot.key.get(), slot.state.get());
        // If another key wins the slot, this one packet is charged to it.
        if !same_key(owner, key) && slot.key.compare_exchange(owner, key | owner & SPILLED) {
            if victim.rank() != 0 {
                slot.state.compare_exchange(state, now);
            }
            let number = slot.index / CacheLine::WORDS;
            Set { line: memory.line(number)?, number }.age(less_mask(owner & REFUSED, 1) & 1);
        }
        Some(slot)
    }

    /// Gives every slot, for the daemon.
    pub fn slots<'a>(&self, lines: &'a [CacheLine]) -> impl Iterator<Item = Slot<'a>> + use<'a> {
        let sets = lines[self.first as usize..][..self.sets as usize].iter().zip(self.first..);
        sets.flat_map(|(line, number)| (0..WAYS).map(move |way| Set { line, number }.slot(way, InsertOutcome::Known)))
    }
}
