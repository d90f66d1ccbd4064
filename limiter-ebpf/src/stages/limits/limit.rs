//! One rule: what it counts by, and how a packet is charged to it.

use bytemuck::{Pod, Zeroable};

use super::fleet::Fleet;
use crate::{
    Env,
    abi::{
        counters::{self, Lease, RuleId},
        settings::Flag,
    },
    algorithms::{
        fair_share::{Shed, SourceStats, Visit},
        gcra,
        meter::{Demand, Meter},
        share::Share,
        warmup::Warmup,
    },
    base::{
        time::{Clock, Nanos},
        word::Word,
    },
    collections::{
        quick,
        table::{EvictionScore, InsertOutcome, ROOMY_SETS, Slot},
    },
    net::{
        address::{ByKind, Prefix, Secret},
        packet::Packet,
    },
    stages::services::Service,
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
    pub evict_below: u64,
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
    pub stats_prefix: ByKind<Prefix>,
    pub offender: ByKind<Prefix>,
    /// Counts each offender's refusals.
    pub strikes: Meter,
    /// A service has this, and nothing else.
    pub service: Service,
}

/// Uses up the packet's worth of a rule, or says that it does not fit.
#[inline(always)]
pub fn charge(env: &impl Env, packet: &Packet, id: RuleId, share: Share) -> bool {
    env.rule(id).and_then(|rule| rule.charge(env, id, packet, share, rule.clock.read(env))) != Some(false)
}

/// Gives back what [`charge`] took, since a later rule has refused the packet.
#[inline(always)]
pub fn refund(env: &impl Env, packet: &Packet, id: RuleId, share: Share) -> Option<()> {
    env.rule(id).and_then(|rule| rule.refund(env, packet, share, rule.clock.read(env)))
}

impl Rule {
    #[inline(always)]
    pub fn amount(&self, packet: &Packet) -> u64 {
        if self.bytes.on() { packet.length.into() } else { 1 }
    }

    #[inline(always)]
    pub fn key(&self, env: &impl Env, packet: &Packet) -> u64 {
        self.meter.table.key(self.digest(env, packet, &self.meter.table.secret))
    }

    #[inline(always)]
    pub fn digest(&self, env: &impl Env, packet: &Packet, secret: &Secret) -> u64 {
        let source = self.source[packet.source_kind.index()].digest(packet.source, secret);
        if !env.settings().wide_keys.on() || !self.wide.on() {
            return source;
        }
        let destination = self.destination[packet.family.index()].digest(packet.destination, secret);
        let port = u32::from(packet.selector.port()) & self.port_mask;
        secret.chain(secret.chain(source, destination), port.into())
    }

    /// The part of `share` that the rule is warm enough for, once `amount` has arrived.
    #[inline(always)]
    pub fn warmed(&self, env: &impl Env, share: Share, now: Nanos, amount: u64) -> Share {
        let warmth = self.warmup.feed(env, self.first_line, now, amount);
        if env.settings().fleet.on() { share.of(warmth) } else { warmth }
    }

    /// [`charge`] for a bucket with no shedding or warm-up. Also gives the number of evictions, for the caller
    /// to count.
    #[inline(always)]
    pub fn charge_plain(&self, env: &impl Env, packet: &Packet) -> Option<(bool, u64)> {
        let Meter { table, bucket, .. } = &self.meter;
        let now = self.clock.read(env);
        let key = self.key(env, packet);
        let primary = table.primary(env, key)?;
        let (now, cost) = (bucket.score(now).now, self.amount(packet).wrapping_mul(bucket.cost));
        let slot = match if table.sets < ROOMY_SETS { primary.lookup_in_crowd(key) } else { primary.lookup(key) } {
            Some(slot) => slot,
            None => match quick::admit(primary, key, now, cost, self.evict_below) {
                Some(evicted) => return Some((true, evicted)),
                None => env.insert_or_evict(table, key, &bucket.score_at(now)).slot(env)?,
            },
        };
        let fits = bucket.take(slot.state, now, cost);
        if !fits {
            slot.note_refusal();
        }
        Some((fits, (slot.outcome == InsertOutcome::Displacing).into()))
    }

    /// Whether a bucket with no warm-up or share would admit the packet, and is not overloaded. It changes nothing.
    #[inline(always)]
    pub fn has_room(&self, env: &impl Env, packet: &Packet) -> Option<bool> {
        let Meter { table, bucket, .. } = &self.meter;
        let Some(slot) = table.get(env, self.key(env, packet)) else { return Some(true) };
        let (slot, now) = (slot.merged(env, table)?, self.clock.read(env));
        let debt = bucket.debt(slot.state.get(), bucket.score(now).now);
        let fits = debt == 0 || debt + self.amount(packet).wrapping_mul(bucket.cost) <= bucket.capacity;
        Some(fits && self.overload(env, &slot, now)? == 0)
    }

    /// The level of a slot's pacer, which is zero unless it is shedding.
    #[inline(always)]
    pub fn overload(&self, env: &impl Env, slot: &Slot, now: Nanos) -> Option<u64> {
        if !slot.was_refused() || !self.shed.is_on(env) {
            return Some(0);
        }
        Some(self.shed.pacer.debt(self.pacer(env, slot)?.get(), self.shed.pacer.score(now).now))
    }

