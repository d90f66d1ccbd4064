//! The bans in force, and the reports that lead to them.

use bytemuck::{Pod, Zeroable};

use super::verdict::RuleId;
use crate::{
    base::time::Nanos,
    collections::hash::{Prefix, Secret},
    net::address::{Address, ByKind, Family},
};

/// The most bans in force at once.
pub const MAX_BANS: u32 = 1 << 18;
/// The most prefix lengths, in each family, that bans in force can have.
pub const MAX_LENGTHS: usize = 4;
/// The filter has a bit for each hash of this many bits. At 128 KiB it stays in the cache, and with 100,000 bans it
/// spares nine sources in ten the lookup.
pub const FILTER_BITS: u32 = 20;

/// A source has reached a rule's threshold.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Offence {
    pub source: Address,
    pub family: Family,
    pub rule: RuleId,
    /// If this is nonzero, the packets were of connections that the source had completed.
    pub is_proven: u64,
}

/// One ban.
///
/// ```text
///  63                          18      17          16      15                      1        0
/// | deadline on the coarse clock | spoofable | covers replies | management ranges covered | other ports |
/// ```
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Ban(u64);

impl Ban {
    const REPLIES: u64 = 1 << 16;
    const SPOOFABLE: u64 = 1 << 17;

    pub fn new(until: Nanos, management: u16) -> Self {
        Self(until.0 >> 18 << 18 | u64::from(management) | 1)
    }

    #[must_use]
    pub fn on_replies(self, covers: bool) -> Self {
        Self(self.0 | (u64::from(covers) * Self::REPLIES))
    }

    /// Has it spare what its source can prove, if anyone could have sent the packets that earned it.
    #[must_use]
    pub fn spoofable(self, is: bool) -> Self {
        Self(self.0 | (u64::from(is) * Self::SPOOFABLE))
    }

    #[inline(always)]
    pub fn covers_replies(self) -> bool {
        self.0 & Self::REPLIES != 0
    }

    #[inline(always)]
    pub fn is_spoofable(self) -> bool {
        self.0 & Self::SPOOFABLE != 0
    }

    /// Says whether it covers a management range, or for zero the other ports.
    #[inline(always)]
    pub fn covers(self, management: u32) -> bool {
        self.0 >> management & 1 != 0
    }

    #[inline(always)]
    pub fn until(self) -> Nanos {
        Nanos(self.0)
    }
}

/// The prefix lengths that bans in force have, which turn a source into the keys of its possible bans.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct BanIndex {
    pub secret: Secret,
    pub counts: ByKind<u32>,
    pub prefixes: ByKind<[Prefix; MAX_LENGTHS]>,
}

impl BanIndex {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.counts[0] | self.counts[1] | self.counts[2] == 0
    }

    /// Gives the key of the ban on a prefix.
    pub fn key_of(secret: &Secret, family: Family, first: Address, length: u8) -> u64 {
        Self::key(secret, &Prefix::new(family, length).keyed(secret), first)
    }

    #[inline(always)]
    pub fn key(secret: &Secret, prefix: &Prefix, source: Address) -> u64 {
        secret.hash(prefix.digest(source, secret))
    }

    #[inline(always)]
    pub fn filter_bit(key: u64) -> u32 {
        (key >> (64 - FILTER_BITS)) as u32
    }
}
