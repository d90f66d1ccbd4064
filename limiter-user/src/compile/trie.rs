//! Builds the trie that [`limiter_ebpf::collections::trie`] reads.

use limiter_ebpf::{
    collections::trie::{Trie, TrieEntry},
    net::address::{Address, Family},
};

use super::words::Words;
use crate::types::addresses::AddressRange;

/// A range of top-aligned addresses, both ends included, and the value that it gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub first: Address,
    pub last: Address,
    pub value: u32,
}

/// The same for IPv4, in less than a third of the memory.
#[derive(Clone, Copy, Debug)]
pub struct NarrowSpan([u32; 2], u32);

pub trait StoredSpan: Copy {
    fn new(span: Span) -> Self;
    fn get(self) -> Span;
}

impl StoredSpan for Span {
    fn new(span: Span) -> Self {
        span
    }

    fn get(self) -> Span {
        self
    }
}

impl StoredSpan for NarrowSpan {
    fn new(Span { first, last, value }: Span) -> Self {
        Self(AddressRange { family: Family::V4, first, last }.narrow().unwrap_or_default(), value)
    }

    fn get(self) -> Span {
        let AddressRange { first, last, .. } = AddressRange::from_narrow(self.0);
        Span { first, last, value: self.1 }
    }
}

/// A node fills at least a cache line.
const MIN_BITS: u32 = 3;
/// A root with more bits than this, 256 KiB, gets a filter.
const CACHED_BITS: u32 = 15;
/// A filter has 32 bits for each range, up to 1 MiB. More would fall out of the cache itself.
const FILTER_BITS: (u32, u32) = (5, 23);

/// Adds `span` to sorted spans, as part of the last if it continues that one. A value of zero is no span.
pub fn append<S: StoredSpan>(spans: &mut Vec<S>, span: Span) {
    let continues = |last: Span| last.value == span.value && last.last.bits() + 1 == span.first.bits();
    match spans.last_mut() {
        _ if span.value == 0 => {}
        Some(last) if continues(last.get()) => *last = S::new(Span { last: span.last, ..last.get() }),
        _ => spans.push(S::new(span)),
    }
}

/// The spans of each family are sorted and disjoint.
pub fn build(words: &mut Words, ipv4: &[impl StoredSpan], ipv6: &[Span]) -> Trie {
    let trie = build_unfiltered(words, ipv4, ipv6);
    Trie {
        filters: [TrieBuilder::new(words, Family::V4).filter(ipv4), TrieBuilder::new(words, Family::V6).filter(ipv6)],
        ..trie
    }
}

pub fn build_unfiltered(words: &mut Words, ipv4: &[impl StoredSpan], ipv6: &[Span]) -> Trie {
    let (v4, v6) = (TrieBuilder::new(words, Family::V4).root(ipv4), TrieBuilder::new(words, Family::V6).root(ipv6));
    Trie { roots: [v4.0, v6.0], depth: v4.1.max(v6.1), ..Trie::default() }
}

/// The addresses that a child stands for.
#[derive(Clone, Copy)]
struct Cell {
    first: u128,
    last: u128,
    /// No bit was skipped on the way, so no address outside the cell gets here.
    exact: bool,
}

const EVERYTHING: Cell = Cell { first: 0, last: u128::MAX, exact: true };

/// How a node cuts a cell: by `bits` bits above the lowest `shift`, after those that its spans share.
struct Cut {
    base: u128,
    shift: u32,
    bits: u32,
}

impl Cut {
    fn new(family: Family, spans: &[impl StoredSpan], cell: Cell, wanted: u32) -> Self {
        let first = spans[0].get().first.bits().max(cell.first);
        let last = spans[spans.len() - 1].get().last.bits().min(cell.last);
        let varying = 128 - (first ^ last).leading_zeros();
        let floor = match family {
            Family::V4 => 96,
            _ if varying > 64 => 64,
            _ => 0,
        };
        let bits = wanted.min(varying - floor);
        Self { base: first & !(u128::MAX >> (128 - varying)), shift: varying - bits, bits }
    }

