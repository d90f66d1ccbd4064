//! A fixed table of one word of state for each key.
//!
//! A cache line is a set of four slots, and a key lives in its first set or, if that was full, in its second. A slot whose time has passed is
//! free, so nothing is ever collected. When all eight are in use, the newcomer takes the one that owes least, and a
//! key that has been refused outranks any that has not. So spoofed sources displace each other, not a flooder.

use bytemuck::{Pod, Zeroable};

use super::arena::Arena;
use crate::{
    base::word::{CacheLine, Word, after, below, least, opaque},
    net::address::Secret,
};

pub const WAYS: u32 = 4;
/// A table with fewer sets, as each of hundreds of rules has, is crowded by a thousand keys.
pub const ROOMY_SETS: u32 = 2048;
/// The bit of a slot's key that says it has been refused.
pub const REFUSED: u64 = 1;
/// The bit of a set's first key that says some key of this set has gone to its second. It is never cleared.
const SPILLED: u64 = 2;
pub const FLAGS: u64 = REFUSED | SPILLED;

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
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct EvictionScore {
    pub now: u64,
    /// Below 2^59.
    pub horizon: u64,
    /// The bits of the lead over `now` that are debt.
    pub debt: u64,
    /// A rank up to this is displaced without a look in the second set, unless the first has seen a refusal.
    pub evict_below: u64,
}

impl EvictionScore {
    /// Zero for a free slot. Otherwise higher the more it would cost to forget it, and below 2^60.
    #[inline(always)]
    pub fn rank(&self, key: u64, state: u64) -> u64 {
        let lead = state.wrapping_sub(self.now);
        // The lead is 1 to `horizon`, halved so that `below` holds for any state.
        let live = below(lead.wrapping_sub(1) >> 1, self.horizon >> 1);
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
    pub outcome: InsertOutcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InsertOutcome {
    Known,
    New,
    /// The key is new, and an active entry was evicted for it.
    Displacing,
}

/// A slot as one number, which is all that a BPF function can return.
#[derive(Clone, Copy, Debug)]
pub struct SlotHandle(pub u64);

impl SlotHandle {
    /// It leads to no slot.
    pub const VOID: Self = Self(u32::MAX as u64);

    #[inline(always)]
    fn new(index: u32, outcome: InsertOutcome) -> Self {
        Self((outcome as u64) << 32 | u64::from(index))
    }

    #[inline(always)]
    pub fn slot(self, arena: &impl Arena) -> Option<Slot<'_>> {
        let (index, [key, state]) = (self.0 as u32, arena.pair(self.0 as u32 / 2)?);
        let outcome = match self.0 >> 32 {
            0 => InsertOutcome::Known,
            1 => InsertOutcome::New,
            _ => InsertOutcome::Displacing,
        };
        Some(Slot { index, key, state, outcome })
    }
}

impl<'a> Slot<'a> {
    /// The same slot, by a pointer whose offset the verifier cannot know. The nine ways to reach a slot then meet
    /// in one state, and the code that follows is checked once.
    #[inline(always)]
    pub fn merged(self, arena: &'a impl Arena, table: &Table) -> Option<Self> {
        SlotHandle::new(self.index ^ table.zero(), self.outcome).slot(arena)
    }

    #[inline(always)]
    pub fn handle(&self) -> SlotHandle {
        SlotHandle::new(self.index, self.outcome)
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
            self.key.compare_exchange(key, key | REFUSED);
        }
    }
}

impl Table {
    /// The verifier does not know that a table is smaller than 2^31 lines.
    #[inline(always)]
    fn zero(&self) -> u32 {
        (opaque(self.first.into()) as i32 >> 31) as u32
    }

    #[inline(always)]
    pub fn key(&self, digest: u64) -> u64 {
        self.secret.hash(digest) & !FLAGS
    }

    /// The first side word of the slot whose key is at word `slot`.
    #[inline(always)]
    pub fn side_of(&self, slot: u32) -> u32 {
        let number = slot.wrapping_sub(self.first.wrapping_mul(CacheLine::WORDS)) / 2;
        self.side.wrapping_add(number.wrapping_mul(self.side_words))
    }

