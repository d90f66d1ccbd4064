//! Passes the packets of flows that this host has started.

use super::Flow;
use crate::{
    abi::{
        features::Features,
        verdict::{Reason, Verdict},
    },
    base::verifier,
    env::{Context, Env},
    net::packet::{FlowState, Packet},
};

/// A packet to a port that has started no flow costs one load.
#[inline(always)]
pub fn find(env: &impl Env, frame: &impl Context, packet: &Packet) -> bool {
    env.has(Features::FLOWS) && env.tracker().may_be_reply(packet.selector) && {
        verifier::rare();
        frame.is_reply(env, packet)
    }
}

/// A reply goes on only if some rule limits replies.
#[inline(always)]
pub fn run(env: &impl Env, packet: &mut Packet, is_reply: bool) -> Flow {
    if is_reply {
        if !env.has(Features::REPLY_RULES) {
            return Flow::Break(Verdict::of(Reason::Reply));
        }
        packet.state = FlowState::REPLY;
    }
    Flow::Continue(())
}
