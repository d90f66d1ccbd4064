//! A packet's path, from frame to verdict.

use crate::{
    Env,
    abi::{
        counters::{self, Reason, RuleId},
        policy::{Policy, TrieId},
    },
    algorithms::gcra::Bucket,
    base::{time::Nanos, word::turns},
    net::{frame::Frame, packet::Packet, parse, reset},
    stages::{
        classify::Step,
        exemptions,
        limits::{self, limit::Action},
        lists::Listing,
        services::{self, MAX_SERVICES},
    },
};

/// "Packet too big" errors a second that pass without meeting a rule. Any more are ordinary ICMP.
pub const TOO_BIG_PER_SECOND: u64 = 100;
const TOO_BIG: Bucket = Bucket::every(Nanos::SECOND / TOO_BIG_PER_SECOND, TOO_BIG_PER_SECOND);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdict {
    /// For [`Reason::Rejected`], the frame now holds the reset to send back.
    pub reason: Reason,
    pub refuser: Option<RuleId>,
}

/// Decides what happens to a frame, and counts it.
#[inline(always)]
pub fn judge<M: Env>(env: &M, frame: &mut impl Frame) -> Verdict {
    let mut packet;
    if let Some(plain) = parse::plain(frame) {
        packet = plain;
    } else {
        let mut apart = Packet::blank();
        packet = apart;
        // A packet whose address is taken cannot stay in registers. Only the lean path would leave it there.
        let parsed = if M::IS_LEAN { &mut apart } else { &mut packet };
        if let Err(reason) = frame.parse(parsed) {
            return offer(env, frame, parsed, settle(env, reason, parsed));
        }
        if M::IS_LEAN {
            packet = apart.by_fields();
        }
    }
    let verdict = decide(env, frame, &packet).unwrap_or(Verdict { reason: Reason::Unmatched, refuser: None });
    // A refusal is offered earlier, before a reset can overwrite the frame.
    if verdict.refuser.is_none() { offer(env, frame, &packet, verdict) } else { verdict }
}

#[inline(always)]
fn offer(env: &impl Env, frame: &impl Frame, packet: &Packet, verdict: Verdict) -> Verdict {
    if env.settings().sampling.on() {
        frame.sample(packet, verdict);
    }
    verdict
}

/// `None` only for an index that is out of range.
#[inline(always)]
fn decide(env: &impl Env, frame: &mut impl Frame, packet: &Packet) -> Option<Verdict> {
    let policy = Policy::current(env)?;
    let step = policy.first_step(env, packet)?;

    let listing = Listing::of(env, policy, packet)?;
    if listing.has(Listing::ALLOW) {
        return Some(settle(env, Reason::Allowed, packet));
    }
    let forced = listing.has(Listing::FORCED_BLOCK);
    let deliberate = forced || listing.has(Listing::BLOCK);
    let blocked = deliberate || listing.has(Listing::FILE_BLOCK);
    let denied = (blocked || env.settings().bans.covers(env, packet, step))
        && (forced || policy.find(env, TrieId::Protected, packet, &packet.source)? == 0);
    if step.is_too_big() && !(denied && deliberate) && TOO_BIG.admit(&env.shared()?.too_big, env.coarse_now()) {
        return Some(settle(env, Reason::PacketTooBig, packet));
    }
    if denied && (deliberate || !exemptions::is_from_link(packet)) {
        return Some(settle(env, if blocked { Reason::Blocked } else { Reason::Banned }, packet));
    }

    let management = step.management();
    let mut step = step.narrow(env, policy, packet)?;
    for _ in turns(0, env.settings().services.min(MAX_SERVICES)) {
        let Some(id) = step.rule().filter(|_| step.is_service()) else { break };
        if let Some(reason) = services::refusal(env, frame, packet, id, management) {
            return Some(refuse(env, frame, packet, id, reason, packet.selector.is_tcp()));
        }
        step = step.next(env).unwrap_or(Step::END);
    }
    let Some(id) = step.rule() else { return Some(settle(env, Reason::Unmatched, packet)) };
    if env.settings().shedding.on()
        && step.is_before_total()
        && let Some(id) = env.shed_early(packet, step)
    {
        return limit(env, frame, packet, id);
    }
    if step.is_plain() {
        let (fits, evicted) = env.rule(id)?.charge_plain(env, packet)?;
        if fits && step.is_last() {
            env.counters(id.page(), |page| {
                page.tally(id).passed.record(packet.length);
                page.tally(id).evicted += evicted;
                page.reason(Reason::WithinLimits).record(packet.length);
            });
            return Some(Verdict { reason: Reason::WithinLimits, refuser: None });
        }
        if evicted != 0 {
            counters::tally(env, id, |tally| tally.evicted += evicted);
        }
        if !fits {
            return limit(env, frame, packet, id);
        }
    }
    if env.settings().chains.on()
        && let Some(id) = limits::charge(env, packet, step)
    {
        return limit(env, frame, packet, id);
    }
    Some(settle(env, Reason::WithinLimits, packet))
}

#[inline(always)]
fn settle(env: &impl Env, reason: Reason, packet: &Packet) -> Verdict {
    env.counters(0, |page| page.reason(reason).record(packet.length));
    Verdict { reason, refuser: None }
}

#[inline(always)]
fn limit(env: &impl Env, frame: &mut impl Frame, packet: &Packet, id: RuleId) -> Option<Verdict> {
    let settings = env.settings();
    if settings.strikes.on() && env.rule(id)?.bans.on() {
        env.strike(packet, id);
    }
    let rejects = settings.resets.on() && env.rule(id)?.action == Action::REJECT && packet.selector.is_syn();
    Some(refuse(env, frame, packet, id, Reason::Limited, rejects))
}

/// A service's refusal is counted under its cause, whether or not a reset answers it.
#[inline(always)]
fn refuse(
    env: &impl Env,
    frame: &mut impl Frame,
    packet: &Packet,
    id: RuleId,
    cause: Reason,
    rejects: bool,
) -> Verdict {
    let rejects = env.settings().resets.on() && rejects && reset::has_budget(env);
    let reason = |rejected| if rejected && cause == Reason::Limited { Reason::Rejected } else { cause };
    offer(env, frame, packet, Verdict { reason: reason(rejects), refuser: Some(id) });
    let rejected = rejects && frame.answer(env);
    env.counters(id.page(), |page| {
        page.tally(id).limited.record(packet.length);
        page.reason(reason(rejected)).record(packet.length);
    });
    Verdict { reason: if rejected { Reason::Rejected } else { cause }, refuser: Some(id) }
}
