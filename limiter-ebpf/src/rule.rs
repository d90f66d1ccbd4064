//! One rule: what it counts by, and how a packet is charged to it.

use bytemuck::{Pod, Zeroable};

use crate::{
    Machine,
    address::{ByKind, Prefix, Secret},
    bucket,
    clock::{Clock, Nanos},
    counters::{self, Lease, RuleId},
    fleet::Fleet,
    meter::{Demand, Meter},
    packet::Packet,
    quick,
    service::Service,
    settings::Flag,
    share::Share,
    shed::{Shed, Visit, Visitor},
    table::{Arrival, Gauge, ROOMY_SETS, Slot},
    warmup::Warmup,
    word::Word,
};

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Action(u32);

impl Action {
    pub const DROP: Self = Self(0);
    pub const REJECT: Self = Self(1);
    pub const OBSERVE: Self = Self(2);
}

/// The fields that a plain rule reads come first. Pairs are by family.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Rule {
    /// The part of the source address that is in the key.
    pub source: ByKind<Prefix>,
    pub clock: Clock,
    pub action: Action,
    pub bytes: Flag,
    pub bans: Flag,
    /// See [`quick::admit`].
    pub forgivable: u64,
    pub meter: Meter,

    /// The key has more than the source.
    pub wide: Flag,
    pub port_mask: u32,
    pub destination: [Prefix; 2],
    /// What a CPU takes from a total in advance, in the bucket's units, so that CPUs seldom write to it.
    pub lease: u64,
    /// The arena's line that holds the rule's warmth and its share of a fleet's total.
    pub first_line: u64,
    pub warmup: Warmup,
    pub fleet: Fleet,
    pub shed: Shed,
    /// What counts as one source for fair shedding, and for bans.
    pub visitor: ByKind<Prefix>,
    pub offender: ByKind<Prefix>,
    /// Counts each offender's refusals.
    pub strikes: Meter,
    /// A service has this, and nothing else.
    pub service: Service,
}

/// Uses up the packet's worth of a rule, or says that it does not fit.
#[inline(always)]
pub fn charge(machine: &impl Machine, packet: &Packet, id: RuleId, share: Share) -> bool {
    machine.rule(id).and_then(|rule| rule.charge(machine, id, packet, share, rule.clock.read(machine))) != Some(false)
}

/// Gives back what [`charge`] took, since a later rule has refused the packet.
#[inline(always)]
pub fn refund(machine: &impl Machine, packet: &Packet, id: RuleId, share: Share) -> Option<()> {
    machine.rule(id).and_then(|rule| rule.refund(machine, packet, share, rule.clock.read(machine)))
}

impl Rule {
    #[inline(always)]
    pub fn amount(&self, packet: &Packet) -> u64 {
        if self.bytes.on() { packet.length.into() } else { 1 }
    }

    #[inline(always)]
    pub fn key(&self, machine: &impl Machine, packet: &Packet) -> u64 {
        self.meter.table.key(self.digest(machine, packet, &self.meter.table.secret))
    }

    #[inline(always)]
    pub fn digest(&self, machine: &impl Machine, packet: &Packet, secret: &Secret) -> u64 {
        let source = self.source[packet.source_kind.index()].digest(packet.source, secret);
        if !machine.settings().wide_keys.on() || !self.wide.on() {
            return source;
        }
        let destination = self.destination[packet.family.index()].digest(packet.destination, secret);
        let port = u32::from(packet.selector.port()) & self.port_mask;
        secret.chain(secret.chain(source, destination), port.into())
    }

    /// The part of `share` that the rule is warm enough for, once `amount` has arrived.
    #[inline(always)]
    pub fn warmed(&self, machine: &impl Machine, share: Share, now: Nanos, amount: u64) -> Share {
        let warmth = self.warmup.feed(machine, self.first_line, now, amount);
        if machine.settings().fleet.on() { share.of(warmth) } else { warmth }
    }

