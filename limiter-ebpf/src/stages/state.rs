//! Finds where a packet stands in its flow, and drops what a source under a spoofable ban cannot prove.
//!
//! Such a source's SYNs meet no limit, since someone else may be using its allowance up. The segment that completes a
//! handshake is judged in the place of its SYN.

use super::{Flow, in_range};
use crate::{
    abi::{
        classifier::Step,
        features::Features,
        policy::Policy,
        verdict::{Reason, Verdict},
    },
    env::{Context, Env},
    net::packet::{FlowState, Packet, SYN, Selector},
};

/// Gives the first step for the packet as it is to be judged.
#[inline(always)]
pub fn run(env: &impl Env, frame: &impl Context, policy: Policy, packet: &mut Packet, port: Step) -> Flow<Step> {
    if !env.has(Features::STATE) || !port.has_mark(Step::STATEFUL) && packet.is_banned == 0 {
        return Flow::Continue(port);
    }
    packet.state = match env.assumed_state(packet) {
        _ if packet.state == FlowState::REPLY => FlowState::REPLY,
        Some(state) => state,
        None if packet.selector.is_syn() => FlowState::of_syn(packet.flags),
        None => frame.state(env, packet),
    };
    match packet.state {
        _ if packet.is_banned == 0 => {}
        FlowState::COMPLETING => {
            (packet.selector, packet.flags) = (Selector::syn(packet.selector.port()), SYN);
            packet.state = FlowState::CONNECTING;
            return in_range(Step::first(env, policy, packet.selector));
        }
        FlowState::ESTABLISHED | FlowState::CONNECTING => {}
        FlowState::NEW if packet.selector.is_syn() => {}
        FlowState::REPLY if packet.selector.is_tcp() => {}
        _ => return Flow::Break(Verdict::of(Reason::Banned)),
    }
    Flow::Continue(port)
}
