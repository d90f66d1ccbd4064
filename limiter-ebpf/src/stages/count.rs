//! Counts the packet under its reason and its rule, with one lookup.

use crate::{
    abi::{
        counters::CounterPage,
        features::Features,
        verdict::{Action, Reason, Verdict},
    },
    base::verifier::bounded_index,
    env::Env,
    net::packet::Packet,
};

#[inline(always)]
pub fn run(env: &impl Env, packet: &Packet, verdict: Verdict) {
    let reason = || bounded_index(verdict.reason as usize, Reason::COUNT);
    match (verdict.action, verdict.rule()) {
        (_, None) => env.counters(0, |page| page.reasons[reason()].record(packet)),
        (Action::Pass, Some(id)) if !env.has(Features::CHALLENGE) || verdict.reason == Reason::WithinLimits => env
            .counters(CounterPage::of(id), |page| {
                page.reason(Reason::WithinLimits).record(packet);
                page.rule(id).passed.record(packet);
            }),
        (_, Some(id)) => env.counters(CounterPage::of(id), |page| {
            page.rule(id).limited.record(packet);
            page.reasons[reason()].record(packet);
        }),
    };
}
