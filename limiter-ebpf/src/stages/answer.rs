//! Rewrites the frame into the answer that its verdict asks for. The sampler sees the frame before that.

use crate::{
    abi::{
        features::Features,
        verdict::{Action, Reason, Verdict},
    },
    env::{Context, Env},
    net::packet::Packet,
};

/// Gives the verdict as it is carried out. An answer that cannot be sent becomes a drop.
#[inline(always)]
pub fn run(env: &impl Env, frame: &mut impl Context, packet: &Packet, mut verdict: Verdict) -> Verdict {
    if env.has(Features::CHALLENGES) && verdict.reason == Reason::Challenged {
        return challenge(env, frame, packet, verdict);
    }
    let answers = |verdict: Verdict| env.has(Features::RESET) && verdict.action == Action::Answer;
    // This only reads, so a flood past the budget is dropped at full speed.
    if answers(verdict) && !env.shared().resets.has_room(env.coarse_now()) {
        verdict = verdict.answered(false);
    }
    if env.has(Features::SAMPLING) {
        frame.sample(env, packet, verdict);
    }
    if answers(verdict) && !frame.reset(env, packet) { verdict.answered(false) } else { verdict }
}

#[inline(always)]
fn challenge(env: &impl Env, frame: &mut impl Context, packet: &Packet, verdict: Verdict) -> Verdict {
    let challenge = frame.prepare_challenge(packet);
    let verdict = if challenge.is_some() { verdict } else { verdict.unchallenged(packet.selector.is_syn()) };
    if env.has(Features::SAMPLING) {
        frame.sample(env, packet, verdict);
    }
    if challenge.is_none_or(|challenge| frame.challenge(packet, challenge)) {
        verdict
    } else {
        verdict.unchallenged(false)
    }
}
