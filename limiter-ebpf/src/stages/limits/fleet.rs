//! This host's share of a limit that a fleet holds together.
//!
//! The daemon leases shares from the other hosts and writes them here. A lease that it does not renew falls back by
//! itself, so the fleet's sum holds with the daemon dead.

use bytemuck::{Pod, Zeroable};

use crate::{
    Env,
    abi::counters::RuleId,
    algorithms::share::Share,
    collections::table::{EvictionScore, Table},
    net::{address::Secret, packet::Packet},
};

/// The words of a rule's first line that hold a total's [`Holding`], and the coarse time at which all leases end.
pub const TOTAL: usize = 2;
pub const DEADLINE: usize = 3;

/// The side words of a slot in [`Fleet::demand`]: what all hosts call the key, and its [`Holding`].
pub const NAME: u32 = 0;
pub const HOLDING: u32 = 1;
pub const SIDE_WORDS: u32 = 2;
/// Set in the count of a key that has a holding, which so outranks every key that has none.
pub const HELD: u64 = 1 << 56;

const COUNTS: EvictionScore = EvictionScore { now: 0, horizon: 1 << 58, debt: u64::MAX, evict_below: 1 };

/// A share while its lease lasts, and the most that is kept after that. Zero means none.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Holding(pub u64);

impl Holding {
    pub fn new(leased: Share, fallback: Share) -> Self {
        Self(leased.at_least_some().parts() | fallback.at_least_some().parts() << 32)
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

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Fleet {
    /// What applies where the daemon has written nothing. Zero for a rule that this host holds alone.
    pub unleased: Holding,
    /// What each key has offered since the daemon last looked. A total has no such table.
    pub demand: Table,
    /// Counting stops here, so a flood from one source moves no cache line between CPUs.
    pub enough: u64,
}

/// The share that applies to a packet. If `counts` is nonzero, the packet adds to its key's demand.
#[inline(always)]
pub fn share(env: &impl Env, packet: &Packet, id: RuleId, counts: u32) -> Option<Share> {
    let rule = env.rule(id)?;
    let Fleet { unleased, demand, enough } = &rule.fleet;
    if unleased.0 == 0 {
        return None;
    }
    let mut holding = env.line(rule.first_line as u32)?.0[TOTAL].get();
    if demand.sets != 0 {
        let slot = demand.find(env, rule.key(env, packet), || COUNTS)?;
        let (side, count) = (demand.side_of(slot.index), slot.state.get());
        if counts != 0 && count & !HELD < *enough && slot.state.add(rule.amount(packet)) == 0 {
            // The lowest bit keeps the families apart, since anyone can work a public digest out.
            let name = Secret::PUBLIC.hash(rule.digest(env, packet, &Secret::PUBLIC)) & !1;
            env.word(side.wrapping_add(NAME))?.set(name | packet.family.index() as u64);
        }
        holding = if count & HELD == 0 { 0 } else { env.word(side.wrapping_add(HOLDING))?.get() };
    }
    let lapsed = env.coarse_now().0 >= env.line(rule.first_line as u32)?.0[DEADLINE].get();
    Some(if holding == 0 { *unleased } else { Holding(holding) }.share(lapsed))
}
