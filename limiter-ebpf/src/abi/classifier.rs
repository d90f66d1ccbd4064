//! The words of the classifier, which leads from a packet to the list of its services and rules.
//!
//! ```text
//! Selector ──> Step ──┬── link: a list that holds for every packet that gets there
//!               ^     ├── switch: one Lookup chooses the next Step ──┐
//!               │     └── Group: several Lookups choose among 64 links │
//!               └────────────────────────────────────────────────────┘
//! ```

use bytemuck::{Pod, Zeroable};
use strum::FromRepr;

use super::{
    policy::{Policy, PolicyWords},
    verdict::RuleId,
};
use crate::{
    collections::trie::TrieEntry,
    net::packet::{Packet, Selector},
};

/// The most switches on a packet's way, and the most lookups in a group.
pub const MAX_SWITCHES: u32 = 16;
pub const MAX_GROUP_LOOKUPS: u32 = 640;

/// One step of the classifier: a switch, a group, or a link in a list of rules.
///
/// ```text
///  63    32 31      26    24     23      20       19          18      17      16       15      13    12     0
/// | target | position | grouped | management | before total | service | drop | group | switch | link | RuleId |
/// ```
///
/// The target is the index of the lookup, of the group, or of the next link. For a link in a group it is that of the
/// group's links, and the position is its bit. Only a first step has `management`, and in place of a position it has
/// the marks [`Self::STATEFUL`], [`Self::GUARDED`] and [`Self::DELAYED`].
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Step(pub u64);

/// What a link stands for. A list has its services first, and then any plain drop.
#[repr(u64)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkKind {
    Service = 1 << 18,
    /// A rule that refuses all that it matches.
    Drop = 1 << 17,
    Other = 0,
}

impl Step {
    /// No rule matches.
    pub const END: Self = Self(0);
    /// The most management port ranges that a step can tell apart.
    pub const MANAGEMENT_RANGES: usize = 15;

    /// The steps that follow, or a cap, need the state of the packet's flow.
    pub const STATEFUL: u64 = 1 << 26;
    /// SYNs past what the kernel can afford get a cookie.
    pub const GUARDED: u64 = 1 << 27;
    /// One of the rules that follow may delay the packet.
    pub const DELAYED: u64 = 1 << 28;

    const LINK: u64 = 2 * RuleId::COUNT as u64;
    const SWITCH: u64 = 1 << 15;
    const GROUP: u64 = 1 << 16;
    const BEFORE_TOTAL: u64 = 1 << 19;
    const MANAGEMENT_SHIFT: u32 = 20;
    const GROUPED: u64 = 1 << 24;
    const POSITION_SHIFT: u32 = 26;

    #[inline(always)]
    pub fn first(words: &impl PolicyWords, policy: Policy, selector: Selector) -> Option<Self> {
        words.policy(policy.start().wrapping_add(selector.0)).map(Self)
    }

    /// Makes a link to `rule`, which the step at word `next` follows, unless that is zero.
    pub fn link(rule: RuleId, kind: LinkKind, next: u32) -> Self {
        Self(u64::from(next) << 32 | Self::LINK | kind as u64 | u64::from(rule.0))
    }

    /// Makes the link for one bit of the group whose links start at word `links`.
    pub fn grouped_link(rule: RuleId, kind: LinkKind, links: u32, position: u32) -> Self {
        Self(Self::link(rule, kind, links).0 | Self::GROUPED | u64::from(position) << Self::POSITION_SHIFT)
    }

    /// Makes a step to the [`Lookup`] at this word, whose results are steps.
    pub fn switch(lookup: u32) -> Self {
        Self(u64::from(lookup) << 32 | Self::SWITCH)
    }

    /// Makes a step to the [`Group`] at this word.
    pub fn group(group: u32) -> Self {
        Self(u64::from(group) << 32 | Self::GROUP)
    }

    #[inline(always)]
    pub fn is_switch(self) -> bool {
        self.0 & Self::SWITCH != 0
    }

    #[inline(always)]
    pub fn is_group(self) -> bool {
        self.0 & Self::GROUP != 0
    }

    /// Marks a first step as lying in management range `number`, counted from one.
    pub fn in_management(self, number: usize) -> Self {
        Self(self.0 & !(15 << Self::MANAGEMENT_SHIFT) | (number as u64) << Self::MANAGEMENT_SHIFT)
    }

    #[inline(always)]
    pub fn has_mark(self, mark: u64) -> bool {
        self.0 & mark != 0
    }

    /// Gives it without what only a first step has.
    #[inline(always)]
    pub fn unmarked(self) -> Self {
        Self(self.0 & !(15 << Self::MANAGEMENT_SHIFT | Self::STATEFUL | Self::GUARDED | Self::DELAYED))
    }

