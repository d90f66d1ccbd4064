//! Fixed and sliding windows.
//!
//! Time is cut into cells. A key's state, its head, holds the last cell in which it still counts and all that the
//! key has used. A fixed window is no more than that. A sliding window also keeps a ring of its closed cells in side
//! words, and reads it only when a new cell begins, to take off the ones that have expired.

use bytemuck::{Pod, Zeroable};

use crate::{
    base::{
        time::Nanos,
        verifier::{counter, less_mask, reloaded, untracked},
        word::{Word, zero_after},
    },
    collections::{
        set::{EvictionScore, Slot},
        table::{Memory, Table},
    },
};

pub const MAX_CELLS: u32 = 100;
/// This is half of what a head can count, which leaves room for CPUs that add at once.
pub const MAX_LIMIT: u64 = 1 << 38;

/// A CPU loses a race for a head only to one that began the same cell, or to a packet of the cell before.
const TRIES: usize = 3;

/// The memory that holds the rings of sliding windows.
pub trait Rings: Memory + Sized {
    /// Gives the length of the longest ring, which the verifier takes as the bound of the loop.
    #[inline(always)]
    fn longest_ring(&self) -> u32 {
        MAX_CELLS
    }

    /// Runs [`Window::roll`]. In XDP that is a subprogram, so that the verifier follows its loop once.
    #[inline(always)]
    fn roll(&self, window: &Window, head: u32, ring: u32, now: u64) {
        window.roll(self, head, ring, now);
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Window {
    /// The length of a cell, in nanoseconds.
    pub cell: u64,
    pub limit: u64,
    /// This is `span` and the cells that another CPU's clock may be ahead, shifted like a cell number.
    pub horizon: u64,
    /// A packet still counts for this many cells after its own.
    pub span: u32,
    /// The length of the ring: `span` for a sliding window, zero for a fixed one.
    pub ring: u32,
    /// The power of two that stands for one cell in a head or a closed cell.
    ///
    /// ```text
    /// | cell number, which wraps | the ring is this key's own | used |
    ///                          ^ step
    /// ```
    ///
    /// The count has no more bits than the limit needs, so that the cell number has the rest and seldom wraps.
    pub step: u64,
}

impl Window {
    /// This bit is set in a head whose ring is its own. Otherwise the ring holds what the slot's last key left.
    #[inline(always)]
    fn has_ring(&self) -> u64 {
        self.step >> 1
    }

    #[inline(always)]
    fn used(&self) -> u64 {
        self.has_ring().wrapping_sub(1)
    }

    /// Says how far ahead of the present a head that begins now is.
    #[inline(always)]
    pub fn lead(&self) -> u64 {
        u64::from(self.span).wrapping_mul(self.step)
    }

    #[inline(always)]
    pub fn score(&self, now: Nanos) -> EvictionScore {
        EvictionScore {
            now: now.0.checked_div(self.cell).unwrap_or(0).wrapping_mul(self.step),
            horizon: self.horizon,
            debt: self.used(),
        }
    }

    /// Counts `amount` if that keeps the window within `limit`, or if the window is empty.
    #[inline(always)]
    pub fn take(&self, rings: &impl Rings, table: &Table, slot: &Slot, now: u64, amount: u64, limit: u64) -> bool {
        if rings.longest_ring() != 0 && self.ring != 0 && self.has_old_cell(slot.state.get(), now) {
            rings.roll(self, slot.index.wrapping_add(1), table.side_of(slot), now);
        }
        reloaded(self).count(slot.state, now, amount, limit)
    }

    /// Gives the head of an empty window once it has counted `amount`, unless that is more than it can ever hold.
    #[inline(always)]
    pub fn first_head(&self, now: u64, amount: u64) -> Option<u64> {
        (amount <= self.limit).then_some(now.wrapping_add(self.lead()) | amount)
    }

    /// Counts as a fixed window of the same length would.
    #[inline(always)]
    pub fn take_fixed(&self, state: &Word, now: u64, amount: u64) -> bool {
        Self { ring: 0, ..*self }.count(state, now, amount, self.limit)
    }

    #[inline(always)]
    fn count(&self, state: &Word, now: u64, amount: u64, limit: u64) -> bool {
        let (span, used) = (self.lead(), self.used());
        for _ in 0..TRIES {
            let head = state.get();
            let lead = head.wrapping_sub(now);
            if lead > self.horizon || head & used == 0 {
                let Some(first) = self.first_head(now, amount) else { return false };
                if state.compare_exchange(head, first) {
                    return true;
                }
            } else if lead < span && self.ring != 0 {
                return false;
            } else {
                // When CPUs race for the last place, the loser's amount stays counted. To take it back could take it
                // from a later cell, and let the window overflow.
                return (head & used) + amount <= limit && (state.add(amount) & used) + amount <= limit;
            }
        }
        false
    }

    /// Takes back what was just counted, unless its cell has closed meanwhile.
    #[inline(always)]
    pub fn refund(&self, state: &Word, now: u64, amount: u64) {
        for _ in 0..TRIES {
            let head = state.get();
            let closed = self.ring != 0 && head.wrapping_sub(now).wrapping_sub(self.lead()) >= self.step;
            if closed || head & self.used() < amount || state.compare_exchange(head, head - amount) {
                return;
            }
        }
    }

    /// Says whether a head still counts something, and a later cell than its own has begun.
    #[inline(always)]
    fn has_old_cell(&self, head: u64, now: u64) -> bool {
        head.wrapping_sub(now) < self.lead() && head & self.used() != 0
    }

    /// Closes the old cell of the head at word `head`, and takes off the closed cells that have expired by `now`.
    ///
    /// Only the CPU that moves the head writes the closed cell. Whatever the ring lacks is taken to belong to the
    /// newest cell, so a late or lost write makes the window stricter, never looser.
    #[inline(always)]
    pub fn roll(&self, rings: &impl Rings, head: u32, ring: u32, now: u64) -> Option<()> {
        let old = rings.word(head).map(Word::get).filter(|&old| self.has_old_cell(old, now))?;
        // The CPU that gave the head its ring had emptied that first, so the ring is read after the head.
        let ring = ring.wrapping_add(zero_after(old) as u32);
        let (closed, live) = self.sum_ring(rings, ring, old, now)?;
        let state = rings.word(head)?;
        for _ in 0..TRIES {
            let (window, head) = (reloaded(self), state.get());
            if head ^ old >= window.step {
                break;
            }
            let used = head & window.used();
            let left = used.saturating_sub(closed.saturating_sub(live));
            if state.compare_exchange(head, now.wrapping_add(window.lead()) | window.has_ring() | left) {
                let index = old.checked_div(window.step)?.checked_rem(window.ring.into())?;
                let cell = old & window.step.wrapping_neg() | used.saturating_sub(closed);
                return rings.word(ring.wrapping_add(index as u32)).map(|word| word.set(cell));
            }
        }
        None
    }

    /// Sums the closed cells that counted when the head's cell began, and those that count at `now`. A ring that is
    /// not the head's own is emptied.
    #[inline(always)]
    fn sum_ring(&self, rings: &impl Rings, ring: u32, head: u64, now: u64) -> Option<(u64, u64)> {
        let (mut closed, mut live) = (0u64, 0u64);
        for index in counter(0, rings.longest_ring().min(MAX_CELLS)) {
            let window = reloaded(self);
            // If it tracked the length, the verifier would learn it at each way out of the loop, and keep them apart.
            if index >= untracked(window.ring.into()) {
                break;
            }
            let word = rings.word(ring.wrapping_add(index as u32))?;
            if untracked(head & window.has_ring()) == 0 {
                word.set(0);
            }
            let cell = word.get();
            // Both are halved, so that `less_mask` holds for any cell.
            let counted =
                |time: u64| cell & window.used() & less_mask(cell.wrapping_sub(time) >> 1, window.lead() >> 1);
            closed = closed.wrapping_add(counted((head & window.step.wrapping_neg()).wrapping_sub(window.lead())));
            live = live.wrapping_add(counted(now));
        }
        Some((closed, live))
    }
}
