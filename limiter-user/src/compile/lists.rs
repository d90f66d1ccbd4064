//! Flattens allows, blocks and named lists, nested in any way, into one trie.

use std::{cmp::Reverse, collections::BinaryHeap, sync::Arc};

use limiter_ebpf::{
    abi::policy::{ListClass, Listing},
    base::time::Nanos,
    collections::trie::Trie,
    net::address::{Address, Family},
};
use rustc_hash::FxHashMap;

use super::{
    classes::{ClassNumbers, ListClasses},
    trie::{self, Span},
    words::Words,
};
use crate::types::addresses::AddressRange;

pub const FOR_EVER: Nanos = Nanos(u64::MAX);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listed {
    pub range: AddressRange,
    /// This is one of the kinds of [`Listing`], or past those the number of a named list.
    pub kind: u32,
    /// Its deadline on the coarse clock.
    pub until: Nanos,
}

impl Listed {
    pub fn permanent(range: AddressRange, kind: u32) -> Self {
        Self { range, kind, until: FOR_EVER }
    }

    /// Makes an entry of the named list that has this number.
    pub fn member(range: AddressRange, list: usize) -> Self {
        Self::permanent(range, Listing::KINDS + list as u32)
    }
}

/// What the compiler needs to know of a bulk list.
#[derive(Clone, Debug, Default)]
pub struct BulkIndex {
    pub trie: Trie,
    /// It has allows or blocks, which every packet is looked up for.
    pub has_listings: bool,
    pub classes: Arc<ListClasses>,
}

/// A trie in an array of its own.
#[derive(Clone, Debug)]
pub struct BulkList {
    pub index: BulkIndex,
    pub words: Words,
}

impl BulkList {
    /// `names` are those of the named lists, by number.
    pub fn new(entries: Vec<Listed>, names: &[String]) -> Self {
        let (mut words, mut classes) = (Words::default(), ClassNumbers::default());
        let has_listings = entries.iter().any(|entry| entry.kind < Listing::KINDS);
        let trie = build_with(&mut words, entries, &mut classes);
        Self { index: BulkIndex { trie, has_listings, classes: classes.finish(names).into() }, words }
    }
}

/// The deadline of each kind of entry.
type Deadlines = [u64; Listing::KINDS as usize];

/// Builds a trie of allows and blocks alone.
pub fn build(words: &mut Words, entries: Vec<Listed>) -> Trie {
    build_with(words, entries, &mut ClassNumbers::default())
}

fn build_with(words: &mut Words, mut entries: Vec<Listed>, classes: &mut ClassNumbers) -> Trie {
    entries.sort_unstable_by_key(|entry| Reverse((entry.range.family, entry.range.first)));
    let mut records: FxHashMap<(Deadlines, ListClass), u32> = FxHashMap::default();
    let mut value = |deadlines: Deadlines, class: ListClass| {
        let permanent = (0..).zip(deadlines).map(|(kind, until)| u32::from(until == FOR_EVER.0) << kind).sum::<u32>();
        let timed = deadlines.map(|until| if until == FOR_EVER.0 { 0 } else { until });
        if timed == Deadlines::default() {
            return Listing::permanent(permanent, class);
        }
        let record = || words.push(timed.into_iter().chain([class.0.into()]));
        Listing::temporary(permanent, *records.entry((timed, class)).or_insert_with(record))
    };
    // Memory goes back as the entries are used up, so a large list is not held twice.
    let mut next = |family| {
        if entries.len().is_multiple_of(1 << 16) {
            entries.shrink_to_fit();
        }
        entries.pop_if(|entry| entry.range.family == family)
    };
    let spans = Family::BOTH.map(|family| flatten(std::iter::from_fn(|| next(family)), classes, &mut value));
    trie::build(words, &spans)
}

/// Sweeps upwards through sorted entries. Of those that cover an address, the last to expire speaks for its kind.
fn flatten(
    entries: impl Iterator<Item = Listed>,
    classes: &mut ClassNumbers,
    value: &mut impl FnMut(Deadlines, ListClass) -> Listing,
) -> Vec<Span> {
    let mut spans = Vec::new();
    let mut open: [BinaryHeap<(u64, u128)>; Listing::KINDS as usize] = Default::default();
    // These are the named lists' entries that cover the address at hand, by their ends, and how many each list has.
    let (mut members, mut counts) = (BinaryHeap::new(), FxHashMap::<u16, u32>::default());
    let mut waiting = entries.peekable();
    let mut here = 0;
    loop {
        while let Some(Listed { range, kind, until }) = waiting.next_if(|entry| entry.range.first.bits() <= here) {
            match kind.checked_sub(Listing::KINDS).map(|list| list as u16) {
                None => open[kind as usize].push((until.0, range.last.bits())),
                Some(list) => {
                    members.push(Reverse((range.last.bits(), list)));
                    if *counts.entry(list).and_modify(|count| *count += 1).or_insert(1) == 1 {
                        classes.toggle(list);
                    }
                }
            }
        }
        let mut last = waiting.peek().map_or(u128::MAX, |entry| entry.range.first.bits() - 1);
        last = members.peek().map_or(last, |&Reverse((end, _))| last.min(end));
        let deadlines = open.each_mut().map(|heap| {
            while heap.peek().is_some_and(|&(_, end)| end < here) {
                heap.pop();
            }
            let (until, end) = heap.peek().copied().unwrap_or((0, u128::MAX));
            last = last.min(end);
            until
        });
        let Listing(value) = value(deadlines, classes.class());
        trie::append(&mut spans, Span { first: Address::from_bits(here), last: Address::from_bits(last), value });
        while let Some(&Reverse((_, list))) = members.peek().filter(|&&Reverse((end, _))| end == last) {
            members.pop();
            if *counts.entry(list).and_modify(|count| *count -= 1).or_default() == 0 {
                classes.toggle(list);
            }
        }
        let Some(next) = last.checked_add(1) else { return spans };
        here = next;
    }
}
