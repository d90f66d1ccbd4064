//! Charges a packet to one rule, and takes that back.

use super::limit::{Demand, RuleView};
use crate::base::verifier::{in_order, opaque};
use crate::{
    abi::{counters::Prefetched, features::Features, rule::Meter},
    algorithms::{gcra, share::Share},
    collections::set::{InsertOutcome, Slot},
    env::Env,
    net::packet::Packet,
};

/// A table with fewer sets, as each of hundreds of rules has, is crowded by a thousand keys.
const ROOMY_SETS: u32 = 2048;

impl<E: Env, const COMPILED: u32> RuleView<'_, E, COMPILED> {
    /// Uses up the packet's worth of the rule, or says that it does not fit.
    #[inline(always)]
    pub fn charge(&self, packet: &Packet, share: Share) -> Option<bool> {
        if self.has(Features::DROP_ALL) {
            return Some(false);
        }
        let (env, now, amount) = (self.env, self.now(), self.rule().amount(packet));
        let demand = Demand { amount, share: self.warmed(share, now, amount)? };
        let time = in_order(self.score(now).now);
        let slot = if self.has(Features::TOTAL) {
            self.rule().meter.table.only(env)?
        } else {
            let (key, table) = (opaque(self.key(packet)), &self.rule().meter.table);
            let primary = table.primary(env, key)?;
            let crowded = Self::IS_INLINE && table.sets < ROOMY_SETS;
            match if crowded { primary.lookup_branchless(key) } else { primary.lookup(key) } {
                Some(slot) if Self::IS_INLINE => slot,
                Some(slot) => table.untracked(env, slot)?,
                None => {
                    let Meter { table, bucket, .. } = &self.rule().meter;
                    if !self.has(Features::WINDOW)
                        && let Some(evicted) = primary.insert_charged(key, time, demand.cost(bucket), table.evict_below)
                    {
                        return self.count_evictions(evicted).map(|()| true);
                    }
                    let slot = env.insert_or_evict(table, key, time).slot(env)?;
                    self.count_evictions((slot.outcome == InsertOutcome::Evicted).into())?;
                    slot
                }
            }
        };

        let level = self.overload(&slot, now)?;
        // A key that has only just come has no overload to share out, and most such keys are spoofed.
        let source = if slot.outcome == InsertOutcome::Known { self.source(packet, now, level != 0)? } else { None };
        let mut fits = level == 0 || self.spares(packet, source, level, demand);
        if fits {
            fits = self.take_prefetched(&slot, time, demand) || self.take(&slot, time, demand);
            let rule = self.rule();
            let pacer = &rule.shed.pacer;
            if !fits {
                slot.note_refusal();
                if self.has(Features::SHEDDING) {
                    rule.pacer(env, &slot)?.set(pacer.score(now).now.wrapping_add(pacer.capacity));
                }
            } else if level != 0 {
                rule.pacer(env, &slot)?.add(demand.cost(pacer));
            }
        }

        if let Some(source) = source {
            let load = || demand.share.scale_cost(amount.wrapping_mul(self.rule().shed.weight) >> 8);
            let stats = match fits {
                false => source.stats.refused(),
                true if level != 0 => source.stats.loaded(load()),
                true => source.stats,
            };
            stats.store(source.state);
        }
        Some(fits)
    }

    /// Gives back what [`Self::charge`] took, since a later rule has refused the packet.
    #[inline(always)]
    pub fn refund(&self, packet: &Packet, share: Share) -> Option<()> {
        let (env, rule, now) = (self.env, self.rule(), self.now());
        let demand = Demand { amount: rule.amount(packet), share: self.warmed(share, now, 0)? };
        let table = &rule.meter.table;
        let slot = table.untracked(env, table.lookup(env, self.key(packet))?)?;
        self.give_back(&slot, now, demand);
        if self.has(Features::SHEDDING) && slot.was_refused() {
            gcra::refund(rule.pacer(env, &slot)?, demand.cost(&rule.shed.pacer));
        }
        Some(())
    }

    #[inline(always)]
    fn count_evictions(&self, evicted: u64) -> Option<()> {
        if evicted == 0 { Some(()) } else { self.env.rule_counters(self.id, |counters| counters.evicted += evicted) }
    }

    /// Pays with this CPU's prefetched tokens. It fetches more only from a bucket that is at least half full.
    #[inline(always)]
    fn take_prefetched(&self, slot: &Slot, time: u64, demand: Demand) -> bool {
        if !self.has(Features::PREFETCH) {
            return false;
        }
        let (rule, bucket) = (self.rule(), &self.rule().meter.bucket);
        let (cost, name) = (demand.cost(bucket), rule.meter.table.key(0));
        let paid = self.env.rule_counters(self.id, |counters| {
            let mut credit = if counters.prefetched.bucket == name { counters.prefetched.credit } else { 0 };
            if credit < cost {
                let roomy = bucket.debt(slot.state.get(), time) + cost <= bucket.capacity / 2;
                if !roomy || !bucket.take(slot.state, time, cost - credit + rule.prefetch) {
                    return false;
                }
                credit = cost + rule.prefetch;
            }
            counters.prefetched = Prefetched { bucket: name, credit: credit - cost };
            true
        });
        paid == Some(true)
    }
}
