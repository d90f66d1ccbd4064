//! Cuts the values of a key into classes, each of which lies in the same sets, and builds the trie that finds them.

use std::collections::BTreeSet;

use indexmap::IndexSet;
use limiter_ebpf::{abi::classifier::Lookup, collections::trie::Trie, net::address::Address};
use rustc_hash::FxBuildHasher;

use super::values::{Key, SetId, Sets, Values};
use crate::compile::{
    trie::{self, Span},
    words::Words,
};

pub struct Partition {
    /// Its values are the offsets of a lookup's results.
    pub trie: Trie,
    /// The sets that each class lies in. Class 0 is the default, and lies in none.
    pub classes: Vec<Vec<SetId>>,
    /// Some value is of class 0.
    pub has_default: bool,
}

impl Partition {
    /// It gives up once the classes name more than `budget` sets in all.
    pub fn new(key: Key, members: &[SetId], sets: &Sets, words: &mut Words, mut budget: usize) -> Option<Self> {
        let mut classes = IndexSet::<_, FxBuildHasher>::from_iter([Vec::new()]);
        let mut spans = [Vec::new(), Vec::new()];
        for (family, spans) in spans.iter_mut().enumerate() {
            let mut edges = Vec::new();
            for (set, range) in
                members.iter().flat_map(|&set| sets[set].0[family].iter().map(move |range| (set, range)))
            {
                edges.push((*range.start(), set));
                edges.extend(range.end().checked_add(1).map(|after| (after, set)));
            }
            edges.sort_unstable();
            let mut inside = BTreeSet::new();
            for (index, &(first, set)) in edges.iter().enumerate() {
                // The ranges of one set never touch, so each edge turns it on or off.
                _ = inside.remove(&set) || inside.insert(set);
                let next = edges.get(index + 1).map(|&(next, _)| next);
                if next != Some(first) && !inside.is_empty() {
                    budget = budget.checked_sub(inside.len())?;
                    let (class, _) = classes.insert_full(Vec::from_iter(inside.iter().copied()));
                    let [first, last] = [first, next.map_or(u128::MAX, |next| next - 1)].map(Address::from_bits);
                    trie::append(spans, Span { first, last, value: (Lookup::WORDS - 1 + class) as u32 });
                }
            }
        }
        let has_default = !Values::all(key.field).without(members.iter().map(|&set| &sets[set])).is_empty();
        Some(Self {
            trie: trie::build_unfiltered(words, &spans[0], &spans[1]),
            classes: classes.into_iter().collect(),
            has_default,
        })
    }

    /// Adds the lookup that has these results for the classes, and gives its index.
    pub fn lookup(&self, key: Key, results: &[u64], words: &mut Words) -> u32 {
        let Key { field, offset, mask } = key;
        let lookup =
            Lookup { default: results[0], field: field as u32, offset: offset.into(), mask, roots: self.trie.roots };
        words.push(bytemuck::cast::<_, [u64; Lookup::WORDS]>(lookup).into_iter().chain(results[1..].iter().copied()))
    }
}
