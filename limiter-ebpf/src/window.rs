//! Fixed and sliding windows.
//!
//! Time is cut into cells. A key's state, its head, holds the last cell in which it still counts and all that the
//! key has used. A fixed window is no more than that. A sliding window also keeps a ring of its closed cells in side
//! words, and reads it only when a new cell begins, to take off the ones that have expired.

use bytemuck::{Pod, Zeroable};

use crate::{
    Machine,
    clock::Nanos,
    table::{Gauge, Slot, Table},
    word::{Word, below, blur, turns, zero_after},
};

pub const MAX_CELLS: u32 = 100;
/// Half of what a head can count, which leaves room for CPUs that add at once.
pub const MAX_LIMIT: u64 = 1 << 38;

/// Heads and closed cells hold a cell number, which wraps, above this bit.
pub const CELL_SHIFT: u32 = 40;
const CELL: u64 = !0 << CELL_SHIFT;
/// Set in a head whose ring is its own. Otherwise the ring holds what the slot's last key left.
const HAS_RING: u64 = 1 << 39;
const USED: u64 = HAS_RING - 1;

/// A CPU loses a race for a head only to one that began the same cell, or to a packet of the cell before.
const TRIES: usize = 3;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Window {
    /// Nanoseconds in a cell.
    pub cell: u64,
    pub limit: u64,
    /// `span`, and the cells that another CPU's clock may be ahead, shifted like a cell number.
    pub horizon: u64,
    /// For how many cells after its own a packet still counts.
    pub span: u32,
    /// The length of the ring: `span` for a sliding window, zero for a fixed one.
    pub ring: u32,
}

impl Window {
    #[inline(always)]
    pub fn gauge(&self, now: Nanos) -> Gauge {
        Gauge {
            now: now.0.checked_div(self.cell).unwrap_or(0) << CELL_SHIFT,
            horizon: self.horizon,
            debt: USED,
            forgivable: 0,
        }
    }

    /// Counts `amount` if that keeps the window within `limit`, or if the window is empty.
    #[inline(always)]
    pub fn take(&self, machine: &impl Machine, table: &Table, slot: &Slot, now: u64, amount: u64, limit: u64) -> bool {
        let span = u64::from(self.span) << CELL_SHIFT;
        if machine.settings().cells != 0 && self.ring != 0 {
            roll(machine, slot.state, table.side_of(slot.index), self.ring, now);
        }
        for _ in 0..TRIES {
            let head = slot.state.get();
            let lead = head.wrapping_sub(now);
            if lead > self.horizon || head & USED == 0 {
                if amount > self.limit {
                    return false;
                }
                if slot.state.replace(head, now.wrapping_add(span) | amount) {
                    return true;
                }
            } else if lead < span && self.ring != 0 {
                return false;
            } else {
                // When CPUs race for the last place, the loser's amount stays counted. To take it back could take it
                // from a later cell, and let the window overflow.
                return (head & USED) + amount <= limit && (slot.state.add(amount) & USED) + amount <= limit;
            }
        }
        false
    }

    /// Takes back what was just counted, unless its cell has closed meanwhile.
    #[inline(always)]
    pub fn refund(&self, state: &Word, now: u64, amount: u64) {
        for _ in 0..TRIES {
            let head = state.get();
            let closed = self.ring != 0 && head.wrapping_sub(now) >> CELL_SHIFT != u64::from(self.span);
            if closed || head & USED < amount || state.replace(head, head - amount) {
                return;
            }
        }
    }
}

/// Closes a head's cell if a later one has begun, and takes off the closed cells that have expired by `now`.
///
/// Only the CPU that moves the head writes the closed cell. Whatever the ring lacks is taken to belong to the newest
/// cell, so a late or lost write makes the window stricter, never looser.
#[inline(always)]
fn roll(machine: &impl Machine, state: &Word, ring: u32, cells: u32, now: u64) -> Option<()> {
    let old = state.get();
    let span = u64::from(cells) << CELL_SHIFT;
    if old.wrapping_sub(now) >= span || old & USED == 0 {
        return None;
    }
    // The CPU that gave the head its ring had emptied that first, so the ring is read after the head.
    let ring = ring.wrapping_add(zero_after(old) as u32);
    let closed = machine.sum_ring(ring, cells, (old & CELL).wrapping_sub(span), old & HAS_RING);
    let expired = closed.saturating_sub(machine.sum_ring(ring, cells, now, HAS_RING));
    for _ in 0..TRIES {
        let head = state.get();
        if (head ^ old) & CELL != 0 {
            break;
        }
        if state.replace(head, now.wrapping_add(span) | HAS_RING | (head & USED).saturating_sub(expired)) {
            let place = ((old >> CELL_SHIFT) as u32).checked_rem(cells)?;
            machine.word(ring.wrapping_add(place))?.set(old & CELL | (head & USED).saturating_sub(closed));
            break;
        }
    }
    Some(())
}

/// What the `cells` closed cells from word `ring` on count at `time`. A ring that is not `owned` is emptied.
#[inline(always)]
pub fn sum_ring(machine: &impl Machine, ring: u32, cells: u32, time: u64, owned: u64) -> Option<u64> {
    let mut sum = 0u64;
    for index in turns(0, machine.settings().cells.min(MAX_CELLS)) {
        // Blurred, or the verifier would learn `cells` from each way out of the loop, and keep them all apart.
        if index >= blur(cells.into()) {
            break;
        }
        let word = machine.word(ring.wrapping_add(index as u32))?;
        if blur(owned) == 0 {
            word.set(0);
        }
        let cell = word.get();
        sum = sum.wrapping_add(cell & USED & below(cell.wrapping_sub(time) >> CELL_SHIFT, cells.into()));
    }
    Some(sum)
}
