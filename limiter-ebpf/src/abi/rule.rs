//! A rule or a service, in the integers that the packet path works with.

use bytemuck::{Pod, Zeroable};

use super::{features::Features, meter::Meter, migration::Migration};
use crate::{
    algorithms::{bulkhead::Bulkhead, fair_share::Shed, share::Share, warmup::Warmup},
    base::{time::Clock, verifier::opaque, word::CacheLine},
    collections::{hash::Prefix, table::Table},
    net::{
        address::ByKind,
        packet::{Amount, Packet, Part},
    },
};

/// The fields that a token bucket reads come first, so that they share few cache lines.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct CompiledRule {
    /// The part of the source address that is in the key.
    pub source: ByKind<Prefix>,
    pub features: Features,
    /// If this is nonzero, the rule counts bytes and not packets.
    pub counts_bytes: u16,
    /// If this is nonzero, the rule asks nothing that only a first fragment can tell, and so has met the early ones.
    pub meets_fragments: u16,
    pub meter: Meter,

    /// The index of the line that holds its [`super::state::RuleHeader`].
    pub header: u32,
    /// The parts of [`Packet::ports`], and for each family of the destination, that are in a wide key.
    pub port_mask: u32,
    pub destination: [Prefix; 2],
    /// What a CPU takes from a total in advance, in the bucket's units, so that CPUs seldom write to it.
    pub prefetch: u64,
    pub warmup: Warmup,
    pub fleet: CompiledFleet,
    pub shed: Shed,
    /// What counts as one source for fair shedding.
    pub stats_prefix: ByKind<Prefix>,
    /// What counts as one source for bans.
    pub offender: ByKind<Prefix>,
    /// The window that counts each offender's refusals.
    pub strikes: Meter,
    /// A service has only this and its features.
    pub service: CompiledService,
    /// Where the state of its keys was under the policy before.
    pub migration: Migration,
    /// A sample of the keys that its table has had no room for, under [`Features::OVERFLOW`].
    pub overflow: Table,
    pub delay: CompiledDelay,
    pub padding: [u64; 6],
}

const _: () = assert!(size_of::<CompiledRule>().is_multiple_of(size_of::<CacheLine>()));

impl CompiledRule {
    pub fn clock(&self) -> Clock {
        if self.features.contains(Features::FINE_CLOCK) { Clock::Fine } else { Clock::Coarse }
    }

    /// Gives the most that a fragmented datagram counts for.
    #[inline(always)]
    pub fn largest_datagram(&self) -> u64 {
        if self.counts_bytes != 0 { Amount::MAX_BYTES } else { Amount::MAX_PACKETS }
    }

    /// Gives what a packet counts for.
    #[inline(always)]
    pub fn amount(&self, packet: &Packet) -> u64 {
        if packet.part == Part::WHOLE {
            return if self.counts_bytes != 0 { packet.wire_bytes() } else { packet.wire_packets() };
        }
        // The compiler would otherwise choose between their addresses, and so keep the packet in memory.
        let [whole, rest] = packet.fragment.charges.map(|Amount(charge)| Amount(opaque(charge.into()) as u32));
        let charge = if self.meets_fragments != 0 { rest } else { whole };
        if self.counts_bytes != 0 { charge.bytes() } else { charge.packets() }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct CompiledService {
    /// This has a bit for each management range that the service names, and bit 0 for the other ports.
    pub covers: u64,
    pub bulkhead: Bulkhead,
}

/// A rule under [`Features::DELAY`]. Its bucket has room for its burst, and for all that may wait.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct CompiledDelay {
    /// The debt up to which no packet waits.
    pub burst: u64,
    /// The tag by which a filter sends a packet to the rule's queue.
    pub queue: u32,
    /// If this is nonzero, the queue keeps the pace by itself, and so must see every packet. Otherwise it goes by each
    /// packet's time of departure.
    pub is_shaped: u32,
}

/// A rule's part in a limit that a fleet holds together.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct CompiledFleet {
    /// This applies where the daemon has written no lease.
    pub unleased: LeasedShare,
    /// The table of what each key has offered since the daemon last looked. A total has none.
    pub demand: Table,
    /// Counting stops here, so a flood from one source moves no cache line between CPUs.
    pub enough: u64,
}

/// This host's share of a limit. Zero means that none has been written.
///
/// ```text
///  63                            32 31                      0
/// | the most once the lease lapses | the share while it lasts |
/// ```
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct LeasedShare(pub u64);

impl LeasedShare {
    pub fn new(leased: Share, fallback: Share) -> Self {
        Self(leased.at_least_some().parts() | fallback.at_least_some().parts() << 32)
    }

    /// Gives this one if it has been written, and otherwise `unleased`.
    #[inline(always)]
    pub fn or(self, unleased: Self) -> Self {
        if self.0 == 0 { unleased } else { self }
    }

    #[inline(always)]
    pub fn fallback(self) -> Share {
        Share::of_parts(self.0 >> 32)
    }

    #[inline(always)]
    pub fn share(self, lapsed: bool) -> Share {
        let leased = Share::of_parts(self.0 & 0xffff_ffff);
        if lapsed { leased.min(self.fallback()) } else { leased }
    }
}
