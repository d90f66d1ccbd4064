//! A packet's path, from frame to verdict.

use core::{convert::Infallible, mem::MaybeUninit, ops::ControlFlow::Break};

use crate::{
    abi::{
        classifier::Step,
        policy::ListClass,
        verdict::{RuleId, Verdict},
    },
    algorithms::share::Share,
    env::{Classifier, Context, Env, Subprograms},
    net::{frame::Frame, packet::Packet},
    stages::{
        Flow, answer, bans, challenge, classify, count, exemptions, limits, lists, parse, replies, services, state,
    },
};

/// Decides what happens to a frame, and counts it. What it reads of the packet is kept in `storage`.
#[inline(always)]
pub fn run<E: Subprograms + Classifier<F>, F: Context>(
    env: &E,
    frame: &mut F,
    storage: &mut MaybeUninit<Packet>,
) -> Verdict {
    let (packet, parsed) = parse::run::<E>(frame, storage);
    let Break(verdict) = decide(env, frame, packet, parsed);
    let verdict = answer::run(env, frame, packet, verdict);
    count::run(env, packet, verdict);
    verdict
}

/// Runs the stages in turn, until one gives a verdict.
#[inline(always)]
fn decide<F: Context>(
    env: &(impl Subprograms + Classifier<F>),
    frame: &F,
    packet: &mut Packet,
    parsed: Flow,
) -> Flow<Infallible> {
    parsed?;
    let policy = env.current();
    let port = classify::by_port(env, policy, packet)?;

    let (blocked, class) = lists::run(env, policy, packet)?;
    let is_reply = replies::find(env, frame, packet);
    let denial = blocked.or_else(|| bans::run(env, packet, port, is_reply));
    exemptions::run(env, policy, packet, denial)?;
    replies::run(env, packet, is_reply)?;
    let port = state::run(env, frame, policy, packet, port)?;

    let matched = classify::by_conditions(env, frame, packet, port, class)?;
    let rules = services::run(env, frame, packet, port, matched)?;
    challenge::if_banned(env, packet, rules)?;
    let Break(verdict) = limits::run(env, packet, rules);
    Break(challenge::if_flooded(env, packet, port, verdict))
}

/// An [`Env`] on the host, whose subprograms are plain calls.
pub trait HostEnv: Env + Sized {
    fn judge(&self, frame: &mut impl Context) -> Verdict {
        run(self, frame, &mut MaybeUninit::uninit())
    }
}

impl<E: HostEnv, F: Frame> Classifier<F> for E {
    fn look_up(&self, frame: &F, packet: &Packet, index: u32, class: ListClass) -> Option<u32> {
        classify::look_up(self, frame, packet, index, class)
    }

    fn match_group(&self, frame: &F, packet: &mut Packet, index: u32, class: ListClass) -> Option<Step> {
        classify::match_group(self, frame, packet, index, class)
    }
}

impl<E: HostEnv> Subprograms for E {
    fn shed_early(&self, packet: &Packet, first: Step) -> Option<RuleId> {
        limits::shed_early(self, packet, first)
    }

    fn fleet_share(&self, packet: &Packet, id: RuleId, counts: bool) -> Option<Share> {
        limits::fleet_share(self, packet, id, counts)
    }

    fn charge(&self, packet: &Packet, id: RuleId, share: Share) -> Option<bool> {
        limits::RuleView::new(self, id)?.charge(packet, share)
    }

    fn refund(&self, packet: &Packet, id: RuleId, share: Share) {
        limits::RuleView::new(self, id).and_then(|limit| limit.refund(packet, share));
    }

    fn strike(&self, packet: &Packet, id: RuleId) {
        bans::strike(self, packet, id);
    }
}
