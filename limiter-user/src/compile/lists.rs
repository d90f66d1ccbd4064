//! Flattens allows and blocks, nested in any way, into one trie.

use std::{cmp::Reverse, collections::BinaryHeap};

use limiter_ebpf::{
    abi::policy::Listing,
    base::time::Nanos,
    collections::trie::Trie,
    net::address::{Address, Family},
};
use rustc_hash::FxHashMap;

use super::{
    trie::{self, Span},
    words::Words,
};
use crate::types::addresses::AddressRange;

pub const FOR_EVER: Nanos = Nanos(u64::MAX);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listed {
    pub range: AddressRange,
    /// This is one of the kinds of [`Listing`].
    pub kind: u32,
    /// Its deadline on the coarse clock.
    pub until: Nanos,
}

impl Listed {
    pub fn permanent(range: AddressRange, kind: u32) -> Self {
        Self { range, kind, until: FOR_EVER }
    }
}

/// A trie in an array of its own.
#[derive(Clone, Debug)]
pub struct BulkList {
    pub trie: Trie,
    pub words: Words,
}

impl BulkList {
    pub fn new(entries: Vec<Listed>) -> Self {
        let mut words = Words::default();
        Self { trie: build(&mut words, entries), words }
    }
}

/// The deadline of each kind of entry.
type Deadlines = [u64; Listing::KINDS as usize];

pub fn build(words: &mut Words, mut entries: Vec<Listed>) -> Trie {
    entries.sort_unstable_by_key(|entry| Reverse((entry.range.family, entry.range.first)));
    let mut records: FxHashMap<Deadlines, u32> = FxHashMap::default();
    let mut value = |deadlines: Deadlines| {
        let permanent = (0..).zip(deadlines).map(|(kind, until)| u32::from(until == FOR_EVER.0) << kind).sum::<u32>();
        let timed = deadlines.map(|until| if until == FOR_EVER.0 { 0 } else { until });
        let record =
            if timed == Deadlines::default() { 0 } else { *records.entry(timed).or_insert_with(|| words.push(timed)) };
        record << Listing::KINDS | permanent
    };
    // Memory goes back as the entries are used up, so a large list is not held twice.
    let mut next = |family| {
        if entries.len().is_multiple_of(1 << 16) {
            entries.shrink_to_fit();
        }
        entries.pop_if(|entry| entry.range.family == family)
    };
    let spans = Family::BOTH.map(|family| flatten(std::iter::from_fn(|| next(family)), &mut value));
    trie::build(words, &spans)
}

/// Sweeps upwards through sorted entries. Of those that cover an address, the last to expire speaks for its kind.
fn flatten(entries: impl Iterator<Item = Listed>, value: &mut impl FnMut(Deadlines) -> u32) -> Vec<Span> {
    let mut spans = Vec::new();
    let mut open: [BinaryHeap<(u64, u128)>; Listing::KINDS as usize] = Default::default();
    let mut waiting = entries.peekable();
    let mut here = 0;
    loop {
        while let Some(entry) = waiting.next_if(|entry| entry.range.first.bits() <= here) {
            open[entry.kind as usize].push((entry.until.0, entry.range.last.bits()));
        }
        let mut last = waiting.peek().map_or(u128::MAX, |entry| entry.range.first.bits() - 1);
        let deadlines = open.each_mut().map(|heap| {
            while heap.peek().is_some_and(|&(_, end)| end < here) {
                heap.pop();
            }
            let (until, end) = heap.peek().copied().unwrap_or((0, u128::MAX));
            last = last.min(end);
            until
        });
        let span = Span { first: Address::from_bits(here), last: Address::from_bits(last), value: value(deadlines) };
        trie::append(&mut spans, span);
        let Some(next) = last.checked_add(1) else { return spans };
        here = next;
    }
}
