//! A packet's path, from frame to verdict.

use crate::{
    Machine,
    bucket::Bucket,
    classify::Step,
    clock::Nanos,
    counters::{Reason, RuleId},
    lists::{self, Listing},
    packet::{self, Frame, Packet, Selector},
    reset,
    rule::Action,
};

/// "Packet too big" errors a second that pass without meeting a rule. Any more are ordinary ICMP.
pub const TOO_BIG_PER_SECOND: u64 = 100;
const TOO_BIG: Bucket = Bucket::every(Nanos::SECOND / TOO_BIG_PER_SECOND, TOO_BIG_PER_SECOND);

/// A frame as the verdict sees it.
pub trait Subject: Frame {
    /// Runs [`reset::answer`] on the frame, and says whether it is now a reset.
    fn answer(&mut self, machine: &impl Machine) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdict {
    /// For [`Reason::Rejected`], the frame now holds the reset to send back.
    pub reason: Reason,
    pub refuser: Option<RuleId>,
}

/// Decides what happens to a frame, and counts it.
#[inline(always)]
pub fn judge(machine: &impl Machine, frame: &mut impl Subject) -> Verdict {
    let packet = match packet::parse(frame) {
        Ok((packet, _)) => packet,
        Err(settled) if settled.length == 0 => return settle(machine, settled.reason, frame.length() as u32),
        Err(settled) => return settle(machine, settled.reason, settled.length),
    };
    let step = Step::first(machine, &packet);
    if let Some(reason) = screen(machine, &packet, step) {
        return settle(machine, reason, packet.length);
    }

    let step = step.narrow(machine, &packet);
    let Some(id) = step.rule() else { return settle(machine, Reason::Unmatched, packet.length) };
    let mut paid = 0;
    if step.is_plain() {
        if machine.rule(id).is_some_and(|rule| !rule.charge_plain(machine, id, &packet)) {
            return refuse(machine, frame, &packet, id);
        }
        if step.is_last() {
            machine.counters(id.page(), |page| {
                page.tally(id).passed.record(packet.length);
                page.reason(Reason::WithinLimits).record(packet.length);
            });
            return Verdict { reason: Reason::WithinLimits, refuser: None };
        }
        paid = 1;
    }
    // A copy, so that only this path keeps the packet in memory.
    if machine.settings().chains.on()
        && let Some(id) = machine.charge_chain(&{ packet }, step, paid).refuser()
    {
        return refuse(machine, frame, &packet, id);
    }
    settle(machine, Reason::WithinLimits, packet.length)
}

/// What comes before the rules: allows, then blocks and bans, then the allowance for path MTU discovery.
#[inline(always)]
fn screen(machine: &impl Machine, packet: &Packet, first: Step) -> Option<Reason> {
    let listing = Listing::of(machine, packet);
    if listing.has(Listing::ALLOW) {
        return Some(Reason::Allowed);
    }
    if listing.has(Listing::FORCED_BLOCK) {
        return Some(Reason::Blocked);
    }
    let blocked = listing.has(Listing::BLOCK);
    if (blocked || machine.settings().bans.covers(machine, packet, first)) && !lists::is_protected(machine, packet) {
        return Some(if blocked { Reason::Blocked } else { Reason::Banned });
    }
    let spared =
        packet.selector >= Selector::TOO_BIG_V4 && TOO_BIG.admit(&machine.shared()?.too_big, machine.coarse_now());
    spared.then_some(Reason::PacketTooBig)
}

#[inline(always)]
fn settle(machine: &impl Machine, reason: Reason, length: u32) -> Verdict {
    machine.counters(0, |page| page.reason(reason).record(length));
    Verdict { reason, refuser: None }
}

#[inline(always)]
fn refuse(machine: &impl Machine, frame: &mut impl Subject, packet: &Packet, id: RuleId) -> Verdict {
    let settings = machine.settings();
    if settings.strikes.on() && machine.rule(id).is_some_and(|rule| rule.bans.on()) {
        machine.strike(&{ *packet }, id);
    }
    let answered = settings.resets.on()
        && packet.selector.is_syn()
        && machine.rule(id).is_some_and(|rule| rule.action == Action::REJECT)
        && reset::has_budget(machine)
        && frame.answer(machine);
    let reason = if answered { Reason::Rejected } else { Reason::Limited };
    machine.counters(id.page(), |page| {
        page.tally(id).limited.record(packet.length);
        page.reason(reason).record(packet.length);
    });
    Verdict { reason, refuser: Some(id) }
}
