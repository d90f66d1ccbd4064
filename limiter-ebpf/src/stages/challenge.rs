//! Chooses the SYNs that get a cookie although no rule has refused them.

use super::Flow;
use crate::{
    abi::{
        classifier::{LinkKind, Step},
        features::Features,
        verdict::{Action, Reason, Verdict},
    },
    env::Env,
    net::packet::Packet,
};

/// Challenges a banned source's SYN, unless a plain drop is next.
#[inline(always)]
pub fn if_banned(env: &impl Env, packet: &Packet, rules: Step) -> Flow {
    match env.has(Features::BANS) && packet.is_banned != 0 && packet.is_unproven_syn() && !rules.is(LinkKind::Drop) {
        true => Flow::Break(Verdict::of(Reason::Banned).challenged()),
        false => Flow::Continue(()),
    }
}

/// Challenges a SYN to a guarded port that the rules have passed, if the kernel has had all that it can afford.
#[inline(always)]
pub fn if_flooded(env: &impl Env, packet: &Packet, port: Step, verdict: Verdict) -> Verdict {
    let is_guarded = env.has(Features::CHALLENGE) && port.has_mark(Step::GUARDED) && verdict.action == Action::Pass;
    if !is_guarded || !packet.is_unproven_syn() {
        return verdict;
    }
    let (shared, now) = (env.shared(), env.coarse_now());
    if shared.syns.admit(now) || env.tracker().is_proven(packet, env.flow_time()) && shared.proven_syns.admit(now) {
        return verdict;
    }
    verdict.rule().and_then(|id| env.rule_counters(id, |counters| counters.passed.record(packet)));
    Verdict::of(Reason::Limited).challenged()
}
