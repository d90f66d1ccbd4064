//! Applies [`crate::algorithms::fair_share`] to a rule that is overloaded.

use super::limit::{Demand, RuleView};
use crate::{
    abi::{classifier::Step, features::Features, policy::MAX_RULES_MATCHED, verdict::RuleId},
    algorithms::{fair_share::SourceStats, share::Share},
    base::{
        time::Nanos,
        verifier::{counter, reloaded},
        word::Word,
    },
    collections::set::Slot,
    env::Env,
    net::packet::Packet,
};

/// What a fair limit knows of a source, and the word that it is kept in.
#[derive(Clone, Copy, Debug)]
pub struct SourceRecord<'a> {
    pub state: &'a Word,
    pub stats: SourceStats,
}

/// Gives the total at the end of a list, if it is overloaded and sheds a packet that every rule before it has room for.
///
/// That is most of a flood. It spares each of those rules a charge and a refund, and their tables the spoofed keys.
#[inline(always)]
pub fn shed_early(env: &impl Env, packet: &Packet, first: Step) -> Option<RuleId> {
    let most = env.settings().most_rules.min(MAX_RULES_MATCHED);
    let mut last = first;
    for _ in counter(1, most) {
        let Some(next) = last.next(env, packet) else { break };
        last = next;
    }
    let total = RuleView::new(env, last.rule()?)?;
    let now = total.now();
    let level = total.overload(&total.rule().meter.table.only(env)?, now).filter(|&level| level != 0)?;
    let mut step = first;
    for _ in counter(1, most) {
        let Some(next) = step.next(env, packet) else { break };
        if !RuleView::new(env, step.rule()?)?.has_room(packet)? {
            return None;
        }
        step = next;
    }
    let source = total.source(packet, now, true)?;
    if total.spares(packet, source, level, Demand { amount: total.rule().amount(packet), share: Share::WHOLE }) {
        return None;
    }
    source.inspect(|source| source.stats.refused().store(source.state));
    Some(total.id)
}

impl<'a, E: Env, const COMPILED: u32> RuleView<'a, E, COMPILED> {
    /// Says whether a bucket with no warm-up or fleet share would admit the packet. It changes nothing.
    #[inline(always)]
    fn has_room(&self, packet: &Packet) -> Option<bool> {
        let (table, bucket) = (&self.rule().meter.table, &self.rule().meter.bucket);
        let Some(slot) = table.lookup(self.env, self.key(packet)) else { return Some(true) };
        let (slot, now) = (table.untracked(self.env, slot)?, self.now());
        let cost = self.rule().amount(packet).wrapping_mul(bucket.cost);
        Some(bucket.has_room(slot.state, bucket.score(now).now, cost) && self.overload(&slot, now)? == 0)
    }

    /// Gives the level of a slot's pacer, which is zero unless it is shedding.
    #[inline(always)]
    pub(super) fn overload(&self, slot: &Slot, now: Nanos) -> Option<u64> {
        if !self.has(Features::SHEDDING) || !slot.was_refused() {
            return Some(0);
        }
        let pacer = &self.rule().shed.pacer;
        Some(pacer.debt(self.rule().pacer(self.env, slot)?.get(), pacer.score(now).now))
    }

    /// Finds the packet's source, if the limit is fair.
    #[inline(always)]
    pub(super) fn source(&self, packet: &Packet, now: Nanos, overloaded: bool) -> Option<Option<SourceRecord<'a>>> {
        if !self.has(Features::FAIRNESS) {
            return Some(None);
        }
        let (env, table) = (self.env, &self.rule().shed.source_stats);
        let key = table.key(self.rule().stats_prefix[packet.source_kind.index()].digest(packet.source, &table.secret));
        let primary = table.primary(env, key)?;
        let state = match primary
            .lookup(key)
            .or_else(|| primary.insert_lossy(key, &SourceStats::score(now), SourceStats::EVICT_BELOW))
        {
            Some(slot) => table.untracked(env, slot)?.state,
            None => env.insert_or_evict(table, key, SourceStats::score(now).now).slot(env)?.state,
        };
        Some(Some(SourceRecord { state, stats: SourceStats::recall(state.get(), SourceStats::score(now), overloaded) }))
    }

    /// Says whether an overloaded limit lets the packet by.
    #[inline(always)]
    pub(super) fn spares(&self, packet: &Packet, source: Option<SourceRecord>, level: u64, demand: Demand) -> bool {
        let shed = &self.rule().shed;
        let fits = |reserve| level + reserve + demand.cost(&shed.pacer) <= shed.pacer.capacity;
        let Some(SourceRecord { stats, .. }) = source else { return fits(shed.random_reserve(self.random())) };
        let is_proven =
            || self.env.has(Features::FLOWS) && self.env.tracker().is_proven(reloaded(packet), self.env.flow_time());
        fits(shed.fair_reserve(stats, is_proven()))
    }

    /// Gives a number that differs for each packet and that no sender can foresee.
    #[inline(always)]
    fn random(&self) -> u64 {
        let seen = self.env.rule_counters(self.id, |counters| counters.passed.packets + counters.limited.packets);
        let secret = &self.rule().meter.table.secret;
        secret.hash(secret.chain(seen.unwrap_or(0), 0))
    }
}
