//! The array of words that holds the classifier and the small tries.
//!
//! It has two banks. Packets read one while the daemon fills the other, and then one store to word 0 turns them all
//! to it. A packet reads that word once, and every index that it finds from there is within the same bank, so no
//! packet sees part of one policy and part of another.
//!
//! ```text
//! | Policy | bank 0 | bank 1 |
//!
//! bank: | a Step for each Selector | two roots for each TrieId | tries, lookups, groups and lists of Steps |
//! ```

use crate::{
    base::{time::Nanos, verifier::less_mask},
    collections::trie::{self, TrieEntry},
    net::{
        address::{Address, Family},
        packet::Selector,
    },
};

/// The most rules, and the most services, that may match one packet.
pub const MAX_RULES_MATCHED: u32 = 16;
pub const MAX_SERVICES_MATCHED: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bank {
    /// This is 0 or 1.
    pub number: u32,
    /// The index of its first word.
    pub start: u32,
}

impl Bank {
    pub const FIRST: Self = Self { number: 0, start: 1 };
    /// The number of words that every bank starts with.
    pub const HEADER: u32 = Selector::COUNT + 2 * TrieId::COUNT as u32;
}

#[derive(Clone, Copy, Debug)]
pub enum TrieId {
    /// The allows and blocks that are not in the bulk list.
    Recent,
    /// This host's own addresses, gateways and resolvers.
    Protected,
}

impl TrieId {
    pub const COUNT: usize = 2;

    /// Gives the offset in a bank of its root for IPv4, which that for IPv6 follows.
    #[inline(always)]
    pub fn roots(self) -> u32 {
        Selector::COUNT + 2 * self as u32
    }
}

/// The words of the policy. An index out of range gives `None`.
pub trait PolicyWords {
    fn policy(&self, index: u32) -> Option<u64>;

    /// Gives `N` words from `index` on.
    #[inline(always)]
    fn record<const N: usize>(&self, index: u32) -> Option<[u64; N]> {
        let mut words = [0; N];
        for (word, index) in words.iter_mut().zip(index..) {
            *word = self.policy(index)?;
        }
        Some(words)
    }

    /// Says whether any link may belong to a [`super::classifier::Group`].
    #[inline(always)]
    fn has_groups(&self) -> bool {
        true
    }

    /// Gives the depth that a trie has at most, which the verifier takes as the bound of the loop. Zero leaves it out.
    #[inline(always)]
    fn depth(&self, _: TrieId) -> u32 {
        trie::MAX_DEPTH
    }

    /// Gives the bank in force.
    #[inline(always)]
    fn current(&self) -> Policy {
        Policy(self.policy(0).unwrap_or(0))
    }
}

/// The policy that a packet is judged by.
///
/// ```text
///      63      62        32 31                 0
/// | migrating | generation | start of its bank |
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Policy(pub u64);

impl Policy {
    const MIGRATING: u64 = 1 << 63;

    /// `generation` differs from that of the policies before it.
    pub fn new(bank: Bank, generation: u32) -> Self {
        Self((u64::from(generation) << 32 | u64::from(bank.start)) & !Self::MIGRATING)
    }

    #[must_use]
    pub fn migrating(self, is: bool) -> Self {
        Self(self.generation() | (u64::from(is) * Self::MIGRATING))
    }

    /// Says whether some keys may still have their state in the tables of the policy before.
    #[inline(always)]
    pub fn is_migrating(self) -> bool {
        self.0 & Self::MIGRATING != 0
    }

    /// Gives a number that tells it from other policies.
    #[inline(always)]
    pub fn generation(self) -> u64 {
        self.0 & !Self::MIGRATING
    }

    #[inline(always)]
    pub fn start(self) -> u32 {
        self.0 as u32
    }

    /// Gives the value of `address` in one of the tries, or zero.
    #[inline(always)]
    pub fn find(self, words: &impl PolicyWords, trie: TrieId, family: Family, address: &Address) -> Option<u32> {
        let depth = words.depth(trie);
        if depth == 0 {
            return Some(0);
        }
        let root = words.policy(self.start().wrapping_add(trie.roots() + family.index() as u32))?;
        trie::find(TrieEntry(root), depth, family, address, |index| words.policy(index))
    }
}

/// What the lists say of an address, as the value in a trie.
///
/// ```text
///  29    5     4         3             2           1       0
/// | class | temporary | file block | forced block | block | allow |
/// ```
///
/// A bit stands for a permanent entry. If there are temporary ones, the class gives way to the index of a record: a
/// deadline on the coarse clock for each kind, and then the class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Listing(pub u32);

impl Listing {
    pub const KINDS: u32 = 4;
    pub const ALLOW: u32 = 0;
    /// This block spares the protected addresses.
    pub const BLOCK: u32 = 1;
    pub const FORCED_BLOCK: u32 = 2;
    /// A block from a list file also spares the link's own protocols and "packet too big".
    pub const FILE_BLOCK: u32 = 3;

    const TEMPORARY: u32 = 1 << Self::KINDS;
    const SHIFT: u32 = Self::KINDS + 1;

    /// `kinds` has the bits of the permanent entries.
    pub fn permanent(kinds: u32, class: ListClass) -> Self {
        Self(class.0 << Self::SHIFT | kinds)
    }

    pub fn temporary(kinds: u32, record: u32) -> Self {
        Self(record << Self::SHIFT | Self::TEMPORARY | kinds)
    }

    /// Gives it with the bits of the temporary entries that have not expired, and with its class.
    #[inline(always)]
    pub fn at(self, now: impl FnOnce() -> Nanos, word: impl Fn(u32) -> Option<u64>) -> Option<Self> {
        if self.0 & Self::TEMPORARY == 0 {
            return Some(self);
        }
        let (record, mut kinds, Nanos(now)) = (self.0 >> Self::SHIFT, self.0 % Self::TEMPORARY, now());
        for kind in 0..Self::KINDS {
            kinds |= less_mask(now, word(record + kind)?) as u32 & 1 << kind;
        }
        Some(Self((word(record + Self::KINDS)? as u32) << Self::SHIFT | kinds))
    }

    #[inline(always)]
    pub fn has(self, kind: u32) -> bool {
        self.0 & 1 << kind != 0
    }

    /// It must have come from [`Self::at`].
    #[inline(always)]
    pub fn class(self) -> ListClass {
        ListClass(self.0 >> Self::SHIFT)
    }
}

/// The number of a combination of named lists: those that hold an address. Zero is none of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ListClass(pub u32);

impl ListClass {
    /// The address has not been looked up yet.
    pub const UNKNOWN: Self = Self(u32::MAX);
}
