//! Works out how many of up to 64 rules one packet can match.

use limiter_ebpf::{abi::classifier::Field, net::address::Family};

use super::{
    candidate::{Candidate, Term, set_of},
    values::{Key, Sets, Values},
};

/// Gives a bound that is exact for rules which overlap in pairs only where they all do. Up to `enough`, it just counts.
pub fn most_together(candidates: &[&Candidate], enough: u32, sets: &Sets) -> u32 {
    if candidates.len() <= enough as usize {
        return candidates.len() as u32;
    }
    let mut neighbours = vec![0u64; candidates.len()];
    for (a, b) in (0..candidates.len()).flat_map(|a| (0..a).map(move |b| (a, b))) {
        if can_overlap(candidates[a], candidates[b], sets) {
            neighbours[a] |= 1 << b;
            neighbours[b] |= 1 << a;
        }
    }
    largest_clique(&neighbours, u64::MAX >> (64 - candidates.len()), 0, 0)
}

fn can_overlap(a: &Candidate, b: &Candidate, sets: &Sets) -> bool {
    let excepts = |one: &Candidate, other: &Candidate| {
        let covers = |exception: &Term| {
            exception
                .iter()
                .all(|&(key, set)| set_of(&other.term, key).is_some_and(|own| sets[own].is_within(&sets[set])))
        };
        one.exceptions.iter().any(covers)
    };
    let mut pairs = a.term.iter().flat_map(|one| b.term.iter().map(move |other| (one, other)));
    let agree = pairs.all(|(&(key, set), &(other_key, other_set))| match key.field {
        _ if key == other_key => sets[set].overlaps(&sets[other_set]),
        Field::Payload if other_key.field == Field::Payload && key.offset == other_key.offset => {
            let ((mask, bits), (other_mask, other_bits)) = (fixed(key, &sets[set]), fixed(other_key, &sets[other_set]));
            (bits ^ other_bits) & mask & other_mask == 0
        }
        _ => true,
    });
    agree && !excepts(a, b) && !excepts(b, a)
}

/// Gives the mask of the bits that are the same in all these words of the payload, and those bits.
fn fixed(key: Key, values: &Values) -> (u64, u64) {
    let ranges = &values.0[Family::V6.index()];
    let ends = ranges.first().zip(ranges.last());
    let (first, last) =
        ends.map_or((0, u64::MAX), |(first, last)| ((first.start() >> 64) as u64, (last.end() >> 64) as u64));
    (key.mask & !u64::MAX.checked_shr((first ^ last).leading_zeros()).unwrap_or(0), first)
}

/// Tomita's branch and bound: a clique has at most one vertex of each colour. `size` vertices have been chosen, all of
/// which are neighbours of those in `open`.
fn largest_clique(neighbours: &[u64], mut open: u64, size: u32, mut best: u32) -> u32 {
    let (mut coloured, mut uncoloured) = (Vec::new(), open);
    for colour in 1.. {
        let mut free = uncoloured;
        while free != 0 {
            let vertex = free.trailing_zeros() as usize;
            coloured.push((vertex, colour));
            uncoloured &= !(1 << vertex);
            free &= uncoloured & !neighbours[vertex];
        }
        if uncoloured == 0 {
            break;
        }
    }
    best = best.max(size);
    for (vertex, colour) in coloured.into_iter().rev() {
        if size + colour <= best {
            break;
        }
        best = largest_clique(neighbours, open & neighbours[vertex], size + 1, best);
        open &= !(1 << vertex);
    }
    best
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::largest_clique;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(16), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_largest_clique_is_that_of_a_plain_search(edges in prop::collection::vec((0..10usize, 0..10usize), 0..80)) {
            let mut neighbours = [0u64; 10];
            for (a, b) in edges.into_iter().filter(|(a, b)| a != b) {
                neighbours[a] |= 1 << b;
                neighbours[b] |= 1 << a;
            }
            let is_clique = |set: &u64| (0..10).all(|at| set >> at & 1 == 0 || set & !neighbours[at] == 1 << at);
            prop_assert_eq!(Some(largest_clique(&neighbours, 1023, 0, 0)), (0..1024).filter(is_clique).map(u64::count_ones).max());
        }
    }
}
