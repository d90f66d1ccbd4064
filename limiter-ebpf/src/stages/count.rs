//! Counts the packet under its reason and its rule, with one lookup.

use crate::{
    abi::{
        counters::Page,
        verdict::{Action, Verdict},
    },
    env::Env,
    net::packet::Packet,
};

#[inline(always)]
pub fn run(env: &impl Env, packet: &Packet, verdict: Verdict) {
    let Some(id) = verdict.rule else {
        env.counters(0, |page| page.reason(verdict.reason).record(packet.length));
        return;
    };
    env.counters(Page::of(id), |page| {
        page.reason(verdict.reason).record(packet.length);
        let counters = page.rule(id);
        if verdict.action == Action::Pass { &mut counters.passed } else { &mut counters.limited }.record(packet.length);
    });
}
