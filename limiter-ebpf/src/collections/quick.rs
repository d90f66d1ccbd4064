//! A token bucket's first packet from a source, and so every packet of a flood of spoofed ones.
//!
//! This is [`crate::collections::table::Table::insert_or_evict`] and [`crate::algorithms::gcra::Bucket::take`] in one compare-and-swap, for the usual
//! case of a set that has room.

use super::table::{InsertOutcome, Set, WAYS};
use crate::base::word::{below, opaque};

/// Admits a packet of a key that its first set lacked, and gives 1 if that displaced a debt, else 0. `None` charges
/// nothing, and may leave the key in a slot for the next search to find.
///
/// A debt up to `evict_below` is displaced without a look in the second set. That cannot wear a flooder down: a set
/// that has seen a refusal never comes this way.
#[inline(always)]
pub fn admit(set: Set, key: u64, now: u64, cost: u64, evict_below: u64) -> Option<u64> {
    // The slot that is full again soonest, without a branch: its lead over `now`, with its way in the two lowest bits.
    // Times wrap, so this may be wrong for a very old slot, which is then judged by its real state below.
    let victim = |way: u32| set.state(way).wrapping_sub(now) & !3 | u64::from(way);
    let sooner = |a: u64, b: u64| a.wrapping_add(b.wrapping_sub(a) & below(b, a));
    let best = sooner(sooner(victim(0), victim(1)), sooner(victim(2), victim(3)));
    let slot = set.slot(opaque(best) as u32, InsertOutcome::New);
    let full_at = slot.state.get();

    // The keys are read after the states, and ours is written before the state moves. So two CPUs that meet one new
    // key either choose the same slot, or the second sees the first one's key.
    let lost = full_at.wrapping_sub(now) & !below(full_at, now);
    if lost > evict_below || !set.after(full_at).is_open_to(key) {
        return None;
    }
    slot.key.set(key);
    if slot.state.compare_exchange(full_at, now.wrapping_add(cost)) {
        return Some(lost.wrapping_neg() >> 63);
    }
    // If this CPU was held up, the key may have run up a debt in another slot, which this one must not hide.
    let set = set.after(slot.state.get());
    if (0..WAYS).any(|way| set.holds(way, key) & (u64::from(way) != best & 3)) {
        slot.key.compare_exchange(key, 0);
    }
    None
}
