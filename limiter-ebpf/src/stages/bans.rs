//! Counts each source's refusals, reports those that reach a rule's threshold, and enforces the daemon's bans.

use bytemuck::{Pod, Zeroable};

use super::classify::Step;
use crate::{
    Env,
    abi::counters::{self, RuleId},
    base::time::Nanos,
    net::{
        address::{Address, ByKind, Family, Prefix, Secret},
        packet::Packet,
    },
};

/// The most bans in force at once.
pub const MAX_BANS: u32 = 1 << 18;
/// The most prefix lengths, in each family, that bans in force can have.
pub const MAX_LENGTHS: usize = 4;
/// The filter has a bit for each hash of this many bits. At 128 KiB it stays in the cache, and with 100,000 bans it
/// spares nine sources in ten the lookup.
pub const FILTER_BITS: u32 = 20;

/// After a report, a source's refusals go uncounted for this long. That is time for the ban to start, and it bounds
/// the reports of a source that is never banned.
const QUIET: u64 = 50 * Nanos::MILLISECOND;

/// A source has reached a rule's threshold.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Offence {
    pub source: Address,
    pub family: Family,
    pub rule: RuleId,
}

/// A deadline on the coarse clock. Its low 16 bits say which ports it covers: bit 0 for the ordinary ones, and a bit
/// for each management range.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Ban(u64);

impl Ban {
    pub fn new(until: Nanos, management: u16) -> Self {
        Self(until.0 & !0xffff | u64::from(management) | 1)
    }
}

/// How to turn a source into the keys of its possible bans.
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

    #[inline(always)]
    pub fn key(secret: &Secret, prefix: &Prefix, source: Address) -> u64 {
        secret.hash(prefix.digest(source, secret))
    }

    #[inline(always)]
    pub fn filter_bit(key: u64) -> u32 {
        (key >> (64 - FILTER_BITS)) as u32
    }

    #[inline(always)]
    pub fn covers(&self, env: &impl Env, packet: &Packet, first: Step) -> bool {
        // The verifier cannot tell which kind's count the loop reads, so it needs this to remove the loop.
        if self.is_empty() {
            return false;
        }
        let kind = packet.source_kind.index();
        self.prefixes[kind].iter().take(self.counts[kind] as usize).any(|prefix| {
            let key = Self::key(&self.secret, prefix, packet.source);
            let bit = Self::filter_bit(key);
            env.ban_filter(bit / 64).is_some_and(|word| word >> (bit % 64) & 1 != 0)
                && env.ban(key).is_some_and(|ban| ban.0 >> first.management() & 1 != 0 && env.coarse_now().0 < ban.0)
        })
    }
}

/// Counts a refusal in a sliding window that holds one fewer than the threshold.
#[inline(always)]
pub fn strike(env: &impl Env, packet: &Packet, id: RuleId) -> Option<()> {
    let rule = env.rule(id)?;
    let (table, window) = (&rule.strikes.table, &rule.strikes.window);
    let key = table.key(rule.offender[packet.source_kind.index()].digest(packet.source, &table.secret));
    let now = env.coarse_now();
    let score = window.score(now);
    let slot = table.find(env, key, || score)?;
    let quiet_until = || env.word(table.side_of(slot.index).wrapping_add(window.ring));
    if slot.was_refused() && now.0 < quiet_until()?.get() || window.take(env, table, &slot, score.now, 1, window.limit)
    {
        return None;
    }
    // A report that finds no room leaves the window full, so the next refusal tries again.
    if env.report(&Offence { source: packet.source, family: packet.family, rule: id }) {
        quiet_until()?.set(now.0.wrapping_add(QUIET));
        slot.note_refusal();
        slot.state.set(score.now);
        Some(())
    } else {
        counters::tally(env, id, |tally| tally.unreported += 1)
    }
}
