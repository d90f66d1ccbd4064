//! Charges a packet to one rule, and takes that back.

use super::{
    limit::{Demand, RuleView},
    shed::Shedding,
};
use crate::{
    abi::{counters::Prefetched, features::Features},
    algorithms::{fair_share::Rank, gcra, share::Share},
    base::verifier::{in_order, opaque},
    collections::{
        set::{InsertOutcome, Slot},
        table::SlotHandle,
    },
    env::Env,
    net::packet::Packet,
};

/// A table with fewer sets, as each of hundreds of rules has, is crowded by a thousand keys.
const ROOMY_SETS: u32 = 2048;

impl<E: Env> RuleView<'_, E> {
    /// Uses up the packet's worth of the rule, or says that it does not fit.
    #[inline(always)]
    pub fn charge(&self, packet: &Packet, share: Share) -> Option<bool> {
        self.charge_as::<false>(packet, share)
    }

    /// Does the same for a fragment whose first one has passed. It is not shed, and fits unless the rule is over its
    /// limit by more than a whole datagram.
    #[inline(always)]
    pub fn overdraw(&self, packet: &Packet, share: Share) -> Option<bool> {
        self.charge_as::<true>(packet, share)
    }

    #[inline(always)]
    fn charge_as<const OVERDRAWS: bool>(&self, packet: &Packet, share: Share) -> Option<bool> {
        if self.has(Features::DEADLINE) && self.env.coarse_now().0 >= self.env.shared().attack_rules_until.get() {
            return Some(true);
        }
        if self.has(Features::DROP_ALL) {
            return Some(false);
        }
        let (env, now, amount) = (self.env, self.now(), self.rule().amount(packet));
        let mut demand = Demand { amount, share: self.warmed(share, now, amount)? };
        if env.has(Features::WARMUP) {
            demand = Demand { amount: E::merged(amount), share: Share::of_parts(E::merged(demand.share.parts())) };
        }
        let time = in_order(self.score(now).now);
        let slot = if self.has(Features::TOTAL) {
            self.rule().meter.table.only(env)?
        } else {
            let (key, table) = (opaque(self.key(packet)), &self.rule().meter.table);
            let primary = table.primary(env, key)?;
            let crowded = E::IS_TEMPLATE && table.sets < ROOMY_SETS;
            match if crowded { primary.lookup_branchless(key) } else { primary.lookup(key) } {
                Some(slot) if E::IS_TEMPLATE && !self.has(Features::SHEDDING) => slot,
                Some(slot) => table.untracked(env, slot)?,
                None => {
                    let table = &self.rule().meter.table;
                    if !OVERDRAWS
                        && let Some(state) = self.first_state(time, demand)
                        && let Some(evicted) = primary.insert_charged(key, &table.score(time), state, table.evict_below)
                    {
                        return self.count_evictions(evicted).map(|()| true);
                    }
                    let slot = env.insert_or_evict(table, key, time).slot(env)?;
                    self.count_evictions((slot.outcome == InsertOutcome::Evicted).into())?;
                    slot
                }
            }
        };

        let overdraft = || if OVERDRAWS { self.rule().largest_datagram() } else { 0 };
        let take = |slot: &Slot, demand| {
            let fits = self.take_prefetched(slot, time, demand) || self.take(slot, time, demand, overdraft());
            if !fits {
                slot.note_refusal();
            }
            fits
        };
        if !self.has(Features::SHEDDING) {
            return Some(take(&slot, demand));
        }

        // The slot and the demand are worked out again at each use, which saves stack.
        let (handle, share) = (SlotHandle::from(Some(slot)), demand.share);
        let slot = || SlotHandle(in_order(handle.0)).slot(env);
        let demand = || Demand { amount: self.rule().amount(E::reloaded(packet)), share };
        let level = in_order(self.overload(&slot()?, now)?);
        let is_calm = in_order(self.is_calm(&slot()?, level, time).into()) != 0;
        // A key that has only just come has no overload to share out, and most such keys are spoofed.
        let is_known = handle.outcome() == InsertOutcome::Known;
        let source = if is_known { self.source(packet, now, is_calm)? } else { SlotHandle::NONE };
        if !OVERDRAWS && self.is_shed_again(source, level) {
            return Some(false);
        }
        let shedding = if level == 0 || OVERDRAWS { Shedding::Spared } else { self.shed(packet, source, level, slot)? };
        let outcome = in_order(match shedding {
            Shedding::Refused(Rank(rank)) => rank,
            _ if take(&slot()?, demand()) => {
                (level != 0).then(|| self.pace(&slot()?, now, demand(), shedding));
                Rank::ADMITTED.0
            }
            _ => {
                let (rule, shed) = (self.rule(), &self.rule().shed);
                // A window frees its room in clumps, which the pacer must not let a flood take at once.
                let level = if self.has(Features::WINDOW) { shed.pacer.capacity } else { shed.raised(level) };
                rule.pacer(env, &slot()?)?.set(shed.pacer.score(now).now.wrapping_add(level));
                Rank::FOREMOST.0
            }
        });
        let (outcome, is_calm) = (E::merged(outcome), E::merged(is_calm.into()) != 0);
        self.note(packet, source, Rank(outcome), is_calm).map(|()| outcome == Rank::ADMITTED.0)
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
    pub(super) fn count_evictions(&self, evicted: u64) -> Option<()> {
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
