//! Has a packet wait its turn. The traffic-control hook judges every packet that may have to.

use crate::{
    abi::{
        classifier::Step,
        features::Features,
        policy::Policy,
        verdict::{Reason, Verdict},
    },
    env::{Env, FrameSubprograms},
    net::packet::{Packet, Part},
};

/// A later fragment has no port to tell by, and all of a datagram must meet one hook.
#[inline(always)]
pub fn is_possible(env: &impl Env, policy: Policy, packet: &Packet) -> bool {
    let is_marked = || Step::first(env, policy, packet.selector).is_some_and(|port| port.has_mark(Step::DELAYED));
    env.has(Features::DELAY) && (packet.part != Part::WHOLE || is_marked())
}

#[inline(always)]
pub fn run<F>(env: &impl FrameSubprograms<F>, frame: &F, packet: &Packet, verdict: Verdict) -> Verdict {
    if !env.has(Features::DELAY) || verdict.reason != Reason::WithinLimits || !env.delay(frame, packet) {
        return verdict;
    }
    verdict.rule().and_then(|id| env.rule_counters(id, |counters| counters.passed.record(packet)));
    Verdict::of(Reason::Delayed)
}
