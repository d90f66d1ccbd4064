//! Exact counts, kept for each CPU.

use bytemuck::{Pod, Zeroable};

use super::policy::Bank;
use crate::Env;

/// Why a packet was passed or dropped. The numbers index the pinned counters.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    Unmatched = 0,
    WithinLimits = 1,
    Allowed = 2,
    NotIp = 3,
    NeighbourDiscovery = 4,
    PacketTooBig = 5,
    Limited = 16,
    Rejected = 17,
    Malformed = 18,
    TooDeep = 19,
    Blocked = 20,
    Banned = 21,
    BreakerOpen = 22,
    Full = 23,
    Shed = 24,
}

impl Reason {
    pub const ALL: [(Self, &str); 15] = [
        (Self::Unmatched, "unmatched"),
        (Self::WithinLimits, "within_limits"),
        (Self::Allowed, "allowed"),
        (Self::NotIp, "not_ip"),
        (Self::NeighbourDiscovery, "neighbour_discovery"),
        (Self::PacketTooBig, "packet_too_big"),
        (Self::Limited, "limited"),
        (Self::Rejected, "rejected"),
        (Self::Malformed, "malformed"),
        (Self::TooDeep, "too_deep"),
        (Self::Blocked, "blocked"),
        (Self::Banned, "banned"),
        (Self::BreakerOpen, "breaker_open"),
        (Self::Full, "too_many_connections"),
        (Self::Shed, "shed"),
    ];

    #[inline(always)]
    pub fn passes(self) -> bool {
        self < Self::Limited
    }
}

/// A rule's number, and in the lowest bit the bank of the policy that it belongs to. The number places its counters,
/// and stays the same for as long as the rule keeps its name.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct RuleId(pub u32);

impl RuleId {
    /// The most rules and services together.
    pub const COUNT: u32 = 4096;

    pub fn new(number: u32, bank: Bank) -> Self {
        Self(number << 1 | bank.number)
    }

    #[inline(always)]
    pub fn number(self) -> u32 {
        self.0 >> 1
    }

    #[inline(always)]
    pub fn page(self) -> u32 {
        self.number() / Page::RULES
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Count {
    pub packets: u64,
    pub bytes: u64,
}

impl Count {
    #[inline(always)]
    pub fn record(&mut self, length: u32) {
        self.packets += 1;
        self.bytes += u64::from(length);
    }
}

/// What one CPU keeps for one rule.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Tally {
    pub passed: Count,
    pub limited: Count,
    /// Active entries that were evicted from the table.
    pub evicted: u64,
    /// Offences that did not fit in the queue to the daemon.
    pub unreported: u64,
    pub lease: Lease,
}

/// Tokens that a CPU has taken from a total in advance.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Lease {
    /// Names the bucket that they came from, since a changed rule counts in other units.
    pub lender: u64,
    pub credit: u64,
}

/// Every page counts reasons too, so that one lookup serves both of a packet's counters. Their sum is the total.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Page {
    pub reasons: [Count; 32],
    pub rules: [Tally; Page::RULES as usize],
}

impl Page {
    pub const RULES: u32 = 64;
    pub const COUNT: u32 = RuleId::COUNT / Self::RULES;

    #[inline(always)]
    pub fn reason(&mut self, reason: Reason) -> &mut Count {
        &mut self.reasons[reason as usize]
    }

    #[inline(always)]
    pub fn tally(&mut self, rule: RuleId) -> &mut Tally {
        &mut self.rules[(rule.number() % Self::RULES) as usize]
    }
}

#[inline(always)]
pub fn tally<R>(env: &impl Env, rule: RuleId, change: impl FnOnce(&mut Tally) -> R) -> Option<R> {
    env.counters(rule.page(), |page| change(page.tally(rule)))
}