    /// [`charge`] for a bucket with no shedding or warm-up. Also gives the number of evictions, for the caller
    /// to count.
    #[inline(always)]
    pub fn charge_plain(&self, machine: &impl Machine, packet: &Packet) -> Option<(bool, u64)> {
        let Meter { table, bucket, .. } = &self.meter;
        let now = self.clock.read(machine);
        let key = self.key(machine, packet);
        let near = table.near(machine, key)?;
        let (now, cost) = (bucket.gauge(now).now, self.amount(packet).wrapping_mul(bucket.cost));
        let slot = match if table.sets < ROOMY_SETS { near.holder_in_crowd(key) } else { near.holder(key) } {
            Some(slot) => slot,
            None => match quick::admit(near, key, now, cost, self.forgivable) {
                Some(evicted) => return Some((true, evicted)),
                None => machine.claim(table, key, &bucket.gauge_at(now)).slot(machine)?,
            },
        };
        let fits = bucket.take(slot.state, now, cost);
        if !fits {
            slot.note_refusal();
        }
        Some((fits, (slot.arrival == Arrival::Displacing).into()))
    }

    /// Whether a bucket with no warm-up or share would admit the packet, and is not overloaded. It changes nothing.
    #[inline(always)]
    pub fn has_room(&self, machine: &impl Machine, packet: &Packet) -> Option<bool> {
        let Meter { table, bucket, .. } = &self.meter;
        let Some(slot) = table.get(machine, self.key(machine, packet)) else { return Some(true) };
        let (slot, now) = (slot.merged(machine, table)?, self.clock.read(machine));
        let debt = bucket.debt(slot.state.get(), bucket.gauge(now).now);
        let fits = debt == 0 || debt + self.amount(packet).wrapping_mul(bucket.cost) <= bucket.capacity;
        Some(fits && self.overload(machine, &slot, now)? == 0)
    }

    /// The level of a slot's pacer, which is zero unless it is shedding.
    #[inline(always)]
    pub fn overload(&self, machine: &impl Machine, slot: &Slot, now: Nanos) -> Option<u64> {
        if !slot.was_refused() || !self.shed.is_on(machine) {
            return Some(0);
        }
        Some(self.shed.pacer.debt(self.pacer(machine, slot)?.get(), self.shed.pacer.gauge(now).now))
    }