    /// The slot of `key`, if it has one.
    #[inline(always)]
    pub fn get<'a>(&self, arena: &'a impl Arena, key: u64) -> Option<Slot<'a>> {
        let primary = self.primary(arena, key)?;
        if self.sets == 1 {
            return Some(primary.slot(0, InsertOutcome::Known));
        }
        primary.lookup(key).or_else(|| self.secondary(arena, key).filter(|_| primary.has_spilled())?.lookup(key))
    }

    #[inline(always)]
    pub fn primary<'a>(&self, arena: &'a impl Arena, key: u64) -> Option<Set<'a>> {
        self.set(arena, key >> 32)
    }

    #[inline(always)]
    fn secondary<'a>(&self, arena: &'a impl Arena, key: u64) -> Option<Set<'a>> {
        self.set(arena, key & 0xffff_ffff)
    }

    #[inline(always)]
    fn set<'a>(&self, arena: &'a impl Arena, half: u64) -> Option<Set<'a>> {
        let number = self.first.wrapping_add(((half * u64::from(self.sets)) >> 32) as u32);
        Some(Set { line: arena.line(number)?, number })
    }

    /// Every slot, for the daemon.
    pub fn slots<'a>(&self, arena: &'a [CacheLine]) -> impl Iterator<Item = Slot<'a>> {
        let sets = (self.first..self.first + self.sets).map(|number| Set { line: &arena[number as usize], number });
        sets.flat_map(|set| (0..WAYS).map(move |way| set.slot(way, InsertOutcome::Known)))
    }

    /// Puts a key of another table into an empty slot of this one, which no packet reads yet, and gives its index.
    pub fn adopt(&self, arena: &impl Arena, stored: u64) -> Option<u32> {
        let [primary, secondary] = [self.primary(arena, stored), self.secondary(arena, stored & !FLAGS)];
        let empty = |set: Set<'_>| (0..WAYS).find(|&way| set.key(way) == 0);
        let slot = match empty(primary?) {
            Some(way) => primary?.slot(way, InsertOutcome::New),
            None => secondary?.slot(
                empty(secondary?).inspect(|_| primary.into_iter().for_each(Set::note_spill))?,
                InsertOutcome::New,
            ),
        };
        slot.key.set(stored & !SPILLED);
        Some(slot.index)
    }

    /// The one slot of a total.
    #[inline(always)]
    pub fn only<'a>(&self, arena: &'a impl Arena) -> Option<Slot<'a>> {
        SlotHandle::new(self.first.wrapping_mul(CacheLine::WORDS) ^ self.zero(), InsertOutcome::Known).slot(arena)
    }

    /// The slot of `key`. One is claimed if it has none, and a new slot owes nothing.
    #[inline(always)]
    pub fn find<'a>(&self, arena: &'a impl Arena, key: u64, score: impl FnOnce() -> EvictionScore) -> Option<Slot<'a>> {
        if self.sets == 1 {
            return self.only(arena);
        }
        match self.primary(arena, key)?.lookup(key) {
            Some(slot) => slot.merged(arena, self),
            None => arena.insert_or_evict(self, key, &score()).slot(arena),
        }
    }

    /// The rest of [`Self::find`], for a key that was not in its first set.
    #[inline(always)]
    pub fn insert_or_evict<'a>(&self, arena: &'a impl Arena, key: u64, score: &EvictionScore) -> Option<Slot<'a>> {
        let primary = self.primary(arena, key)?;
        if primary.has_spilled()
            && let Some(slot) = self.secondary(arena, key)?.lookup(key)
        {
            return Some(slot);
        }

        let (mut set, mut victim) = (primary, primary.cheapest(score));
        if victim.rank() > score.evict_below || victim.rank() != 0 && primary.has_flags() {
            let secondary = self.secondary(arena, key)?;
            let other = secondary.cheapest(score);
            if other.rank() < victim.rank() {
                primary.note_spill();
                (set, victim) = (secondary, other);
            }
        }
        // Another CPU may have claimed for this key since the search, and so made its slot look taken.
        if let Some(slot) = primary.after(victim.0).lookup(key).or_else(|| set.after(victim.0).lookup(key)) {
            return Some(slot);
        }
        let slot =
            set.slot(victim.0 as u32, if victim.rank() == 0 { InsertOutcome::New } else { InsertOutcome::Displacing });
        let (owner, state) = (slot.key.get(), slot.state.get());
        // If another key wins the slot, this one packet is charged to it.
        if !same(owner, key) && slot.key.compare_exchange(owner, key | owner & SPILLED) && victim.rank() != 0 {
            slot.state.compare_exchange(state, score.now);
        }
        Some(slot)
    }
}

