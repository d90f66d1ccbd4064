//! Builds the trie that [`limiter_ebpf::collections::trie`] reads.

use limiter_ebpf::{
    collections::trie::{Trie, TrieEntry},
    net::address::{Address, Family},
};

use super::words::Words;

/// A range of top-aligned addresses, both ends included, and the value that it gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub first: Address,
    pub last: Address,
    pub value: u32,
}

/// A node fills at least a cache line.
const MIN_BITS: u32 = 3;
/// A root with more bits than this, 256 KiB, gets a filter.
const CACHED_BITS: u32 = 15;
/// A filter has 32 bits for each range, up to 1 MiB. More would fall out of the cache itself.
const FILTER_BITS: (u32, u32) = (5, 23);

/// Adds `span` to sorted spans, as part of the last if it continues that one. A value of zero is no span.
pub fn append(spans: &mut Vec<Span>, span: Span) {
    match spans.last_mut() {
        _ if span.value == 0 => {}
        Some(last) if last.value == span.value && last.last.bits() + 1 == span.first.bits() => last.last = span.last,
        _ => spans.push(span),
    }
}

/// `spans` are by family, sorted and disjoint.
pub fn build(words: &mut Words, spans: &[Vec<Span>; 2]) -> Trie {
    let trie = build_unfiltered(words, spans);
    let filters = Family::BOTH.map(|family| TrieBuilder { words, family, depth: 1 }.filter(&spans[family.index()]));
    Trie { filters, ..trie }
}

pub fn build_unfiltered(words: &mut Words, spans: &[Vec<Span>; 2]) -> Trie {
    let mut trie = Trie::default();
    for (family, spans) in Family::BOTH.into_iter().zip(spans).filter(|(_, spans)| !spans.is_empty()) {
        let mut builder = TrieBuilder { words, family, depth: 1 };
        trie.roots[family.index()] = builder.entry(spans, Cell { first: 0, last: u128::MAX, exact: true }, 1);
        trie.depth = trie.depth.max(builder.depth);
    }
    trie
}

/// The addresses that a child stands for.
#[derive(Clone, Copy)]
struct Cell {
    first: u128,
    last: u128,
    /// No bit was skipped on the way, so no address outside the cell gets here.
    exact: bool,
}

/// How a node cuts a cell: by `bits` bits above the lowest `shift`, after those that its spans share.
struct Cut {
    base: u128,
    shift: u32,
    bits: u32,
}

impl Cut {
    fn new(family: Family, spans: &[Span], cell: Cell, wanted: u32) -> Self {
        let first = spans[0].first.bits().max(cell.first);
        let last = spans[spans.len() - 1].last.bits().min(cell.last);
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

impl TrieBuilder<'_> {
    fn entry(&mut self, spans: &[Span], cell: Cell, depth: u64) -> TrieEntry {
        self.depth = self.depth.max(depth);
        if let [span] = spans {
            return self.leaf(span, cell);
        }
        let cut = Cut::new(self.family, spans, cell, spans.len().next_power_of_two().ilog2().max(MIN_BITS));
        let exact = cell.exact && (cut.base, cut.child((1 << cut.bits) - 1).1) == (cell.first, cell.last);
        let table = self.words.zeroes(1 << cut.bits);

        // `rest` starts with the first span that reaches child `next` or beyond.
        let (mut rest, mut next) = (spans, 0);
        let mut previous = None;
        while let Some(span) = rest.first() {
            let index = next.max(*cut.children(span).start());
            let (first, last) = cut.child(index);
            let inside = &rest[..rest.iter().take_while(|span| span.first.bits() <= last).count()];
            let covered = span.first.bits() <= first && last <= span.last.bits();
            // The children that one span covers share its leaf.
            let entry = match previous {
                Some((owner, entry)) if covered && owner == span => entry,
                _ => self.entry(inside, Cell { first, last, exact }, depth + 1),
            };
            previous = covered.then_some((span, entry));
            self.words.set(table + index as u32, entry.0);
            next = index + 1;
            rest = &rest[inside.iter().take_while(|span| *cut.children(span).end() < next).count()..];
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
    fn filter(&mut self, spans: &[Span]) -> TrieEntry {
        let root_bits = spans.len().next_power_of_two().ilog2();
        if root_bits <= CACHED_BITS {
            return TrieEntry::default();
        }
        let everything = Cell { first: 0, last: u128::MAX, exact: true };
        let cut = Cut::new(self.family, spans, everything, (root_bits + FILTER_BITS.0).min(FILTER_BITS.1));
        let mut bits = vec![0u64; (1usize << cut.bits).div_ceil(64)];
        for index in spans.iter().flat_map(|span| cut.children(span)) {
            bits[index / 64] |= 1 << (index % 64);
        }
        if bits.iter().map(|word| word.count_ones()).sum::<u32>() > 1 << cut.bits >> 1 {
            return TrieEntry::default();
        }
        TrieEntry::node(self.words.push(bits), cut.shift, cut.bits)
    }
}
