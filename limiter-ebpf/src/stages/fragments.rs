//! Has every fragment of a datagram share the verdict of the first.
//!
//! The first fragment of UDP tells how long its datagram is, and so pays for all of it. Any other later fragment is
//! charged to the first one's rules as it comes.

use crate::{
    abi::{
        features::Features,
        policy::Policy,
        verdict::{Reason, RuleId, Verdict},
    },
    algorithms::fragments::Progress,
    base::verifier::{rare, reloaded},
    env::{Env, FrameSubprograms, Subprograms},
    net::{
        frame::Frame,
        packet::{Amount, Packet, Part, Selector, Tunnel},
    },
};

/// Gives the verdict on its first fragment, if the packet is a later one and that is known.
#[inline(always)]
pub fn run<E: FrameSubprograms<F>, F>(env: &E, frame: &F, policy: Policy, packet: &mut Packet) -> Option<Verdict> {
    if E::IS_TEMPLATE || packet.part == Part::WHOLE || !env.has(Features::FRAGMENTS) {
        return None;
    }
    rare();
    env.find_datagram(frame, policy, packet)
}

/// Gives the verdict that stands, and notes it for the datagram's other fragments.
#[inline(always)]
pub fn conclude<E: Subprograms>(env: &E, policy: Policy, packet: &Packet, verdict: Verdict) -> Verdict {
    if E::IS_TEMPLATE || packet.part == Part::WHOLE || !env.has(Features::FRAGMENTS) {
        return verdict;
    }
    rare();
    if env.note_fragment(policy, packet, verdict) { verdict } else { Verdict::of(Reason::OrphanFragment) }
}

/// Does the work of [`run`], and sets what the fragment is charged.
#[inline(always)]
pub fn find_datagram(env: &impl Env, frame: &impl Frame, policy: Policy, packet: &mut Packet) -> Option<Verdict> {
    let fragments = env.fragments()?;
    if packet.part == Part::FIRST {
        packet.fragment.charges[0] = packet.declared_amount(frame).unwrap_or(Amount(0));
    }
    let datagram = fragments.find(fragments.hash(reloaded(packet)), env.coarse_now());
    if packet.part == Part::FIRST {
        let early = datagram.map_or(Amount(0), |datagram| datagram.early());
        let seen = early.plus(packet.amount());
        let whole = seen.plus(packet.fragment.charges[0].saturating_sub(seen));
        packet.fragment.charges = [whole, whole.saturating_sub(early)];
        packet.fragment.is_incomplete = datagram.is_some_and(|datagram| datagram.is(Progress::Incomplete)).into();
        return None;
    }

    let datagram = datagram.filter(|datagram| datagram.is(Progress::Judged))?;
    let (own, paid, ports) = (packet.amount(), datagram.amount(), datagram.ports.get());
    datagram.advance(Progress::Judged, paid.saturating_sub(own));
    packet.fragment.charges = [own.saturating_sub(paid); 2];
    (packet.part, packet.selector, packet.source_port) =
        (Part::FOLLOWING, Selector(ports as u32), (ports >> 32) as u16);
    let verdict = Verdict::from_word(datagram.verdict.get())?;
    // After a change, the first one's rules may be gone.
    if datagram.policy.get() != policy.generation() {
        return Some(Verdict::of(verdict.reason));
    }
    (packet.fragment.rules, packet.matched) = (datagram.rules.get(), datagram.matched.get());
    Some(verdict)
}

/// Does the work of [`conclude`], and says whether the verdict stands.
#[inline(always)]
pub fn note_fragment(env: &impl Env, policy: Policy, packet: &Packet, verdict: Verdict) -> bool {
    let stands = note(env, policy, packet, verdict);
    if let Some(id) = verdict.rule().filter(|_| !stands) {
        env.rule_counters(id, |counters| counters.passed.record(packet));
    }
    stands
}

#[inline(always)]
fn note(env: &impl Env, policy: Policy, packet: &Packet, verdict: Verdict) -> bool {
    let (Some(fragments), now, passes) = (env.fragments(), env.coarse_now(), verdict.reason.passes()) else {
        return true;
    };
    match packet.part {
        Part::FIRST => {}
        Part::LATER if verdict.reason != Reason::Allowed => {
            return fragments.admit_early(packet, passes, now) || !passes;
        }
        _ => return true,
    }
    let datagram = fragments.find_or_insert(fragments.hash(packet), now);
    let seen = datagram.early().plus(packet.amount());
    let stands = !passes || packet.fragment.is_incomplete == 0;
    let (later, rules) = match verdict.reason {
        _ if !stands => (Verdict::of(Reason::OrphanFragment), 0),
        // The later fragments of a tunnel's packet have only the peer's address to be charged to.
        _ if passes && packet.delivery.tunnel == Tunnel::FRAGMENTED => (Verdict::of(verdict.reason), 0),
        _ if passes => (Verdict::of(verdict.reason), packet.fragment.rules),
        Reason::Rejected | Reason::Challenged => {
            (Verdict::by(verdict.rule().unwrap_or(RuleId::NONE), Reason::Limited), 0)
        }
        _ => (verdict, 0),
    };
    datagram.verdict.set(later.word());
    datagram.rules.set(rules);
    datagram.matched.set(packet.matched);
    datagram.ports.set(u64::from(packet.source_port) << 32 | u64::from(packet.selector.0));
    datagram.policy.set(policy.generation());
    if passes {
        fragments.redeem(reloaded(packet), datagram, now);
    }
    datagram.advance(Progress::Judged, packet.fragment.charges[0].saturating_sub(seen));
    stands
}
