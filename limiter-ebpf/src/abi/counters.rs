//! Exact counts, kept for each CPU.

use bytemuck::{Pod, Zeroable};

use super::verdict::{Reason, RuleId};
use crate::net::packet::Packet;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Counter {
    pub packets: u64,
    pub bytes: u64,
}

impl Counter {
    #[inline(always)]
    pub fn record(&mut self, packet: &Packet) {
        self.packets += packet.wire_packets();
        self.bytes += packet.wire_bytes();
    }
}

/// What one CPU keeps for one rule.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct RuleCounters {
    pub passed: Counter,
    pub limited: Counter,
    /// Active entries that were evicted from the table.
    pub evicted: u64,
    /// Offences that did not fit in the queue to the daemon.
    pub unreported: u64,
    pub prefetched: Prefetched,
}

/// Tokens that a CPU has taken from a total in advance.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Prefetched {
    /// This identifies the bucket that they came from, since a changed rule counts in other units.
    pub bucket: u64,
    pub credit: u64,
}

/// Every page counts reasons too, so that one lookup serves both of a packet's counters. Their sum is the total.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct CounterPage {
    pub reasons: [Counter; Reason::COUNT],
    pub rules: [RuleCounters; CounterPage::RULES as usize],
}

impl CounterPage {
    pub const RULES: u32 = 64;
    pub const COUNT: u32 = RuleId::COUNT / Self::RULES;

    /// Gives the number of the page that has a rule's counters.
    #[inline(always)]
    pub fn of(rule: RuleId) -> u32 {
        rule.number() / Self::RULES
    }

    #[inline(always)]
    pub fn reason(&mut self, reason: Reason) -> &mut Counter {
        &mut self.reasons[reason as usize]
    }

    #[inline(always)]
    pub fn rule(&mut self, rule: RuleId) -> &mut RuleCounters {
        &mut self.rules[(rule.number() % Self::RULES) as usize]
    }
}
