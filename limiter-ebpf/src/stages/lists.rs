//! Looks the source up in the allowlist and the blocklist.

use super::{Denial, Flow, in_range};
use crate::{
    abi::{
        features::Features,
        policy::{ListClass, Listing, Policy, TrieId},
        verdict::{Reason, Verdict},
    },
    env::Env,
    net::packet::Packet,
};

/// Passes a source that is allowed. Of any other it gives the strongest block, and the class if the same lookup has it.
#[inline(always)]
pub fn run(env: &impl Env, policy: Policy, packet: &Packet) -> Flow<(Option<Denial>, ListClass)> {
    if !env.has(Features::LISTS) {
        return Flow::Continue((None, ListClass::UNKNOWN));
    }
    let listing = in_range(find(env, policy, packet))?;
    let denial = match listing {
        _ if listing.has(Listing::ALLOW) => return Flow::Break(Verdict::of(Reason::Allowed)),
        _ if listing.has(Listing::FORCED_BLOCK) => Some(Denial::ForcedBlock),
        _ if listing.has(Listing::BLOCK) => Some(Denial::Block),
        _ => listing.has(Listing::FILE_BLOCK).then_some(Denial::FileBlock),
    };
    Flow::Continue((denial, if env.has(Features::BULK_LISTINGS) { listing.class() } else { ListClass::UNKNOWN }))
}

#[inline(always)]
fn find(env: &impl Env, policy: Policy, packet: &Packet) -> Option<Listing> {
    let recent = Listing(policy.find(env, TrieId::Recent, packet.family, &packet.source)?);
    let mut listing = recent.at(|| env.coarse_now(), |index| env.policy(index))?;
    if env.has(Features::BULK_LISTINGS) {
        listing.0 |= env.bulk_listing(packet.family, &packet.source)?.0;
    }
    Some(listing)
}
