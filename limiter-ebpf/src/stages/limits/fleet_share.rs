//! This host's share of a limit that a fleet holds together.
//!
//! The daemon leases shares from the other hosts and writes them to the state. A lease that it does not renew falls
//! back by itself, so the fleet's sum holds with the daemon dead.

use super::limit::RuleView;
use crate::{
    abi::{
        features::Features,
        rule::{CompiledFleet, LeasedShare},
        state::DemandRecord,
        verdict::RuleId,
    },
    algorithms::share::Share,
    env::{Env, Subprograms},
    net::packet::Packet,
};

/// Gives the share that applies to a packet. If `counts`, the packet adds to its key's demand.
#[inline(always)]
pub fn fleet_share(env: &impl Env, packet: &Packet, id: RuleId, counts: bool) -> Option<Share> {
    let limit = RuleView::new(env, id)?;
    if !limit.has(Features::FLEET) {
        return Some(Share::WHOLE);
    }
    let (rule, CompiledFleet { unleased, demand, enough }) = (limit.rule(), &limit.rule().fleet);
    let leased = if demand.sets == 0 {
        rule.header(env)?.share.get()
    } else {
        let slot = demand.lookup_or_insert_lossy(env, limit.key(packet), &DemandRecord::SCORE)?.slot(env)?;
        let record = rule.demand_record(env, &slot)?;
        let count = record.count.get();
        if counts && count & !DemandRecord::LEASED < *enough && record.count.add(rule.amount(packet)) == 0 {
            record.name.set(limit.public_name(packet));
        }
        if count & DemandRecord::LEASED == 0 { 0 } else { record.share.get() }
    };
    let lapsed = env.coarse_now().0 >= rule.header(env)?.leases_until.get();
    Some(LeasedShare(leased).or(*unleased).share(lapsed))
}

/// Gives the same by a call, unless no rule has a share.
#[inline(always)]
pub(super) fn share(env: &impl Subprograms, packet: &Packet, id: RuleId, counts: bool) -> Option<Share> {
    if env.has(Features::FLEET) { env.fleet_share(packet, id, counts) } else { Some(Share::WHOLE) }
}