#[inline(always)]
fn same(stored: u64, key: u64) -> bool {
    stored ^ key <= FLAGS
}

/// A slot's rank, and in the low three bits what breaks a tie: free slots that keep a stale mark go first, and then
/// those that a search reaches soonest.
#[derive(Clone, Copy)]
struct Victim(u64);

impl Victim {
    #[inline(always)]
    fn rank(self) -> u64 {
        self.0 >> 3
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Set<'a> {
    line: &'a CacheLine,
    number: u32,
}

impl<'a> Set<'a> {
    #[inline(always)]
    pub fn slot(self, way: u32, outcome: InsertOutcome) -> Slot<'a> {
        let word = way % WAYS * 2;
        let index = self.number.wrapping_mul(CacheLine::WORDS).wrapping_add(word);
        Slot { index, key: &self.line.0[word as usize], state: &self.line.0[word as usize + 1], outcome }
    }

    /// The same set, read after the load that gave `loaded`.
    #[inline(always)]
    pub fn after(self, loaded: u64) -> Self {
        Self { line: after(loaded, self.line), ..self }
    }

    #[inline(always)]
    pub fn key(self, way: u32) -> u64 {
        self.slot(way, InsertOutcome::Known).key.get()
    }

    #[inline(always)]
    pub fn state(self, way: u32) -> u64 {
        self.slot(way, InsertOutcome::Known).state.get()
    }

    #[inline(always)]
    pub fn holds(self, way: u32, key: u64) -> bool {
        same(self.key(way), key)
    }

    /// Whether it has neither this key nor a flag.
    #[inline(always)]
    pub fn is_open_to(self, key: u64) -> bool {
        let mut flags = 0;
        (0..WAYS).map(|way| self.key(way)).inspect(|stored| flags |= stored).all(|stored| stored != key)
            && flags & FLAGS == 0
    }

    #[inline(always)]
    fn has_flags(self) -> bool {
        (self.key(0) | self.key(1) | self.key(2) | self.key(3)) & FLAGS != 0
    }

    #[inline(always)]
    fn has_spilled(self) -> bool {
        self.key(0) & SPILLED != 0
    }

    /// A key that goes far and loses this race is forgotten at once, which costs its one packet.
    #[inline(always)]
    fn note_spill(self) {
        let key = self.key(0);
        if key & SPILLED == 0 {
            self.line.0[0].compare_exchange(key, key | SPILLED);
        }
    }

    #[inline(always)]
    pub fn lookup(self, key: u64) -> Option<Slot<'a>> {
        (0..WAYS).find(|&way| self.holds(way, key)).map(|way| self.slot(way, InsertOutcome::Known))
    }

    /// [`Self::lookup`] for a crowded table. Which way has a key is then a coin toss, so arithmetic beats branches.
    #[inline(always)]
    pub fn lookup_in_crowd(self, key: u64) -> Option<Slot<'a>> {
        let [first, second, third, fourth] = [0, 1, 2, 3].map(|way| below((self.key(way) ^ key) >> 2, 1));
        let way = opaque(!first & (second & 1 | !second & (third & 2 | !third & 3)));
        (first | second | third | fourth != 0).then(|| self.slot(way as u32, InsertOutcome::Known))
    }

    /// Gives `key` a slot whose rank is at most `evict_below`, with plain stores, unless it may be in its second
    /// set. It is for records that may be lost in a race.
    #[inline(always)]
    pub fn insert(self, key: u64, score: &EvictionScore) -> Option<Slot<'a>> {
        let victim = |way: u32| score.rank(0, self.state(way)) << 3 | u64::from(way);
        let best = Victim(least(least(victim(0), victim(1)), least(victim(2), victim(3))));
        if best.rank() > score.evict_below || self.has_spilled() {
            return None;
        }
        let slot = self.slot(best.0 as u32, InsertOutcome::New);
        slot.state.set(score.now);
        slot.key.set(key);
        Some(slot)
    }

    #[inline(always)]
    fn cheapest(self, score: &EvictionScore) -> Victim {
        let victim = |way| {
            let key = self.key(way);
            score.rank(key, self.state(way)) << 3 | (!key & REFUSED) << 2 | u64::from(way)
        };
        Victim(least(least(victim(0), victim(1)), least(victim(2), victim(3))))
    }
}
