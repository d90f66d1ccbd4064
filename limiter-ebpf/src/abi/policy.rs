//! The array of words that holds the classifier and the small tries.
//!
//! It has two banks. Packets read one while the daemon fills the other, and then one store to word 0 turns them all
//! to it. A packet reads that word once, and every index that it finds from there is within the same bank, so no
//! packet sees part of one policy and part of another.
//!
//! ```text
//! | start of the bank in force | bank 0 | bank 1 |
//!
//! bank: | a Step for each Selector | two roots for each TrieId | tries, tables and lists of Steps |
//! ```

use bytemuck::{Pod, Zeroable};

use super::verdict::RuleId;
use crate::{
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
    /// The classes of address that rules tell apart.
    Sources,
    Destinations,
}

impl TrieId {
    pub const COUNT: usize = 4;

    /// Gives the offset in a bank of its root for IPv4, which that for IPv6 follows.
    #[inline(always)]
    pub fn roots(self) -> u32 {
        Selector::COUNT + 2 * self as u32
    }
}

/// The words of the policy. An index out of range gives `None`.
pub trait PolicyWords {
    fn policy(&self, index: u32) -> Option<u64>;

    /// Gives the depth that a trie has at most, which the verifier takes as the bound of the loop. Zero leaves it out.
    #[inline(always)]
    fn depth(&self, _: TrieId) -> u32 {
        trie::MAX_DEPTH
    }

    /// Gives the bank in force.
    #[inline(always)]
    fn current(&self) -> Policy {
        Policy(self.policy(0).unwrap_or(0) as u32)
    }
}

/// The start of the bank that a packet is judged by.
#[derive(Clone, Copy, Debug)]
pub struct Policy(pub u32);

impl Policy {
    #[inline(always)]
    pub fn first_step(self, words: &impl PolicyWords, selector: Selector) -> Option<Step> {
        words.policy(self.0.wrapping_add(selector.0)).map(Step)
    }

    /// Gives the value of `address` in one of the tries, or zero.
    #[inline(always)]
    pub fn find(self, words: &impl PolicyWords, trie: TrieId, family: Family, address: &Address) -> Option<u32> {
        let depth = words.depth(trie);
        if depth == 0 {
            return Some(0);
        }
        let root = words.policy(self.0.wrapping_add(trie.roots() + family.index() as u32))?;
        trie::find(TrieEntry(root), depth, family, address, |index| words.policy(index))
    }
}

/// One step of the classifier: a table to look an address class up in, or a link in a list of rules.
///
/// ```text
///  63    32       26           25      23      20      19            18           17      16   15      0
/// | target | before total | service | management | by source | by destination | inline | link | RuleId |
/// ```
///
/// The target is the index of the table, or of the next link. Only a first step has `management`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Step(pub u64);

/// What a link stands for. Services come first in a list.
#[repr(u64)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkKind {
    Service = 1 << 25,
    /// A rule that needs only [`super::features::Features::INLINE`].
    Inline = 1 << 17,
    Other = 0,
}

/// The address that a step's table goes by.
#[repr(u64)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Destination = 1 << 18,
    Source = 1 << 19,
}

impl Step {
    /// No rule matches.
    pub const END: Self = Self(0);
    /// The most management port ranges that a step can tell apart.
    pub const MANAGEMENT_RANGES: usize = 15;

    const LINK: u64 = 1 << 16;
    const MANAGEMENT_SHIFT: u32 = 20;
    const BEFORE_TOTAL: u64 = 1 << 26;

    /// Makes a link to `rule`, which the step at word `next` follows, unless that is zero.
    pub fn link(rule: RuleId, kind: LinkKind, next: u32) -> Self {
        Self(u64::from(next) << 32 | Self::LINK | kind as u64 | u64::from(rule.0))
    }

    /// Makes a step to the table at word `table`, which has a step for each class of address.
    pub fn by(side: Side, table: u32) -> Self {
        Self(u64::from(table) << 32 | side as u64)
    }

    #[inline(always)]
    pub fn is_by(self, side: Side) -> bool {
        self.0 & side as u64 != 0
    }

    /// Marks a first step as lying in management range `number`, counted from one.
    pub fn in_management(self, number: usize) -> Self {
        Self(self.0 & !(15 << Self::MANAGEMENT_SHIFT) | (number as u64) << Self::MANAGEMENT_SHIFT)
    }

    /// Gives the number of the management range, or zero.
    #[inline(always)]
    pub fn management(self) -> u32 {
        (self.0 >> Self::MANAGEMENT_SHIFT) as u32 & 15
    }

    /// Marks a link from which only buckets with no warm-up or fleet share lead on, to a total that sheds.
    pub fn before_total(self) -> Self {
        Self(self.0 | Self::BEFORE_TOTAL)
    }

    #[inline(always)]
    pub fn is_before_total(self) -> bool {
        self.0 & Self::BEFORE_TOTAL != 0
    }

    #[inline(always)]
    pub fn rule(self) -> Option<RuleId> {
        (self.0 & Self::LINK != 0).then_some(RuleId(u32::from(self.0 as u16)))
    }

    #[inline(always)]
    pub fn is(self, kind: LinkKind) -> bool {
        self.0 & kind as u64 != 0
    }

    #[inline(always)]
    pub fn is_last(self) -> bool {
        self.target() == 0
    }

    /// Gives the next link, if there is one.
    #[inline(always)]
    pub fn next(self, words: &impl PolicyWords) -> Option<Self> {
        if self.is_last() { None } else { self.entry(words, 0) }
    }

    /// Gives the step that its table has for a class of address.
    #[inline(always)]
    pub fn entry(self, words: &impl PolicyWords, class: u32) -> Option<Self> {
        words.policy(self.target().wrapping_add(class)).map(Self)
    }

    #[inline(always)]
    fn target(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// What the lists say of an address, as the value in a trie.
///
/// ```text
///  29                 4       3             2           1       0
/// | index of deadlines | file block | forced block | block | allow |
/// ```
///
/// A bit stands for a permanent entry. If there are temporary ones, the index leads to a deadline on the coarse clock
/// for each kind.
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

    #[inline(always)]
    pub fn has(self, kind: u32) -> bool {
        self.0 & 1 << kind != 0
    }
}
