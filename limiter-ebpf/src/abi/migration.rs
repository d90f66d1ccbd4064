//! Moves a key's state from the table that a rule had before a change to the one that it has now.
//!
//! The new table starts empty. The daemon then moves every key, and until it has finished each packet moves its own
//! first. To move a key twice changes nothing, so they need not take turns, and no allowance can be spent in both.

use bytemuck::{Pod, Zeroable};

use super::meter::Meter;
use crate::{
    algorithms::window::MAX_CELLS,
    base::verifier::{counter, reloaded, untracked},
    collections::{
        set::{FLAGS, REFUSED, Slot},
        table::Memory,
    },
};

/// A slot has a ring, and two words to shed by.
const MAX_SIDE_WORDS: u32 = MAX_CELLS + 2;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Migration {
    /// Its table has no sets if there is nothing to move.
    pub from: Meter,
    /// This is nonzero if that ran on the fine clock.
    pub fine_clock: u64,
    /// If this is nonzero, a state means the same in both tables. It is then copied, with this many side words.
    pub is_copy: u32,
    pub side_words: u32,
}

/// A memory, and the time in the units of a table that lies there.
pub type At<'a, M> = (&'a M, u64);

impl Migration {
    /// Moves what a slot of the old table owes, unless its key owes something in the new one.
    #[inline(always)]
    pub fn carry<A: Memory + ?Sized, B: Memory + ?Sized>(
        &self,
        old: &Slot,
        (from, then): At<A>,
        meter: &Meter,
        (to, now): At<B>,
    ) -> Option<()> {
        let (key, state) = (old.key.get(), old.state.get());
        let owed = Some(self.from.table.score(then).rank(0, state)).filter(|&owed| owed != 0)?;
        let state = untracked(if self.is_copy != 0 { state } else { self.converted(owed, meter, now) });
        let old_side = self.from.table.side_of(old);

        let new = meter.table.lookup_or_insert(to, key & !FLAGS, now)?;
        let found = Some(new.state.get()).filter(|&found| reloaded(meter).table.score(now).rank(0, found) == 0)?;
        let new_side = reloaded(meter).table.side_of(&new);
        for at in counter(0, MAX_SIDE_WORDS) {
            if at >= untracked(reloaded(self).side_words.into()) {
                break;
            }
            to.word(new_side.wrapping_add(at as u32))?.set(from.word(old_side.wrapping_add(at as u32))?.get());
        }
        if new.state.compare_exchange(found, state) && key & REFUSED != 0 {
            new.key.or(key & REFUSED);
        }
        Some(())
    }

    /// Gives the state in which a key has used as many packets or bytes of another limit, or all of it.
    #[inline(always)]
    fn converted(&self, owed: u64, Meter { bucket, window, .. }: &Meter, now: u64) -> u64 {
        let cost = self.from.bucket.cost.max(1);
        let (whole, rest) = (owed / cost, owed % cost);
        if window.cell != 0 {
            return now.wrapping_add(window.lead()).wrapping_add(window.limit.min(whole + u64::from(rest != 0)));
        }
        // The part of a packet is rounded up to a 256th.
        let part = (rest.div_ceil((cost >> 8).max(1)).min(256)).wrapping_mul((bucket.cost >> 8).max(1));
        let whole = whole.min(bucket.capacity.checked_div(bucket.cost).unwrap_or(0)).wrapping_mul(bucket.cost);
        now.wrapping_add(whole.wrapping_add(part).min(bucket.capacity))
    }
}
