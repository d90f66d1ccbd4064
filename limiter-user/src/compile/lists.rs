//! Flattens allows, blocks and named lists, nested in any way, into one trie.

use std::{cmp::Reverse, collections::BinaryHeap, sync::Arc};

use limiter_ebpf::{
    abi::policy::{ListClass, Listing},
    base::time::Nanos,
    collections::trie::Trie,
    net::address::Address,
};
use rustc_hash::FxHashMap;

use super::{
    classes::{ClassNumbers, ListClasses},
    trie::{self, NarrowSpan, Span, StoredSpan},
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

/// Entries in any order. One of IPv4 takes 16 bytes.
#[derive(Debug, Default)]
pub struct Listings {
    /// Each has its ends, its kind, and the index of its deadline.
    ipv4: Vec<([u32; 2], u32, u32)>,
    deadlines: Vec<Nanos>,
    ipv6: Vec<Listed>,
    has_listings: bool,
}

impl Listings {
    pub fn push(&mut self, entry: Listed) {
        self.has_listings |= entry.kind < Listing::KINDS;
        let Some(ends) = entry.range.narrow() else { return self.ipv6.push(entry) };
        if self.deadlines.last() != Some(&entry.until) {
            self.deadlines.push(entry.until);
        }
        self.ipv4.push((ends, entry.kind, self.deadlines.len() as u32 - 1));
    }
}

impl Extend<Listed> for Listings {
    fn extend<I: IntoIterator<Item = Listed>>(&mut self, entries: I) {
        entries.into_iter().for_each(|entry| self.push(entry));
    }
}

impl FromIterator<Listed> for Listings {
    fn from_iter<I: IntoIterator<Item = Listed>>(entries: I) -> Self {
        let mut all = Self::default();
        all.extend(entries);
        all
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
    pub fn new(entries: Listings, names: &[String]) -> Self {
        let (mut words, mut classes) = (Words::default(), ClassNumbers::default());
        let has_listings = entries.has_listings;
        let trie = build_with(&mut words, entries, &mut classes);
        Self { index: BulkIndex { trie, has_listings, classes: classes.finish(names).into() }, words }
    }
}

/// The deadline of each kind of entry.
type Deadlines = [u64; Listing::KINDS as usize];

/// Builds a trie of allows and blocks alone.
pub fn build(words: &mut Words, entries: Listings) -> Trie {
    build_with(words, entries, &mut ClassNumbers::default())
}

fn build_with(words: &mut Words, entries: Listings, classes: &mut ClassNumbers) -> Trie {
    let Listings { mut ipv4, deadlines, mut ipv6, .. } = entries;
    ipv4.sort_unstable_by_key(|&([first, _], ..)| Reverse(first));
    ipv6.sort_unstable_by_key(|entry| Reverse(entry.range.first));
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
    let widen = |(ends, kind, deadline)| Listed {
        range: AddressRange::from_narrow(ends),
        kind,
        until: deadlines[deadline as usize],
    };
    let ipv4: Vec<NarrowSpan> = flatten(drain(ipv4).map(widen), classes, &mut value);
    let ipv6: Vec<Span> = flatten(drain(ipv6), classes, &mut value);
    trie::build(words, &ipv4, &ipv6)
}

/// Gives the items from the last. Their memory goes back as they are used up, so a large list is not held twice.
fn drain<T>(mut items: Vec<T>) -> impl Iterator<Item = T> {
    std::iter::from_fn(move || {
        if items.len().is_multiple_of(1 << 16) {
            items.shrink_to_fit();
        }
        items.pop()
    })
}

/// Sweeps upwards through sorted entries. Of those that cover an address, the last to expire speaks for its kind.
fn flatten<S: StoredSpan>(
    entries: impl Iterator<Item = Listed>,
    classes: &mut ClassNumbers,
    value: &mut impl FnMut(Deadlines, ListClass) -> Listing,
) -> Vec<S> {
    let mut spans = Vec::new();
    let mut open: [BinaryHeap<(u64, u128)>; Listing::KINDS as usize] = Default::default();
    // These are the named lists' entries that cover the address at hand, by their ends, and how many each list has.
    let (mut members, mut counts) = (BinaryHeap::new(), FxHashMap::<u16, u32>::default());
    let mut waiting = entries.peekable();
    let mut here = 0;
    loop {
        let mut is_clear = members.is_empty() && open.iter().all(BinaryHeap::is_empty);
        while let Some(Listed { range, kind, until }) =
            waiting.next_if(|entry| is_clear || entry.range.first.bits() <= here)
        {
            if is_clear {
                here = range.first.bits();
                // Most entries of a list overlap no other.
                if kind < Listing::KINDS && waiting.peek().is_some_and(|next| next.range.first > range.last) {
                    let Listing(value) = value(
                        std::array::from_fn(|own| if own == kind as usize { until.0 } else { 0 }),
                        classes.class(),
                    );
                    trie::append(&mut spans, Span { first: range.first, last: range.last, value });
                    continue;
                }
                is_clear = false;
            }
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
