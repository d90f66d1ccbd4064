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
    let length = packet.length;
    let reason = || bounded_index(verdict.reason as usize, Reason::COUNT);
    // The usual verdicts have arms of their own, in which the offsets of their counters are constants.
    match (verdict.action, verdict.rule()) {
        (_, None) if verdict.reason == Reason::Unmatched => {
            env.counters(0, |page| page.reason(Reason::Unmatched).record(length))
        }
        (_, None) => env.counters(0, |page| page.reasons[reason()].record(length)),
        (Action::Pass, Some(id)) if !env.has(Features::CHALLENGE) || verdict.reason == Reason::WithinLimits => env
            .counters(CounterPage::of(id), |page| {
                page.reason(Reason::WithinLimits).record(length);
                page.rule(id).passed.record(length);
            }),
        (_, Some(id)) => env.counters(CounterPage::of(id), |page| {
            page.rule(id).limited.record(length);
            page.reasons[reason()].record(length);
        }),
    };
}