    /// What a fair limit knows of the packet's source.
    #[inline(always)]
    pub fn visit<'a>(
        &self,
        env: &'a impl Env,
        packet: &Packet,
        now: Nanos,
        overloaded: bool,
    ) -> Option<Option<Visit<'a>>> {
        if !self.shed.is_fair(env) {
            return Some(None);
        }
        let source_stats = &self.shed.source_stats;
        let key =
            source_stats.key(self.stats_prefix[packet.source_kind.index()].digest(packet.source, &source_stats.secret));
        let primary = source_stats.primary(env, key)?;
        let state = match primary.lookup(key).or_else(|| primary.insert(key, &SourceStats::score(now))) {
            Some(slot) => slot.merged(env, source_stats)?.state,
            None => env.insert_or_evict(source_stats, key, &SourceStats::score(now)).slot(env)?.state,
        };
        Some(Some(Visit { state, stats: SourceStats::recall(state.get(), SourceStats::score(now), overloaded) }))
    }

    /// Whether an overloaded limit lets the packet by.
    #[inline(always)]
    pub fn spares(&self, env: &impl Env, id: RuleId, visit: Option<Visit>, level: u64, demand: Demand) -> bool {
        let reserve = match visit {
            Some(visit) => self.shed.fair_reserve(visit.stats),
            None => self.shed.random_reserve(self.random(env, id)),
        };
        level + reserve + demand.cost(&self.shed.pacer) <= self.shed.pacer.capacity
    }

    #[inline(always)]
    fn charge(&self, env: &impl Env, id: RuleId, packet: &Packet, share: Share, now: Nanos) -> Option<bool> {
        let (amount, table) = (self.amount(packet), &self.meter.table);
        let demand = Demand { amount, share: self.warmed(env, share, now, amount) };
        let slot = if table.sets == 1 {
            table.only(env)?
        } else {
            let key = self.key(env, packet);
            let primary = table.primary(env, key)?;
            match primary.lookup(key) {
                Some(slot) => slot.merged(env, table)?,
                None => {
                    let score = EvictionScore { evict_below: self.evict_below, ..self.meter.score(env, now) };
                    // Only a bucket has a debt that is small enough to evict at once.
                    if score.evict_below != 0
                        && let Some(evicted) =
                            quick::admit(primary, key, score.now, demand.cost(&self.meter.bucket), score.evict_below)
                    {
                        return counters::tally(env, id, |tally| tally.evicted += evicted).map(|()| true);
                    }
                    let slot = env.insert_or_evict(table, key, &score).slot(env)?;
                    counters::tally(env, id, |tally| {
                        tally.evicted += u64::from(slot.outcome == InsertOutcome::Displacing)
                    });
                    slot
                }
            }
        };

        let level = self.overload(env, &slot, now)?;
        // A key that has only just come has no overload to share out, and most such keys are spoofed.
        let visit = if slot.outcome == InsertOutcome::Known { self.visit(env, packet, now, level != 0)? } else { None };
        let mut fits = level == 0 || self.spares(env, id, visit, level, demand);
        if fits {
            let time = self.meter.score(env, now).now;
            fits = self.take_leased(env, id, &slot, time, demand) || self.meter.take(env, &slot, time, demand);
            let pacer = &self.shed.pacer;
            if !fits {
                slot.note_refusal();
                if self.shed.is_on(env) {
                    self.pacer(env, &slot)?.set(pacer.score(now).now.wrapping_add(pacer.capacity));
                }
            } else if level != 0 {
                self.pacer(env, &slot)?.add(demand.cost(pacer));
            }
        }

        if let Some(Visit { state, stats }) = visit {
            let load = || demand.share.dearer(amount.wrapping_mul(self.shed.weight) >> 8);
            if !fits {
                stats.refused()
            } else if level != 0 {
                stats.loaded(load())
            } else {
                stats
            }
            .store(state);
        }
        Some(fits)
    }

    #[inline(always)]
    fn refund(&self, env: &impl Env, packet: &Packet, share: Share, now: Nanos) -> Option<()> {
        let demand = Demand { amount: self.amount(packet), share: self.warmed(env, share, now, 0) };
        let table = &self.meter.table;
        let slot = table.get(env, self.key(env, packet))?.merged(env, table)?;
        self.meter.refund(env, &slot, now, demand);
        if self.shed.is_on(env) && slot.was_refused() {
            gcra::refund(self.pacer(env, &slot)?, demand.cost(&self.shed.pacer));
        }
        Some(())
    }

    /// The last of the slot's side words.
    #[inline(always)]
    fn pacer<'a>(&self, env: &'a impl Env, slot: &Slot) -> Option<&'a Word> {
        env.word(self.meter.table.side_of(slot.index).wrapping_add(self.meter.window.ring))
    }

    /// A number that differs for each packet and that no sender can foresee.
    #[inline(always)]
    fn random(&self, env: &impl Env, id: RuleId) -> u64 {
        let seen = counters::tally(env, id, |tally| tally.passed.packets + tally.limited.packets);
        let secret = &self.meter.table.secret;
        secret.hash(secret.chain(seen.unwrap_or(0), 0))
    }

    /// Pays from this CPU's lease, which is renewed only from a bucket that is at least half full.
    #[inline(always)]
    fn take_leased(&self, env: &impl Env, id: RuleId, slot: &Slot, now: u64, demand: Demand) -> bool {
        if !env.settings().leases.on() || self.lease == 0 {
            return false;
        }
        let (bucket, lender) = (&self.meter.bucket, self.meter.table.key(0));
        let cost = demand.cost(bucket);
        let paid = counters::tally(env, id, |tally| {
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