    fn child(&self, index: usize) -> (u128, u128) {
        let first = self.base | (index as u128) << self.shift;
        (first, first | !(u128::MAX << self.shift))
    }

    /// Gives the children that a span touches.
    fn children(&self, span: &Span) -> std::ops::RangeInclusive<usize> {
        let (_, end) = self.child((1 << self.bits) - 1);
        let index = |address: Address| ((address.bits().clamp(self.base, end) - self.base) >> self.shift) as usize;
        index(span.first)..=index(span.last)
    }
}

struct TrieBuilder<'a> {
    words: &'a mut Words,
    family: Family,
    depth: u64,
}

impl<'a> TrieBuilder<'a> {
    fn new(words: &'a mut Words, family: Family) -> Self {
        Self { words, family, depth: 0 }
    }

    /// Gives the root and the depth.
    fn root(mut self, spans: &[impl StoredSpan]) -> (TrieEntry, u64) {
        (if spans.is_empty() { TrieEntry::default() } else { self.entry(spans, EVERYTHING, 1) }, self.depth)
    }

    fn entry(&mut self, spans: &[impl StoredSpan], cell: Cell, depth: u64) -> TrieEntry {
        self.depth = self.depth.max(depth);
        if let [span] = spans {
            return self.leaf(&span.get(), cell);
        }
        let cut = Cut::new(self.family, spans, cell, spans.len().next_power_of_two().ilog2().max(MIN_BITS));
        let exact = cell.exact && (cut.base, cut.child((1 << cut.bits) - 1).1) == (cell.first, cell.last);
        let table = self.words.zeroes(1 << cut.bits);

        // `rest` starts with the first span that reaches child `next` or beyond.
        let (mut rest, mut next) = (spans, 0);
        let mut previous = None;
        while let Some(span) = rest.first().map(|span| span.get()) {
            let index = next.max(*cut.children(&span).start());
            let (first, last) = cut.child(index);
            let inside = &rest[..rest.iter().take_while(|span| span.get().first.bits() <= last).count()];
            let covered = span.first.bits() <= first && last <= span.last.bits();
            // The children that one span covers share its leaf.
            let entry = match previous {
                Some((owner, entry)) if covered && owner == span => entry,
                _ => self.entry(inside, Cell { first, last, exact }, depth + 1),
            };
            previous = covered.then_some((span, entry));
            self.words.set(table + index as u32, entry.0);
            next = index + 1;
            rest = &rest[inside.iter().take_while(|span| *cut.children(&span.get()).end() < next).count()..];
        }
        TrieEntry::node(table, cut.shift, cut.bits)
    }

    fn leaf(&mut self, &Span { first, last, value }: &Span, cell: Cell) -> TrieEntry {
        if cell.exact && first.bits() <= cell.first && cell.last <= last.bits() {
            return TrieEntry::value(value);
        }
        let bounds = match self.family {
            Family::V4 => self.words.push([first.high | last.high >> 32]),
            _ => self.words.push([first.high, first.low, last.high, last.low]),
        };
        TrieEntry::leaf(bounds, value)
    }

    /// Gives no filter for a small trie, or where it would let most addresses through anyway.
    fn filter(&mut self, spans: &[impl StoredSpan]) -> TrieEntry {
        let root_bits = spans.len().next_power_of_two().ilog2();
        if root_bits <= CACHED_BITS {
            return TrieEntry::default();
        }
        let cut = Cut::new(self.family, spans, EVERYTHING, (root_bits + FILTER_BITS.0).min(FILTER_BITS.1));
        let mut bits = vec![0u64; (1usize << cut.bits).div_ceil(64)];
        for index in spans.iter().flat_map(|span| cut.children(&span.get())) {
            bits[index / 64] |= 1 << (index % 64);
        }
        if bits.iter().map(|word| word.count_ones()).sum::<u32>() > 1 << cut.bits >> 1 {
            return TrieEntry::default();
        }
        TrieEntry::node(self.words.push(bits), cut.shift, cut.bits)
    }
}