    /// Gives a link to a rule, if a packet meets nothing after it. All else that a step can be is visibly absent.
    #[inline(always)]
    pub fn alone(self) -> Option<Self> {
        let is_alone = self.is(LinkKind::Drop) || self.is_last() && !self.is(LinkKind::Service);
        is_alone.then_some(Self(self.0 & (LinkKind::Drop as u64 | (2 * Self::LINK - 1))))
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
        (self.0 & Self::LINK != 0).then_some(RuleId((self.0 % Self::LINK) as u32))
    }

    #[inline(always)]
    pub fn is(self, kind: LinkKind) -> bool {
        self.0 & kind as u64 != 0
    }

    #[inline(always)]
    pub fn is_last(self) -> bool {
        self.target() == 0
    }

    /// Gives the next link that the packet matches, if there is one.
    #[inline(always)]
    pub fn next(self, words: &impl PolicyWords, packet: &Packet) -> Option<Self> {
        if self.is_last() {
            None
        } else if words.has_groups() && self.0 & Self::GROUPED != 0 {
            Self::lowest(words, self.target(), packet.matched & !1 << (self.0 as u32 >> Self::POSITION_SHIFT))
        } else {
            words.policy(self.target()).map(Self)
        }
    }

    /// Gives the link for the lowest of these bits of a group, which are not none.
    #[inline(always)]
    pub fn lowest(words: &impl PolicyWords, links: u32, bits: u64) -> Option<Self> {
        let bit = bits.isolate_lowest_one();
        let link = words.policy(links.wrapping_add(Group::slot(bit)))?;
        Some(Self(if bit == bits { u64::from(link as u32) } else { link }))
    }

    #[inline(always)]
    pub fn target(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// What a lookup reads of a packet.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, FromRepr)]
pub enum Field {
    SourcePort,
    Source,
    Destination,
    /// The [`super::policy::ListClass`] of the source, and of the destination.
    SourceLists,
    DestinationLists,
    Length,
    Ttl,
    TcpFlags,
    /// A later fragment has [`Field::NO_ICMP_TYPE`].
    IcmpType,
    /// This is one for any part of a fragmented datagram.
    Fragment,
    /// Eight bytes of the payload, with zeroes for those past its end.
    Payload,
    PayloadLength,
    /// The [`crate::net::packet::FlowState`].
    State,
}

impl Field {
    pub const NO_ICMP_TYPE: u32 = 256;

    #[inline(always)]
    pub fn is_of_address(self) -> bool {
        matches!(self, Self::Source | Self::Destination | Self::SourceLists | Self::DestinationLists)
    }
}

/// Looks one field up in a trie, whose value is the offset of the result from the start of this record.
///
/// A number is looked up like an IPv4 address, and bytes of the payload like an IPv6 one.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Lookup {
    /// The result for what the trie does not hold. The other results follow the record.
    pub default: u64,
    /// The number of a [`Field`].
    pub field: u32,
    /// Where in the payload its bytes start, and which of their bits count.
    pub offset: u32,
    pub mask: u64,
    pub roots: [TrieEntry; 2],
}

impl Lookup {
    pub const WORDS: usize = size_of::<Self>() / size_of::<u64>();
}

/// Up to 64 terms, which are decided together. A term is a rule's conditions, or one entry of its `unless`.
///
/// ```text
/// | Group | 64 links | GroupLookup | GroupLookup | …
/// ```
///
/// Each term has a bit, and a rule's exceptions have those just below its own. The rules are in the order in which a
/// packet meets them.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Group {
    pub rules: u64,
    pub exceptions: u64,
    pub lookups: u64,
}

impl Group {
    pub const WORDS: usize = size_of::<Self>() / size_of::<u64>();
    pub const TERMS: u32 = u64::BITS;

    /// Gives the index of a bit's link. BPF cannot count zeroes, but each shift of a de Bruijn sequence starts with
    /// six bits of its own.
    #[inline(always)]
    pub fn slot(bit: u64) -> u32 {
        (bit.wrapping_mul(0x03f7_9d71_b4cb_0a89) >> 58) as u32
    }

    /// Gives the rules whose own term holds, and none of whose exceptions does.
    #[inline(always)]
    pub fn matching(&self, holding: u64) -> u64 {
        // Any bit in a run of exceptions carries into the bit of their rule.
        holding & self.rules & !(holding & self.exceptions).wrapping_add(self.exceptions)
    }
}

/// One lookup of a group. Its result has a bit for each term that fails it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct GroupLookup {
    /// The terms that depend on it.
    pub terms: u64,
    /// The index of the [`Lookup`].
    pub index: u64,
}

impl GroupLookup {
    pub const WORDS: usize = size_of::<Self>() / size_of::<u64>();
}
