//! Fixed and sliding windows.
//!
//! Time is cut into cells. A key's state, its head, holds the last cell in which it still counts and all that the
//! key has used. A fixed window is no more than that. A sliding window also keeps a ring of its closed cells in side
//! words, and reads it only when a new cell begins, to take off the ones that have expired.

use bytemuck::{Pod, Zeroable};

use crate::{
    Env,
    base::{
        time::Nanos,
        word::{Word, below, blur, turns, zero_after},
    },
    collections::table::{EvictionScore, Slot, Table},
};

pub const MAX_CELLS: u32 = 100;
/// Half of what a head can count, which leaves room for CPUs that add at once.
pub const MAX_LIMIT: u64 = 1 << 38;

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
    /// One cell, as a head or a closed cell holds it: a power of two.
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
    /// Set in a head whose ring is its own. Otherwise the ring holds what the slot's last key left.
    #[inline(always)]
    fn has_ring(&self) -> u64 {
        self.step >> 1
    }

    #[inline(always)]
    fn used(&self) -> u64 {
        self.has_ring().wrapping_sub(1)
    }

    /// How far ahead of the present a head that begins now is.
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
            evict_below: 0,
        }
    }

    /// Counts `amount` if that keeps the window within `limit`, or if the window is empty.
    #[inline(always)]
    pub fn take(&self, env: &impl Env, table: &Table, slot: &Slot, now: u64, amount: u64, limit: u64) -> bool {
        let (span, used) = (self.lead(), self.used());
        if env.settings().cells != 0 && self.ring != 0 {
            self.roll(env, slot.state, table.side_of(slot.index), now);
        }
        for _ in 0..TRIES {
            let head = slot.state.get();
            let lead = head.wrapping_sub(now);
            if lead > self.horizon || head & used == 0 {
                if amount > self.limit {
                    return false;
                }
                if slot.state.compare_exchange(head, now.wrapping_add(span) | amount) {
                    return true;
                }
            } else if lead < span && self.ring != 0 {
                return false;
            } else {
                // When CPUs race for the last place, the loser's amount stays counted. To take it back could take it
                // from a later cell, and let the window overflow.
                return (head & used) + amount <= limit && (slot.state.add(amount) & used) + amount <= limit;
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

    /// Closes a head's cell if a later one has begun, and takes off the closed cells that have expired by `now`.
    ///
    /// Only the CPU that moves the head writes the closed cell. Whatever the ring lacks is taken to belong to the
    /// newest cell, so a late or lost write makes the window stricter, never looser.
    #[inline(always)]
    fn roll(&self, env: &impl Env, state: &Word, ring: u32, now: u64) -> Option<()> {
        let old = state.get();
        if old.wrapping_sub(now) >= self.lead() || old & self.used() == 0 {
            return None;
        }
        // The CPU that gave the head its ring had emptied that first, so the ring is read after the head.
        let ring = ring.wrapping_add(zero_after(old) as u32);
        let cell = old & self.step.wrapping_neg();
        let closed = env.sum_ring(self, ring, cell.wrapping_sub(self.lead()), old & self.has_ring());
        let expired = closed.saturating_sub(env.sum_ring(self, ring, now, 1));
        for _ in 0..TRIES {
            let head = state.get();
            if head ^ old >= self.step {
                break;
            }
            let used = head & self.used();
            if state
                .compare_exchange(head, now.wrapping_add(self.lead()) | self.has_ring() | used.saturating_sub(expired))
            {
                let place = old.checked_div(self.step)?.checked_rem(self.ring.into())?;
                env.word(ring.wrapping_add(place as u32))?
                    .set(old & self.step.wrapping_neg() | used.saturating_sub(closed));
                break;
            }
        }
        Some(())
    }

    /// What the closed cells from word `ring` on count at `time`. A ring that is not `owned` is emptied.
    #[inline(always)]
    pub fn sum_ring(&self, env: &impl Env, ring: u32, time: u64, owned: u64) -> Option<u64> {
        let mut sum = 0u64;
        for index in turns(0, env.settings().cells.min(MAX_CELLS)) {
            // Blurred, or the verifier would learn the length from each way out of the loop, and keep them all apart.
            if index >= blur(self.ring.into()) {
                break;
            }
            let word = env.word(ring.wrapping_add(index as u32))?;
            if blur(owned) == 0 {
                word.set(0);
            }
            let cell = word.get();
            // Halved, so that `below` holds for any cell.
            sum = sum.wrapping_add(cell & self.used() & below(cell.wrapping_sub(time) >> 1, self.lead() >> 1));
        }
        Some(sum)
    }
}
