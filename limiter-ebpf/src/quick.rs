//! A token bucket's first packet from a source, and so every packet of a flood of forged ones.
//!
//! This is [`crate::table::Table::claim`] and [`crate::bucket::Bucket::take`] in one compare-and-swap, for the usual
//! case of a set that has room.

use crate::{
    table::{Arrival, Set},
    word::{below, opaque},
};

/// Admits a packet of a key that its first set lacks, and gives 1 if that displaced a debt, else 0. `None` changes nothing.
///
/// A debt up to `forgivable` is displaced without a look in the second set. That cannot wear a flooder down: a set
/// that has seen a refusal never comes this way.
#[inline(always)]
pub fn admit(set: Set, key: u64, now: u64, cost: u64, forgivable: u64) -> Option<u64> {
    if set.has_flags() {
        return None;
    }
    // The slot that is full again soonest, without a branch. Times wrap, so this may be wrong for a very old one, which fails below.
    let sooner = |(a, a_way): (u64, u64), (b, b_way): (u64, u64)| {
        let second = below(b, a);
        (a.wrapping_add(b.wrapping_sub(a) & second), a_way ^ (a_way ^ b_way) & second)
    };
    let bid = |way: u32| (set.state(way), u64::from(way));
    let (full_at, spare) = sooner(sooner(bid(0), bid(1)), sooner(bid(2), bid(3)));

    // Whoever moves the state owns the slot. Another CPU with the same key may meanwhile claim a second one, which
    // admits one packet more.
    let slot = set.slot(opaque(spare) as u32, Arrival::New);
    let lost = full_at.wrapping_sub(now) & !below(full_at, now);
    if lost > forgivable || !slot.state.replace(full_at, now.wrapping_add(cost)) {
        return None;
    }
    slot.key.set(key);
    // If this CPU was held up, that second slot may have run up a debt. A search finds the earlier of the two, so an
    // earlier one hands its own debt over and gives way.
    let holds = |way: u32| below((set.key(way) ^ key) >> 2, 1) & 1 << way;
    let later = (holds(1) | holds(2) | holds(3)) >> spare >> 1;
    if later != 0 && slot.key.replace(key, 0) {
        let way = spare + 1 + (!later & 1) + u64::from(later & 3 == 0);
        set.slot(opaque(way) as u32, Arrival::Known).state.add(slot.state.get().wrapping_sub(now));
    }
    Some(lost.wrapping_neg() >> 63)
}
