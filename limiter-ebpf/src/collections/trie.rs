//! Looks an address up among disjoint ranges, in a trie that the daemon has compiled into words.
//!
//! A node picks a child by the address bits that tell its ranges apart, and skips the bits that they share. Only the
//! leaf compares the whole address. A node has about as many children as ranges, so most lookups end in one or two
//! loads, whatever the size of the list.

use bytemuck::{Pod, Zeroable};

use crate::{
    base::verifier::{counter, opaque},
    net::address::{Address, Family},
};

/// A child of a node: nothing, another node, a leaf, or a value that holds for every address that gets there.
///
/// ```text
///        63          32 31      14 13   9 8     2  1   0
/// node  | first child  |          | bits | shift | 0 | 1 |
/// leaf  | its bounds   | value                   | 1 | 0 |
/// value |              | value                   | 0 | 0 |
/// ```
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct TrieEntry(pub u64);

impl TrieEntry {
    const NODE: u64 = 1;
    const LEAF: u64 = 2;

    /// Children start at word `first`, and `bits` bits that end `shift` above the lowest of 128 choose among them.
    /// Those bits lie in one half of the address.
    pub fn node(first: u32, shift: u32, bits: u32) -> Self {
        Self(u64::from(first) << 32 | u64::from(bits) << 9 | u64::from(shift) << 2 | Self::NODE)
    }

    /// The range is at word `bounds`: first and last address in one word for IPv4, in four for IPv6.
    pub fn leaf(bounds: u32, value: u32) -> Self {
        Self(u64::from(bounds) << 32 | Self::value(value).0 | Self::LEAF)
    }

    pub fn value(value: u32) -> Self {
        Self(u64::from(value) << 2)
    }

    #[inline(always)]
    fn target(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// Says which of a node's children `address` belongs to.
    #[inline(always)]
    fn choice(self, address: &Address) -> u32 {
        let upper = opaque(((self.0 as i64) << 55 >> 63) as u64);
        let half = address.low ^ (address.high ^ address.low) & upper;
        (half >> (self.0 >> 2 & 63)) as u32 & !(u32::MAX << (self.0 >> 9 & 31))
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Trie {
    /// The root for each family.
    pub roots: [TrieEntry; 2],
    /// For each family, nothing or a node whose children are single bits, set where a range lies. It spares most
    /// addresses a trip into a trie that is too large for the cache.
    pub filters: [TrieEntry; 2],
    /// This is one more than the most nodes on a path, and zero for an empty trie.
    pub depth: u64,
}

/// A node uses at least three bits, but for the last in each half of the address.
pub const MAX_DEPTH: u32 = 46;

impl Trie {
    #[inline(always)]
    pub fn find(&self, family: Family, address: &Address, word: impl Fn(u32) -> Option<u64>) -> Option<u32> {
        let filter = self.filters[family.index()];
        if filter.0 != 0 {
            let bit = filter.choice(address);
            if word(filter.target().wrapping_add(bit / 64))? >> (bit % 64) & 1 == 0 {
                return Some(0);
            }
        }
        find(self.roots[family.index()], self.depth as u32, family, address, word)
    }
}

/// Gives the value of the range that holds `address`, or zero.
#[inline(always)]
pub fn find(
    root: TrieEntry,
    depth: u32,
    family: Family,
    address: &Address,
    word: impl Fn(u32) -> Option<u64>,
) -> Option<u32> {
    let mut entry = root;
    for _ in counter(1, depth.min(MAX_DEPTH)) {
        if entry.0 & TrieEntry::NODE == 0 {
            break;
        }
        entry = TrieEntry(word(entry.target().wrapping_add(entry.choice(address)))?);
    }
    if entry.0 & TrieEntry::LEAF != 0 {
        let bound = |index: u32| word(entry.target().wrapping_add(index));
        let outside = if family == Family::V4 {
            let bounds = bound(0)?;
            address.high < bounds & !0 << 32 || address.high > bounds << 32
        } else {
            let before = |a: &Address, b: &Address| a.high < b.high || a.high == b.high && a.low < b.low;
            before(address, &Address { high: bound(0)?, low: bound(1)? })
                || before(&Address { high: bound(2)?, low: bound(3)? }, address)
        };
        if outside {
            return Some(0);
        }
    }
    Some(entry.0 as u32 >> 2)
}
