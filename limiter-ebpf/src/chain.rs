//! Charges a packet to every rule that it matches, or to none.

use crate::{
    Machine,
    classify::Step,
    clock::{Clock, Nanos},
    counters::{self, RuleId},
    packet::Packet,
    rule::{Action, Rule},
    word::{blur, turns},
};

/// The most rules that may match one packet.
pub const MAX_DEPTH: u32 = 16;

/// The rule that refused a packet, if any, in a form that a BPF function can return.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome(pub u32);

impl Outcome {
    pub const ADMITTED: Self = Self(u32::MAX);

    #[inline(always)]
    pub fn refuser(self) -> Option<RuleId> {
        (self != Self::ADMITTED).then_some(RuleId(self.0))
    }
}

/// Reads the fine clock at most once for a packet.
struct Clocks {
    fine: Nanos,
}

impl Clocks {
    #[inline(always)]
    fn read(&mut self, machine: &impl Machine, rule: &Rule) -> Nanos {
        if !machine.settings().fine_clock.on() || rule.clock != Clock::FINE {
            return machine.coarse_now();
        }
        if self.fine.0 == 0 {
            self.fine = machine.fine_now();
        }
        self.fine
    }
}

/// Charges the list of rules that starts at `first`, of which the caller has already charged `paid` (0 or 1).
///
/// The daemon puts narrow rules first, so a flooder that its own limit refuses never touches a total. Everything but
/// the refusal itself is counted here.
#[inline(always)]
pub fn charge(machine: &impl Machine, packet: &Packet, first: Step, paid: u32) -> Outcome {
    let depth = machine.settings().depth.min(MAX_DEPTH);
    let mut clocks = Clocks { fine: Nanos(0) };
    let mut outcome = Outcome::ADMITTED;
    // A bit for each place in the list: the rules that took the packet's worth.
    let mut charged = paid;

    let mut step = if paid == 0 { Some(first) } else { first.next(machine) };
    for place in turns(0, depth) {
        let Some((here, id)) = step.and_then(|step| Some((step, step.rule()?))) else { break };
        let Some(rule) = machine.rule(id) else { break };
        if rule.charge(machine, id, packet, clocks.read(machine, rule)) != Some(false) {
            charged |= (1 + paid) << place;
        } else if rule.action == Action::OBSERVE {
            counters::tally(machine, id, |tally| tally.limited.record(packet.length));
            if machine.settings().strikes.on() && rule.bans.on() {
                machine.strike(packet, id);
            }
        } else {
            outcome = Outcome(id.0);
            break;
        }
        step = here.next(machine);
    }

    // Else the verifier would follow this loop once for each value of the bits.
    let mut charged = blur(charged.into());
    let outcome = Outcome(blur(outcome.0.into()) as u32);
    let mut step = first;
    for _ in turns(0, depth) {
        let Some(id) = step.rule().filter(|_| charged != 0) else { break };
        if charged & 1 != 0 {
            if outcome == Outcome::ADMITTED {
                counters::tally(machine, id, |tally| tally.passed.record(packet.length));
            } else if let Some(rule) = machine.rule(id) {
                rule.refund(machine, packet, clocks.read(machine, rule));
            }
        }
        let Some(next) = step.next(machine) else { break };
        (step, charged) = (next, charged >> 1);
    }
    outcome
}
