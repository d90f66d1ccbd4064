//! A packet's path, from frame to verdict.

use core::{convert::Infallible, mem::MaybeUninit, ops::ControlFlow::Break};

use crate::{
    abi::{
        policy::Step,
        verdict::{RuleId, Verdict},
    },
    algorithms::share::Share,
    env::{Context, Env, Subprograms},
    net::packet::Packet,
    stages::{Flow, answer, bans, classify, count, exemptions, limits, lists, parse, services},
};

/// Decides what happens to a frame, and counts it.
#[inline(always)]
pub fn run<E: Subprograms>(env: &E, frame: &mut impl Context) -> Verdict {
    let mut storage = MaybeUninit::uninit();
    let (packet, parsed) = parse::run::<E>(frame, &mut storage);
    let Break(verdict) = decide(env, frame, packet, parsed);
    let verdict = answer::run(env, frame, packet, verdict);
    count::run(env, packet, verdict);
    verdict
}

/// Runs the stages in turn, until one gives a verdict.
#[inline(always)]
fn decide(env: &impl Subprograms, frame: &impl Context, packet: &Packet, parsed: Flow) -> Flow<Infallible> {
    parsed?;
    let policy = env.current();
    let port = classify::by_port(env, policy, packet)?;

    let blocked = lists::run(env, policy, packet)?;
    let denial = blocked.or_else(|| bans::run(env, packet, port));
    exemptions::run(env, policy, packet, denial)?;

    let matched = classify::by_address(env, policy, packet, port)?;
    let rules = services::run(env, frame, packet, port, matched)?;
    limits::run(env, packet, rules)
}

/// An [`Env`] on the host, whose subprograms are plain calls.
pub trait HostEnv: Env {}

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
