//! What the verdict needs from the place where it runs.

use crate::{
    abi::{
        counters::{Page, RuleId},
        gate::Gate,
        settings::Settings,
    },
    algorithms::{share::Share, window::Window},
    base::{time::Nanos, word::Word},
    collections::arena::Arena,
    net::packet::Packet,
    stages::{
        bans::{self, Ban, Offence},
        classify::Step,
        limits::{
            self, fleet,
            limit::{self, Rule},
        },
    },
};

/// State that belongs to no rule.
#[repr(C)]
#[derive(Debug, Default)]
pub struct Shared {
    /// The buckets of the fixed allowances.
    pub too_big: Word,
    pub resets: Word,
    pub notices: Word,
    /// The time, when the clock is set by hand.
    pub time: Word,
    /// A [`crate::abi::sample::Order`], and the time on the coarse clock at which it lapses.
    pub order: Word,
    pub watched_until: Word,
    pub spare: [Word; 2],
}

/// Memory and clocks: maps and helpers in the kernel, vectors on the host.
///
/// An index out of range gives `None`. The daemon compiles none, and the verdict passes the packet.
pub trait Env: Arena {
    /// Its settings are [`Settings::LEAN`].
    const IS_LEAN: bool = false;

    fn settings(&self) -> &Settings;
    fn coarse_now(&self) -> Nanos;
    fn fine_now(&self) -> Nanos;

    /// A word of [`crate::abi::policy`].
    fn policy(&self, index: u32) -> Option<u64>;
    /// A word of the bulk list.
    fn list(&self, index: u32) -> Option<u64>;
    fn rule(&self, id: RuleId) -> Option<&Rule>;

    fn shared(&self) -> Option<&Shared>;
    /// Lends a page of this CPU's counters.
    fn counters<R>(&self, page: u32, change: impl FnOnce(&mut Page) -> R) -> Option<R>;

    /// The gate of a breaker. Without one, a service refuses nothing.
    #[inline(always)]
    fn gate(&self, _: u32) -> Option<&Gate> {
        None
    }

    fn ban_filter(&self, index: u32) -> Option<u64>;
    fn ban(&self, key: u64) -> Option<Ban>;
    /// Tells the daemon, unless the queue is full.
    fn report(&self, offence: &Offence) -> bool;

    /// Where the bank in force starts.
    #[inline(always)]
    fn bank(&self) -> Option<u64> {
        self.policy(0)
    }

    // The XDP program overrides the rest with global functions that call the same code. The verifier checks a global
    // function once, however many paths lead to it. Along a chain of calls, all share 512 bytes of stack.

    #[inline(always)]
    fn shed_early(&self, packet: &Packet, first: Step) -> Option<RuleId> {
        limits::shed_early(self, packet, first)
    }

    #[inline(always)]
    fn share(&self, packet: &Packet, id: RuleId, counts: bool) -> Share {
        fleet::share(self, packet, id, counts.into()).unwrap_or(Share::WHOLE)
    }

    #[inline(always)]
    fn charge(&self, packet: &Packet, id: RuleId, share: Share) -> bool {
        limit::charge(self, packet, id, share)
    }

    #[inline(always)]
    fn refund(&self, packet: &Packet, id: RuleId, share: Share) {
        limit::refund(self, packet, id, share);
    }

    #[inline(always)]
    fn sum_ring(&self, window: &Window, ring: u32, time: u64, owned: u64) -> u64 {
        window.sum_ring(self, ring, time, owned).unwrap_or(0)
    }

    #[inline(always)]
    fn strike(&self, packet: &Packet, rule: RuleId) {
        bans::strike(self, packet, rule);
    }
}
