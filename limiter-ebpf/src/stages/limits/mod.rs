//! Charges a packet to every rule that it matches, or to none.

pub mod fleet;
pub mod limit;

use self::limit::Action;
use super::classify::Step;
use crate::{
    Env,
    abi::counters::{self, RuleId},
    algorithms::{meter::Demand, share::Share},
    base::word::{blur, turns},
    net::packet::Packet,
};

/// The most rules that may match one packet.
pub const MAX_DEPTH: u32 = 16;

/// Charges the list of rules that starts at `first`, and gives the one that refuses. If the first is plain, the
/// caller has charged it already.
///
/// The daemon puts narrow rules first, so a flooder that its own limit refuses never touches a total. Everything but
/// the refusal itself is counted here.
#[inline(always)]
pub fn charge(env: &impl Env, packet: &Packet, first: Step) -> Option<RuleId> {
    let depth = env.settings().depth.min(MAX_DEPTH);
    let share = |id, counts| if env.settings().fleet.on() { env.share(packet, id, counts) } else { Share::WHOLE };
    if first.is_last() && env.rule(first.rule()?)?.action != Action::OBSERVE {
        let id = first.rule()?;
        if !env.charge(packet, id, share(id, true)) {
            return Some(id);
        }
        return counters::tally(env, id, |tally| tally.passed.record(packet.length)).and(None);
    }
    // A bit for each place in the list: the rules that took the packet's worth.
    let paid = blur(first.is_plain().into());
    let (mut charged, mut refuser) = (paid, u64::MAX);

    let mut step = if paid == 0 { first } else { first.next(env)? };
    for place in turns(0, depth) {
        let id = step.rule()?;
        if env.charge(packet, id, share(id, true)) {
            // Else the verifier would follow what comes next once for each value of the bits.
            charged = blur(charged | (1 + paid) << place);
        } else {
            let rule = env.rule(id)?;
            if rule.action != Action::OBSERVE {
                refuser = id.0.into();
                break;
            }
            counters::tally(env, id, |tally| tally.limited.record(packet.length));
            if env.settings().strikes.on() && rule.bans.on() {
                env.strike(packet, id);
            }
        }
        let Some(next) = step.next(env) else { break };
        step = next;
    }

    let refuser = u32::try_from(blur(refuser)).ok().map(RuleId);
    let mut step = first;
    for _ in turns(0, depth) {
        let Some(id) = step.rule().filter(|_| charged != 0) else { break };
        if charged & 1 != 0 {
            match refuser {
                None => _ = counters::tally(env, id, |tally| tally.passed.record(packet.length)),
                Some(_) => env.refund(packet, id, share(id, false)),
            }
        }
        let Some(next) = step.next(env) else { break };
        (step, charged) = (next, charged >> 1);
    }
    refuser
}

/// The total at the end of a list, if it is overloaded and sheds a packet that every rule before it has room for.
///
/// That is most of a flood. It spares each of those rules a charge and a refund, and their tables the spoofed keys.
#[inline(always)]
pub fn shed_early(env: &impl Env, packet: &Packet, first: Step) -> Option<RuleId> {
    let depth = env.settings().depth.min(MAX_DEPTH);
    let mut last = first;
    for _ in turns(1, depth) {
        let Some(next) = last.next(env) else { break };
        last = next;
    }
    let (id, total) = last.rule().and_then(|id| Some((id, env.rule(id)?)))?;
    let now = total.clock.read(env);
    let level = total.overload(env, &total.meter.table.only(env)?, now)?;
    if level == 0 {
        return None;
    }
    let mut step = first;
    for _ in turns(1, depth) {
        let Some(next) = step.next(env) else { break };
        if !env.rule(step.rule()?)?.has_room(env, packet)? {
            return None;
        }
        step = next;
    }
    let demand = Demand { amount: total.amount(packet), share: Share::WHOLE };
    let visit = total.visit(env, packet, now, true)?;
    if total.spares(env, id, visit, level, demand) {
        return None;
    }
    visit.inspect(|visit| visit.stats.refused().store(visit.state));
    Some(id)
}
