//! Looks the source up in the allowlist and the blocklist.

use super::{Denial, Flow, in_range};
use crate::{
    abi::{
        features::Features,
        policy::{Listing, Policy, TrieId},
        verdict::{Reason, Verdict},
    },
    base::verifier::less_mask,
    env::Env,
    net::packet::Packet,
};

/// Passes a source that is allowed, and gives the strongest block on any other.
#[inline(always)]
pub fn run(env: &impl Env, policy: Policy, packet: &Packet) -> Flow<Option<Denial>> {
    if !env.has(Features::LISTS) {
        return Flow::Continue(None);
    }
    Flow::Continue(match in_range(find(env, policy, packet))? {
        listing if listing.has(Listing::ALLOW) => return Flow::Break(Verdict::of(Reason::Allowed)),
        listing if listing.has(Listing::FORCED_BLOCK) => Some(Denial::ForcedBlock),
        listing if listing.has(Listing::BLOCK) => Some(Denial::Block),
        listing => listing.has(Listing::FILE_BLOCK).then_some(Denial::FileBlock),
    })
}

#[inline(always)]
fn find(env: &impl Env, policy: Policy, packet: &Packet) -> Option<Listing> {
    let recent = policy.find(env, TrieId::Recent, packet.family, &packet.source)?;
    let mut kinds = in_force(env, recent, |index| env.policy(index))?;
    let bulk = &env.settings().bulk_list;
    if bulk.depth != 0 {
        let word = |index| env.bulk_list(index);
        kinds |= in_force(env, bulk.find(packet.family, &packet.source, word)?, word)?;
    }
    Some(Listing(kinds))
}

/// Adds to a trie's value the bits of the temporary entries that have not expired.
#[inline(always)]
fn in_force(env: &impl Env, mut value: u32, word: impl Fn(u32) -> Option<u64>) -> Option<u32> {
    let deadlines = value >> Listing::KINDS;
    if deadlines != 0 {
        let now = env.coarse_now().0;
        for kind in 0..Listing::KINDS {
            value |= less_mask(now, word(deadlines + kind)?) as u32 & 1 << kind;
        }
    }
    Some(value)
}
