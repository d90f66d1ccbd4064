//! Finds the rules that match a packet, in at most three loads however many rules there are.
//!
//! The packet's selector indexes the first step. Where the rules for that port name addresses, the step leads to a
//! table with a step for each class of destination, and then of source. What is left is a linked list of rules.

use super::{Flow, in_range};
use crate::{
    abi::{
        features::Features,
        policy::{Policy, Side, Step, TrieId},
    },
    env::Env,
    net::packet::Packet,
};

#[inline(always)]
pub fn by_port(env: &impl Env, policy: Policy, packet: &Packet) -> Flow<Step> {
    in_range(policy.first_step(env, packet.selector))
}

/// Follows the tables of addresses, if there are any, to the list of services and rules.
#[inline(always)]
pub fn by_address(env: &impl Env, policy: Policy, packet: &Packet, port: Step) -> Flow<Step> {
    let follow = |step: Step, side, trie, address| {
        if !env.has(Features::ADDRESSES) || env.depth(trie) == 0 || !step.is_by(side) {
            return Some(step);
        }
        step.entry(env, policy.find(env, trie, packet.family, address)?)
    };
    let step = in_range(follow(port, Side::Destination, TrieId::Destinations, &packet.destination))?;
    in_range(follow(step, Side::Source, TrieId::Sources, &packet.source))
}
