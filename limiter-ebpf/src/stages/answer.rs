//! Rewrites the frame into the answer that its verdict asks for. The sampler sees the frame before that.

use crate::{
    abi::{
        features::Features,
        verdict::{Action, Verdict},
    },
    env::{Context, Env},
    net::packet::Packet,
};

/// Gives the verdict as it is carried out. An answer that cannot be sent becomes a drop.
#[inline(always)]
pub fn run(env: &impl Env, frame: &mut impl Context, packet: &Packet, mut verdict: Verdict) -> Verdict {
    let answers = |verdict: Verdict| env.has(Features::RESET) && verdict.action == Action::Answer;
    // This only reads, so a flood past the budget is dropped at full speed.
    if answers(verdict) && !env.shared().resets.has_room(env.coarse_now()) {
        verdict = verdict.answered(false);
    }
    if env.has(Features::SAMPLING) {
        frame.sample(packet, verdict);
    }
    if answers(verdict) && !frame.reset(env, packet) { verdict.answered(false) } else { verdict }
}
