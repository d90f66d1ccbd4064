//! Charges a packet to every rule that it matches, or to none.
//!
//! The daemon puts narrow rules first, so a flooder that its own limit refuses never touches a total.

mod charge;
mod departure;
mod fleet_share;
mod limit;
mod shed;
mod tables;

use core::convert::Infallible;

use self::fleet_share::share;
pub use self::{
    departure::{Departure, departure},
    fleet_share::fleet_share,
    limit::RuleView,
    shed::shed_early,
    tables::{migrate, presume_debt},
};
use super::{Flow, in_range};
use crate::{
    abi::{
        classifier::{LinkKind, Step},
        features::Features,
        policy::{MAX_RULES_MATCHED, Policy},
        verdict::{Reason, RuleId, Verdict},
    },
    base::{
        hints::Hint,
        verifier::{counter, rare},
    },
    env::Subprograms,
    net::packet::Packet,
};

/// Readies the packet's slot in each rule whose table is being replaced, or has overflowed.
#[inline(always)]
pub fn prepare<E: Subprograms>(env: &E, policy: Policy, packet: &Packet, mut step: Step) {
    let is_migrating = !E::IS_TEMPLATE && policy.is_migrating();
    if !is_migrating && !env.has(Features::OVERFLOW) {
        return;
    }
    rare();
    for _ in counter(0, env.settings().most_rules.min(MAX_RULES_MATCHED)) {
        let Some(id) = step.rule() else { break };
        if is_migrating {
            env.migrate(packet, id);
        }
        if env.has(Features::OVERFLOW) {
            env.presume_debt(packet, id);
        }
        step = step.next(env, packet).unwrap_or(Step::END);
    }
}

/// Charges a later fragment to the rules of its first one, whose verdict it then has.
#[inline(always)]
pub fn follow(env: &impl Subprograms, policy: Policy, packet: &Packet, first: Verdict) -> Flow<Infallible> {
    let mut step = Step(packet.fragment.rules);
    prepare(env, policy, packet, step);
    for _ in counter(0, env.settings().most_rules.min(MAX_RULES_MATCHED)) {
        let Some(id) = step.rule() else { break };
        if in_range(env.overdraw(packet, id, in_range(share(env, packet, id, true))?))? {
            env.rule_counters(id, |counters| counters.passed.record(packet));
        } else if in_range(RuleView::new(env, id))?.has(Features::OBSERVE) {
            env.rule_counters(id, |counters| counters.limited.record(packet));
        } else {
            return Flow::Break(Verdict::by(id, Reason::Limited));
        }
        step = step.next(env, packet).unwrap_or(Step::END);
    }
    Flow::Break(first)
}

#[inline(always)]
pub fn run<E: Subprograms>(env: &E, packet: &Packet, first: Step) -> Flow<Infallible> {
    let Some(id) = first.rule() else { return Flow::Break(Verdict::of(Reason::Unmatched)) };
    let refuser = 'charge: {
        if env.has(Features::DROP_ALL) && first.is(LinkKind::Drop) {
            break 'charge id;
        }
        if env.has(Features::CHAINS) && !first.is_last() {
            if env.has(Features::SHEDDING)
                && first.is_before_total()
                && let Some(total) = env.shed_early(packet, first)
            {
                break 'charge total;
            }
            break 'charge charge_all(env, packet, first)?;
        }
        if in_range(charge(env, packet, id))? {
            return Flow::Break(Verdict::by(id, Reason::WithinLimits));
        }
        if observes(env, packet, id) {
            return Flow::Break(Verdict::of(Reason::WithinLimits));
        }
        id
    };
    let has = |feature| env.has(feature) && RuleView::new(env, refuser).is_some_and(|limit| limit.has(feature));
    if has(Features::STRIKES) {
        env.strike(packet, refuser);
    }
    let verdict = Verdict::by(refuser, Reason::Limited);
    if has(Features::CHALLENGE) && (packet.selector.is_udp() || packet.is_unproven_syn()) {
        return Flow::Break(verdict.challenged());
    }
    Flow::Break(verdict.answered(has(Features::RESET) && packet.selector.is_syn()))
}

#[inline(always)]
fn charge(env: &impl Subprograms, packet: &Packet, id: RuleId) -> Option<bool> {
    env.charge(packet, id, share(env, packet, id, true)?)
}

/// Says whether a rule that has no room for the packet only observes, and if so counts that.
#[inline(always)]
fn observes(env: &impl Subprograms, packet: &Packet, id: RuleId) -> bool {
    let limit = env.has(Features::OBSERVE).then(|| RuleView::new(env, id)).flatten();
    let Some(limit) = limit.filter(|limit| limit.has(Features::OBSERVE)) else { return false };
    env.rule_counters(id, |counters| counters.limited.record(packet));
    if limit.has(Features::STRIKES) {
        env.strike(packet, id);
    }
    true
}

/// Charges a list of rules, and passes the packet or goes on with the rule that refuses it. Everything but that refusal
/// is counted here.
#[inline(always)]
fn charge_all<E: Subprograms>(env: &E, packet: &Packet, first: Step) -> Flow<RuleId> {
    let most = env.settings().most_rules.min(MAX_RULES_MATCHED);
    // This has a bit for each rule in the list that has taken the packet's worth.
    let (mut charged, mut refuser, mut step) = (0, u64::MAX, first);
    if E::IS_TEMPLATE {
        tables::prefetch(env, packet, first);
    }
    for position in counter(0, most) {
        let id = in_range(step.rule())?;
        E::hint(Hint::Rule, id.0.into());
        if in_range(charge(env, packet, id))? {
            // If it tracked the bits, the verifier would follow what comes next once for each of their values.
            charged = E::merged(charged | 1 << position);
        } else if !observes(env, packet, id) {
            refuser = id.0.into();
            break;
        }
        E::hint(Hint::Rule, Hint::ANY);
        let Some(next) = step.next(env, packet) else { break };
        step = next;
    }

    let refuser = u32::try_from(E::merged(refuser)).ok().map(RuleId);
    let mut step = first;
    for _ in counter(0, most) {
        let Some(id) = step.rule().filter(|_| charged != 0) else { break };
        if charged & 1 != 0 {
            match refuser {
                None => _ = env.rule_counters(id, |counters| counters.passed.record(packet)),
                Some(_) => env.refund(packet, id, in_range(share(env, packet, id, false))?),
            }
        }
        let Some(next) = step.next(env, packet) else { break };
        (step, charged) = (next, charged >> 1);
    }
    refuser.map_or(Flow::Break(Verdict::of(Reason::WithinLimits)), Flow::Continue)
}
