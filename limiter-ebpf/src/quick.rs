//! The token bucket's path for light sources, and so for a flood of forged ones.
//!
//! Whether such a source has a slot, and which, is a coin toss, and a mispredicted branch costs as much as all the
//! rest. So this picks the slot by arithmetic, and charges it with one compare-and-swap. Anything out of the ordinary
//! is left to [`crate::table::Table::claim`] and [`Bucket::take`].

use crate::{
    bucket::Bucket,
    table::{Arrival, FLAGS, Set},
    word::{below, opaque},
};

/// Admits a packet of `key` in its first set, and gives 1 if that displaced a debt, else 0. `None` changes nothing.
///
/// A debt up to `forgivable` is displaced without a look in the second set. That cannot wear a flooder down: a set
/// that has seen a refusal never comes this way.
#[inline(always)]
pub fn admit(set: Set, key: u64, bucket: &Bucket, now: u64, cost: u64, forgivable: u64) -> Option<u64> {
    let first = set.key(0);
    if first & FLAGS != 0 {
        return None;
    }
    let keys = [first, set.key(1), set.key(2), set.key(3)];
    if (keys[1] | keys[2] | keys[3]) & FLAGS != 0 {
        return None;
    }
    // Masks: all ones where the slot holds this key.
    let [in_0, in_1, in_2, in_3] = keys.map(|stored| below((stored ^ key) >> 1, 1));
    let known = opaque(in_0 | in_1 | in_2 | in_3);
    // If CPUs have raced and left the key in two slots, the first counts, as it does for a search.
    let own = !in_0 & (1 + (!in_1 & (1 + (!in_2 & 1))));

    // The slot that is full again soonest. Times wrap, so this may be wrong for a very old one, which fails below.
    let sooner = |(a, a_way): (u64, u64), (b, b_way): (u64, u64)| {
        let second = below(b, a);
        (a.wrapping_add(b.wrapping_sub(a) & second), a_way ^ (a_way ^ b_way) & second)
    };
    let bid = |way: u32| (set.state(way), u64::from(way));
    let (_, spare) = sooner(sooner(bid(0), bid(1)), sooner(bid(2), bid(3)));

    let slot = set.slot((spare ^ (spare ^ own) & known) as u32, Arrival::Known);
    let full_at = slot.state.get();
    let debt = full_at.wrapping_sub(now) & !below(full_at, now);
    let (kept, lost) = (debt & known, debt & !known);
    if lost > forgivable || kept.wrapping_add(cost) > bucket.capacity {
        return None;
    }
    // Whoever moves the state owns the slot.
    if !slot.state.replace(full_at, now.wrapping_add(kept).wrapping_add(cost)) {
        return None;
    }
    slot.key.set(key);
    Some(lost.wrapping_neg() >> 63)
}
