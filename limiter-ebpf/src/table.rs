//! A fixed table of one word of state for each key.
//!
//! A cache line is a set of four slots, and a key may live in either of two sets. A slot whose time has passed is
//! free, so nothing is ever collected. When all eight are in use, the newcomer takes the one that owes least, and a
//! key that has been refused outranks any that has not. So forged sources displace each other, not a flooder.

use bytemuck::{Pod, Zeroable};

use crate::{
    Machine,
    address::Secret,
    word::{Line, Word, below, least, opaque},
};

pub const WAYS: u32 = 4;
/// The bit of a slot's key that says it has been refused.
pub const REFUSED: u64 = 1;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Table {
    pub secret: Secret,
    /// The first line in the arena.
    pub first: u32,
    pub sets: u32,
    /// The word at which each slot's `side_words` further words start, for state that one word cannot hold.
    pub side: u32,
    pub side_words: u32,
}

/// Tells what a state word owes at one moment, whichever algorithm wrote it.
///
/// Every state is a time plus a debt, and wraps. It is live while it is at most `horizon` ahead of `now`.
#[derive(Clone, Copy, Debug)]
pub struct Gauge {
    pub now: u64,
    /// Below 2^59.
    pub horizon: u64,
    /// The bits of the lead over `now` that are debt.
    pub debt: u64,
}

impl Gauge {
    /// Zero for a free slot. Otherwise higher the more it would cost to forget it, and below 2^60.
    #[inline(always)]
    pub fn rank(&self, key: u64, state: u64) -> u64 {
        let lead = state.wrapping_sub(self.now);
        // The lead is 1 to `horizon`, halved so that `below` holds for any state.
        let live = opaque(below(lead.wrapping_sub(1) >> 1, self.horizon >> 1));
        (lead & self.debt | (key & REFUSED) << 59) & live
    }
}

/// The slot of one key.
#[derive(Clone, Copy, Debug)]
pub struct Slot<'a> {
    /// The arena's word that holds the key. The state follows it.
    pub index: u32,
    pub key: &'a Word,
    pub state: &'a Word,
    pub arrival: Arrival,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    Known,
    New,
    /// New, in place of a key that still owed something.
    Displacing,
}

impl<'a> Slot<'a> {
    #[inline(always)]
    fn new(line: &'a Line, number: u32, way: u32, arrival: Arrival) -> Self {
        let word = way % WAYS * 2;
        let index = number.wrapping_mul(Line::WORDS).wrapping_add(word);
        Self { index, key: &line.0[word as usize], state: &line.0[word as usize + 1], arrival }
    }

    /// The same slot, by a pointer whose offset the verifier cannot know. The nine ways to reach a slot then meet
    /// in one state, and the code that follows is checked once.
    #[inline(always)]
    pub fn merged(self, machine: &'a impl Machine, table: &Table) -> Option<Self> {
        // Zero, as a table is smaller than 2^31 lines.
        let unknown = (table.sets as i32 >> 31) as u32;
        let index = self.index ^ unknown;
        Some(Self::new(machine.line(index / Line::WORDS)?, index / Line::WORDS, index / 2, self.arrival))
    }

    #[inline(always)]
    pub fn was_refused(&self) -> bool {
        self.key.get() & REFUSED != 0
    }

    /// Only the first refusal writes, so a flood from one source moves no cache line between CPUs.
    #[inline(always)]
    pub fn note_refusal(&self) {
        let key = self.key.get();
        if key & REFUSED == 0 {
            self.key.replace(key, key | REFUSED);
        }
    }
}

impl Table {
    #[inline(always)]
    pub fn key(&self, digest: u64) -> u64 {
        self.secret.hash(digest) & !REFUSED
    }

    /// The line of a key's first (0) or second (1) set.
    #[inline(always)]
    pub fn set(&self, key: u64, choice: u32) -> u32 {
        let half = if choice == 0 { key >> 32 } else { key & 0xffff_ffff };
        self.first.wrapping_add(((half * u64::from(self.sets)) >> 32) as u32)
    }

    /// The first side word of the slot whose key is at word `slot`.
    #[inline(always)]
    pub fn side_of(&self, slot: u32) -> u32 {
        let number = slot.wrapping_sub(self.first.wrapping_mul(Line::WORDS)) / 2;
        self.side.wrapping_add(number.wrapping_mul(self.side_words))
    }

    /// The slot of `key`, if it has one.
    #[inline(always)]
    pub fn get<'a>(&self, machine: &'a impl Machine, key: u64) -> Option<Slot<'a>> {
        let search = |choice| {
            let number = self.set(key, choice);
            holder(machine.line(number)?, number, key)
        };
        search(0).or_else(|| search(1))
    }

    /// The slot of `key`, which is claimed if it has none. A new slot owes nothing.
    ///
    /// CPUs that claim for one key at once pick the same slot, unless the set changes between their reads. Then
    /// each is charged one packet in a slot of its own, and later packets all find the first of those.
    #[inline(always)]
    pub fn claim<'a>(&self, machine: &'a impl Machine, key: u64, gauge: Gauge) -> Option<Slot<'a>> {
        let near_number = self.set(key, 0);
        let near = machine.line(near_number)?;
        if let Some(slot) = holder(near, near_number, key) {
            return Some(slot);
        }
        let far_number = self.set(key, 1);
        let far = machine.line(far_number)?;
        if let Some(slot) = holder(far, far_number, key) {
            return Some(slot);
        }

        // The low three bits say which slot. They break ties towards the start of the first set, where a search
        // ends soonest.
        let mut best = cheapest(near, &gauge);
        if best >> 3 != 0 {
            best = least(best, cheapest(far, &gauge) | u64::from(WAYS));
        }
        let (line, number) = if best & u64::from(WAYS) == 0 { (near, near_number) } else { (far, far_number) };
        let arrival = if best >> 3 == 0 { Arrival::New } else { Arrival::Displacing };
        let slot = Slot::new(line, number, best as u32, arrival);

        let (owner, state) = (slot.key.get(), slot.state.get());
        // If another key wins the slot, this one packet is charged to it.
        if !same(owner, key) && slot.key.replace(owner, key) && arrival == Arrival::Displacing {
            slot.state.replace(state, gauge.now);
        }
        Some(slot)
    }
}

#[inline(always)]
fn same(stored: u64, key: u64) -> bool {
    stored ^ key <= REFUSED
}

#[inline(always)]
fn holder(line: &Line, number: u32, key: u64) -> Option<Slot<'_>> {
    let way = (0..WAYS).find(|&way| same(line.0[way as usize * 2].get(), key))?;
    Some(Slot::new(line, number, way, Arrival::Known))
}

#[inline(always)]
fn cheapest(line: &Line, gauge: &Gauge) -> u64 {
    let bid = |way: usize| gauge.rank(line.0[way * 2].get(), line.0[way * 2 + 1].get()) << 3 | way as u64;
    least(least(bid(0), bid(1)), least(bid(2), bid(3)))
}
