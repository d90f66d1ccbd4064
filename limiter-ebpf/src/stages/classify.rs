//! Finds the rules that match a packet, in at most three loads however many rules there are.
//!
//! The packet's selector indexes the first step. Where the rules for that port name addresses, the step leads to a
//! table with a step for each class of destination, and then of source. What is left is a linked list of rules.

use bytemuck::{Pod, Zeroable};

use crate::{
    Env,
    abi::{
        counters::RuleId,
        policy::{Policy, TrieId},
    },
    net::packet::Packet,
};

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Step(pub u64);

/// How a link of the list is dealt with. Services come first.
#[repr(u64)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Service = 1 << 25,
    /// A token bucket and nothing more, which is charged without a call.
    Plain = 1 << 17,
    Other = 0,
}

impl Step {
    /// No more rules.
    pub const END: Self = Self(0);
    /// The most management port ranges that a step can tell apart.
    pub const MANAGEMENT_RANGES: usize = 15;

    const RULE: u64 = 1 << 16;
    const BY_DESTINATION: u64 = 1 << 18;
    const BY_SOURCE: u64 = 1 << 19;
    const MANAGEMENT_SHIFT: u32 = 20;
    const BEFORE_TOTAL: u64 = 1 << 26;
    const TOO_BIG: u64 = 1 << 24;

    /// `rule`, and then the step at word `next`, unless that is zero.
    pub fn link(rule: RuleId, kind: Kind, next: u32) -> Self {
        Self(u64::from(next) << 32 | Self::RULE | kind as u64 | u64::from(rule.0))
    }

    pub fn by_destination(table: u32) -> Self {
        Self(u64::from(table) << 32 | Self::BY_DESTINATION)
    }

    pub fn by_source(table: u32) -> Self {
        Self(u64::from(table) << 32 | Self::BY_SOURCE)
    }

    /// Marks a first step as lying in management range `number`, counted from one.
    pub fn in_management(self, number: usize) -> Self {
        Self(self.0 & !(15 << Self::MANAGEMENT_SHIFT) | (number as u64) << Self::MANAGEMENT_SHIFT)
    }

    /// The number of the management range, or zero.
    #[inline(always)]
    pub fn management(self) -> u32 {
        (self.0 >> Self::MANAGEMENT_SHIFT) as u32 & 15
    }

    /// Marks a first step as that of a "packet too big" error.
    pub fn too_big(self) -> Self {
        Self(self.0 | Self::TOO_BIG)
    }

    #[inline(always)]
    pub fn is_too_big(self) -> bool {
        self.0 & Self::TOO_BIG != 0
    }

    /// Follows the tables of addresses, if there are any, to the list of rules.
    #[inline(always)]
    pub fn narrow(self, env: &impl Env, policy: Policy, packet: &Packet) -> Option<Self> {
        let follow = |step: Self, kind: u64, trie: TrieId, address| {
            if env.settings().depths[trie as usize] == 0 || step.0 & kind == 0 {
                return Some(step);
            }
            let class = policy.find(env, trie, packet, address)?;
            env.policy(step.target().wrapping_add(class)).map(Self)
        };
        let step = follow(self, Self::BY_DESTINATION, TrieId::Destinations, &packet.destination)?;
        follow(step, Self::BY_SOURCE, TrieId::Sources, &packet.source)
    }

    #[inline(always)]
    pub fn rule(self) -> Option<RuleId> {
        (self.0 & Self::RULE != 0).then_some(RuleId(u32::from(self.0 as u16)))
    }

    #[inline(always)]
    pub fn is_plain(self) -> bool {
        self.0 & Kind::Plain as u64 != 0
    }

    /// Marks a link from which only buckets with no warm-up or share lead on, to a total that sheds.
    pub fn before_total(self) -> Self {
        Self(self.0 | Self::BEFORE_TOTAL)
    }

    #[inline(always)]
    pub fn is_before_total(self) -> bool {
        self.0 & Self::BEFORE_TOTAL != 0
    }

    #[inline(always)]
    pub fn is_service(self) -> bool {
        self.0 & Kind::Service as u64 != 0
    }

    #[inline(always)]
    pub fn is_last(self) -> bool {
        self.target() == 0
    }

    #[inline(always)]
    pub fn next(self, env: &impl Env) -> Option<Self> {
        if self.is_last() { None } else { env.policy(self.target()).map(Self) }
    }

    #[inline(always)]
    fn target(self) -> u32 {
        (self.0 >> 32) as u32
    }
}
