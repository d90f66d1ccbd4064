//! A packet's path, from frame to verdict.

use core::{
    mem::MaybeUninit,
    ops::ControlFlow::{Break, Continue},
};

use crate::{
    abi::{
        classifier::Step,
        policy::{ListClass, Policy},
        verdict::{Action, Reason, RuleId, Verdict},
    },
    algorithms::share::Share,
    base::{hints::Hint, verifier::opaque},
    env::{Context, Env, FrameSubprograms, Subprograms},
    net::{self, frame::Frame, packet::Packet},
    stages::{
        Flow, answer, bans, challenge, classify, count, delay, exemptions, fragments, limits, lists, parse, replies,
        services, state,
    },
};

/// Decides what happens to a frame, and counts it. What it reads of the packet is kept in `storage`.
#[inline(always)]
pub fn run<E: Subprograms + FrameSubprograms<F>, F: Context>(
    env: &E,
    frame: &mut F,
    storage: &mut MaybeUninit<Packet>,
) -> Verdict {
    let (packet, parsed) = parse::run(env, frame, storage);
    let policy = env.current();
    if !frame.judges(parsed.is_continue() && delay::is_possible(env, policy, packet)) {
        // The other hook counts it.
        return Verdict::of(Reason::Unmatched);
    }
    frame.split(packet);
    judge(env, frame, policy, packet, parsed).unwrap_or(Verdict::INTERNAL_ERROR)
}

/// Does the same in a specialised program, for nearly every frame. It leaves alone those that need [`run`].
#[inline(always)]
pub fn run_specialised<E: Subprograms + FrameSubprograms<F>, F: Context>(env: &E, frame: &mut F) -> Option<Verdict> {
    let policy = Policy(env.specialisation()?.policy);
    (env.current().0 == opaque(policy.0)).then_some(())?;
    let mut packet = net::parse::plain(frame).filter(|packet| !delay::is_possible(env, policy, packet))?;
    judge(env, frame, policy, &mut packet, Continue(()))
}

#[inline(always)]
fn judge<E: Subprograms + FrameSubprograms<F>, F: Context>(
    env: &E,
    frame: &mut F,
    policy: Policy,
    packet: &mut Packet,
    parsed: Flow,
) -> Option<Verdict> {
    let verdict = decide(env, frame, policy, packet, parsed).break_value()?;
    let mut conclude = |verdict| conclude(env, frame, policy, packet, verdict);
    // In a specialised program the usual verdicts each have a copy of the last stages, in which they are constants.
    Some(match (verdict.action, verdict.reason, verdict.rule()) {
        _ if !E::IS_TEMPLATE => conclude(verdict),
        (Action::Drop, Reason::Limited, Some(id)) => conclude(Verdict::by(id, Reason::Limited)),
        (Action::Answer, Reason::Challenged, Some(id)) => conclude(Verdict::by(id, Reason::Limited).challenged()),
        (_, Reason::WithinLimits, Some(id)) => conclude(Verdict::by(id, Reason::WithinLimits)),
        (_, Reason::WithinLimits, None) => conclude(Verdict::of(Reason::WithinLimits)),
        (_, Reason::Unmatched, _) => conclude(Verdict::of(Reason::Unmatched)),
        _ => {
            Hint::Family.give(Hint::ANY);
            Hint::Step.give(Hint::ANY);
            Hint::Rule.give(Hint::ANY);
            conclude(verdict)
        }
    })
}

#[inline(always)]
fn conclude(
    env: &impl Subprograms,
    frame: &mut impl Context,
    policy: Policy,
    packet: &Packet,
    verdict: Verdict,
) -> Verdict {
    let verdict = fragments::conclude(env, policy, packet, verdict);
    let verdict = answer::run(env, frame, packet, verdict);
    count::run(env, packet, verdict);
    verdict
}

/// Runs the stages in turn, until one gives a verdict. A specialised program gives none where it has no code.
#[inline(always)]
fn decide<E: Subprograms + FrameSubprograms<F>, F: Context>(
    env: &E,
    frame: &F,
    policy: Policy,
    packet: &mut Packet,
    parsed: Flow,
) -> Flow {
    parsed?;
    if let Some(verdict) = fragments::run(env, frame, policy, packet) {
        let Break(verdict) = limits::follow(env, policy, packet, verdict);
        return Break(verdict);
    }
    let port = classify::by_port(env, policy, packet)?;

    let (blocked, class) = lists::run(env, policy, packet)?;
    let is_reply = replies::find(env, frame, packet);
    let denial = blocked.or_else(|| bans::run(env, packet, port, is_reply));
    exemptions::run(env, policy, packet, denial)?;
    replies::run(env, packet, is_reply)?;
    let port = state::run(env, frame, policy, packet, port)?;

    let Some(matched) = classify::by_conditions(env, frame, packet, port, class)? else { return Continue(()) };
    let rules = services::run(env, frame, packet, port, matched)?;
    challenge::if_banned(env, packet, rules)?;
    packet.fragment.rules = rules.0;
    limits::prepare(env, policy, packet, rules);
    let Break(verdict) = limits::run(env, packet, rules);
    Break(delay::run(env, frame, packet, challenge::if_flooded(env, packet, port, verdict)))
}

/// An [`Env`] whose subprograms are inlined: on the host, and in the template.
pub trait InliningEnv: Env + Sized {
    fn judge(&self, frame: &mut impl Context) -> Verdict {
        run(self, frame, &mut MaybeUninit::uninit())
    }
}

impl<E: InliningEnv, F: Frame> FrameSubprograms<F> for E {
    fn find_datagram(&self, frame: &F, policy: Policy, packet: &mut Packet) -> Option<Verdict> {
        fragments::find_datagram(self, frame, policy, packet)
    }

    fn look_up(&self, frame: &F, packet: &Packet, index: u32, class: ListClass) -> Option<u32> {
        classify::look_up(self, frame, packet, index, class)
    }

    fn match_group(&self, frame: &F, packet: &mut Packet, index: u32, class: ListClass) -> Option<Step> {
        classify::match_group(self, frame, packet, index, class)
    }

    fn delay(&self, _: &F, packet: &Packet) -> bool {
        limits::departure(self, packet).is_some_and(|departure| departure.wait() != 0)
    }
}

impl<E: InliningEnv> Subprograms for E {
    fn shed_early(&self, packet: &Packet, first: Step) -> Option<RuleId> {
        limits::shed_early(self, packet, first)
    }

    fn fleet_share(&self, packet: &Packet, id: RuleId, counts: bool) -> Option<Share> {
        limits::fleet_share(self, packet, id, counts)
    }

    fn charge(&self, packet: &Packet, id: RuleId, share: Share) -> Option<bool> {
        limits::RuleView::new(self, id)?.charge(packet, share)
    }

    fn overdraw(&self, packet: &Packet, id: RuleId, share: Share) -> Option<bool> {
        limits::RuleView::new(self, id)?.overdraw(packet, share)
    }

    fn migrate(&self, packet: &Packet, id: RuleId) {
        limits::migrate(self, packet, id);
    }

    fn presume_debt(&self, packet: &Packet, id: RuleId) {
        limits::presume_debt(self, packet, id);
    }

    fn note_fragment(&self, policy: Policy, packet: &Packet, verdict: Verdict) -> bool {
        fragments::note_fragment(self, policy, packet, verdict)
    }

    fn refund(&self, packet: &Packet, id: RuleId, share: Share) {
        limits::RuleView::new(self, id).and_then(|limit| limit.refund(packet, share));
    }

    fn strike(&self, packet: &Packet, id: RuleId) {
        bans::strike(self, packet, id);
    }
}
