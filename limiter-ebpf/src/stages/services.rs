//! Refuses new work for a service that is shed or whose breaker is open, and connections past its caps.

use super::Flow;
use crate::{
    abi::{
        classifier::{LinkKind, Step},
        features::Features,
        policy::MAX_SERVICES_MATCHED,
        verdict::{Reason, RuleId, Verdict},
    },
    base::verifier::{counter, in_order, rare},
    env::{Context, Env},
    net::packet::Packet,
};

/// Asks each service at the start of the list `matched`, and gives the rules that follow them.
#[inline(always)]
pub fn run(env: &impl Env, frame: &impl Context, packet: &Packet, port: Step, matched: Step) -> Flow<Step> {
    let mut step = matched;
    if env.has(Features::SERVICE) {
        for _ in counter(0, env.settings().most_services.min(MAX_SERVICES_MATCHED)) {
            let Some(id) = step.rule().filter(|_| step.is(LinkKind::Service)) else { break };
            // Through `in_range`, the loop would carry an unset word on the stack, on which Linux 6.12's verifier fails.
            match refusal(env, frame, packet, id, Step(in_order(port.0)).management()) {
                None => {
                    rare();
                    return Flow::Break(Verdict::INTERNAL_ERROR);
                }
                Some(Some(reason)) => return Flow::Break(Verdict::by(id, reason).answered(packet.selector.is_tcp())),
                Some(None) => {}
            }
            step = step.next(env, packet).unwrap_or(Step::END);
        }
    }
    Flow::Continue(step)
}

/// Gives the reason for which a service refuses the packet, if it does.
#[inline(always)]
fn refusal(env: &impl Env, frame: &impl Context, packet: &Packet, id: RuleId, range: u32) -> Option<Option<Reason>> {
    let rule = env.rule(id)?;
    let Some(gate) = env.gate(id.number()) else { return Some(None) };
    if rule.service.covers >> range & 1 == 0
        || frame.is_local() && packet.selector.is_tcp() && env.is_health_check(packet.source_port)
    {
        return Some(None);
    }
    // Only the caps look at the segments of a connection that is under way, so those drain.
    if !packet.selector.is_tcp_segment() {
        let now = env.coarse_now();
        if now.0 < gate.shed_until.get() && range == 0 {
            return Some(Some(Reason::Shed));
        }
        if !gate.admits(now) {
            return Some(Some(Reason::BreakerOpen));
        }
    }
    let capped = env.has(Features::BULKHEAD) && rule.features.contains(Features::BULKHEAD);
    Some((capped && packet.selector.is_tcp() && !frame.fits_caps(packet, id)?).then_some(Reason::TooManyConnections))
}