    /// What a fair limit knows of the packet's source.
    #[inline(always)]
    pub fn visit<'a>(
        &self,
        machine: &'a impl Machine,
        packet: &Packet,
        now: Nanos,
        overloaded: bool,
    ) -> Option<Option<Visit<'a>>> {
        if !self.shed.is_fair(machine) {
            return Some(None);
        }
        let visitors = &self.shed.visitors;
        let key = visitors.key(self.visitor[packet.source_kind.index()].digest(packet.source, &visitors.secret));
        let near = visitors.near(machine, key)?;
        let state = match near.holder(key).or_else(|| near.seize(key, &Visitor::gauge(now))) {
            Some(slot) => slot.merged(machine, visitors)?.state,
            None => machine.claim(visitors, key, &Visitor::gauge(now)).slot(machine)?.state,
        };
        Some(Some(Visit { state, visitor: Visitor::recall(state.get(), Visitor::gauge(now), overloaded) }))
    }

    /// Whether an overloaded limit lets the packet by.
    #[inline(always)]
    pub fn spares(&self, machine: &impl Machine, id: RuleId, visit: Option<Visit>, level: u64, demand: Demand) -> bool {
        let reserve = match visit {
            Some(visit) => self.shed.fair_reserve(visit.visitor),
            None => self.shed.random_reserve(self.dice(machine, id)),
        };
        level + reserve + demand.cost(&self.shed.pacer) <= self.shed.pacer.capacity
    }

    #[inline(always)]
    fn charge(&self, machine: &impl Machine, id: RuleId, packet: &Packet, share: Share, now: Nanos) -> Option<bool> {
        let (amount, table) = (self.amount(packet), &self.meter.table);
        let demand = Demand { amount, share: self.warmed(machine, share, now, amount) };
        let slot = if table.sets == 1 {
            table.only(machine)?
        } else {
            let key = self.key(machine, packet);
            let near = table.near(machine, key)?;
            match near.holder(key) {
                Some(slot) => slot.merged(machine, table)?,
                None => {
                    let gauge = Gauge { forgivable: self.forgivable, ..self.meter.gauge(machine, now) };
                    // Only a bucket has a forgivable debt.
                    if gauge.forgivable != 0
                        && let Some(evicted) =
                            quick::admit(near, key, gauge.now, demand.cost(&self.meter.bucket), gauge.forgivable)
                    {
                        return counters::tally(machine, id, |tally| tally.evicted += evicted).map(|()| true);
                    }
                    let slot = machine.claim(table, key, &gauge).slot(machine)?;
                    counters::tally(machine, id, |tally| {
                        tally.evicted += u64::from(slot.arrival == Arrival::Displacing)
                    });
                    slot
                }
            }
        };

        let level = self.overload(machine, &slot, now)?;
        // A key that has only just come has no overload to share out, and most such keys are forged.
        let visit = if slot.arrival == Arrival::Known { self.visit(machine, packet, now, level != 0)? } else { None };
        let mut fits = level == 0 || self.spares(machine, id, visit, level, demand);
        if fits {
            let time = self.meter.gauge(machine, now).now;
            fits = self.take_leased(machine, id, &slot, time, demand) || self.meter.take(machine, &slot, time, demand);
            let pacer = &self.shed.pacer;
            if !fits {
                slot.note_refusal();
                if self.shed.is_on(machine) {
                    self.pacer(machine, &slot)?.set(pacer.gauge(now).now.wrapping_add(pacer.capacity));
                }
            } else if level != 0 {
                self.pacer(machine, &slot)?.add(demand.cost(pacer));
            }
        }

        if let Some(Visit { state, visitor }) = visit {
            let load = || demand.share.dearer(amount.wrapping_mul(self.shed.weight) >> 8);
            if !fits {
                visitor.refused()
            } else if level != 0 {
                visitor.loaded(load())
            } else {
                visitor
            }
            .store(state);
        }
        Some(fits)
    }

    #[inline(always)]
    fn refund(&self, machine: &impl Machine, packet: &Packet, share: Share, now: Nanos) -> Option<()> {
        let demand = Demand { amount: self.amount(packet), share: self.warmed(machine, share, now, 0) };
        let table = &self.meter.table;
        let slot = table.get(machine, self.key(machine, packet))?.merged(machine, table)?;
        self.meter.refund(machine, &slot, now, demand);
        if self.shed.is_on(machine) && slot.was_refused() {
            bucket::refund(self.pacer(machine, &slot)?, demand.cost(&self.shed.pacer));
        }
        Some(())
    }

    /// The last of the slot's side words.
    #[inline(always)]
    fn pacer<'a>(&self, machine: &'a impl Machine, slot: &Slot) -> Option<&'a Word> {
        machine.word(self.meter.table.side_of(slot.index).wrapping_add(self.meter.window.ring))
    }

    /// A number that differs for each packet and that no sender can foresee.
    #[inline(always)]
    fn dice(&self, machine: &impl Machine, id: RuleId) -> u64 {
        let seen = counters::tally(machine, id, |tally| tally.passed.packets + tally.limited.packets);
        let secret = &self.meter.table.secret;
        secret.hash(secret.chain(seen.unwrap_or(0), 0))
    }

    /// Pays from this CPU's lease, which is renewed only from a bucket that is at least half full.
    #[inline(always)]
    fn take_leased(&self, machine: &impl Machine, id: RuleId, slot: &Slot, now: u64, demand: Demand) -> bool {
        if !machine.settings().leases.on() || self.lease == 0 {
            return false;
        }
        let (bucket, lender) = (&self.meter.bucket, self.meter.table.key(0));
        let cost = demand.cost(bucket);
        let paid = counters::tally(machine, id, |tally| {
            let mut credit = if tally.lease.lender == lender { tally.lease.credit } else { 0 };
            if credit < cost {
                let roomy = bucket.debt(slot.state.get(), now) + cost <= bucket.capacity / 2;
                if !roomy || !bucket.take(slot.state, now, cost - credit + self.lease) {
                    return false;
                }
                credit = cost + self.lease;
            }
            tally.lease = Lease { lender, credit: credit - cost };
            true
        });
        paid == Some(true)
    }
}
