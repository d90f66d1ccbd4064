//! Readies a key's slot before it is charged: while its rule's table is being replaced, has overflowed or is large.

use super::limit::{Demand, RuleView};
use crate::{
    abi::{classifier::Step, features::Features, policy::MAX_RULES_MATCHED, verdict::RuleId},
    algorithms::share::Share,
    base::{
        time::Nanos,
        verifier::{counter, untracked},
    },
    collections::set::InsertOutcome,
    env::Env,
    net::packet::Packet,
};

/// One key in this many is in the sample of a table that overflows. The bits that choose it choose no set.
const SAMPLED: u64 = 256;
const SAMPLE_SHIFT: u32 = 4;
/// What a sampled key shows holds for this long, so that it ends with the flood.
const PRESUMPTION: u64 = Nanos::SECOND;

/// Has the cache misses of a list of rules overlap. An atomic operation would keep each from starting before the last.
#[inline(always)]
pub fn prefetch(env: &impl Env, packet: &Packet, mut step: Step) -> Option<()> {
    for _ in counter(0, MAX_RULES_MATCHED) {
        let limit = RuleView::new(env, step.rule()?)?;
        limit.rule().meter.table.prefetch(env, || limit.key(packet), false);
        limit.rule().shed.source_stats.prefetch(env, || limit.source_key(packet), true);
        step = step.next(env, packet)?;
    }
    Some(())
}

/// Moves the packet's key from the table that the rule had before.
#[inline(always)]
pub fn migrate(env: &impl Env, packet: &Packet, id: RuleId) -> Option<()> {
    let limit = RuleView::new(env, id).filter(|limit| limit.rule().migration.from.table.sets != 0)?;
    let (key, previous) = (untracked(limit.key(packet)), env.previous());
    let table = &limit.rule().migration.from.table;
    let old = table.untracked(previous, table.lookup(previous, key)?)?;
    let then = if limit.rule().migration.fine_clock != 0 { env.fine_now() } else { env.coarse_now() };
    let then = untracked(limit.rule().migration.from.score(then).now);
    let (now, rule) = (untracked(limit.score(limit.now()).now), limit.rule());
    rule.migration.carry(&old, (previous, then), &rule.meter, (env, now))
}

/// Keeps a table that forgets its keys from giving each a fresh allowance whenever it returns.
///
/// A sample of those keys is remembered in a second table. Any other starts with what the latest of the sample owed.
/// So they are held to their limit together. Spoofed sources that do not return owe nothing, and cost a newcomer
/// nothing.
#[inline(always)]
pub fn presume_debt<E: Env>(env: &E, packet: &Packet, id: RuleId) -> Option<()> {
    let limit = RuleView::new(env, id).filter(|limit| limit.has(Features::OVERFLOW))?;
    let (key, time) = (untracked(limit.key(packet)), untracked(limit.score(limit.now()).now));
    let slot = limit.rule().meter.table.lookup_or_insert(env, key, time)?;
    if slot.outcome == InsertOutcome::Known {
        return None;
    }
    limit.count_evictions((slot.outcome == InsertOutcome::Evicted).into())?;
    let header = limit.rule().header(env)?;
    if (key >> SAMPLE_SHIFT).is_multiple_of(SAMPLED) {
        let sample = limit.rule().overflow.lookup_or_insert(env, key, time)?;
        let (meter, demand) =
            (&limit.rule().meter, Demand { amount: limit.rule().amount(packet), share: Share::WHOLE });
        header.presumed_state.set(sample.state.get());
        header.presumed_until.set(env.coarse_now().0.wrapping_add(PRESUMPTION));
        // It has no ring, so a sliding window counts there as a fixed one.
        match limit.has(Features::WINDOW) {
            true => meter.window.take_fixed(sample.state, time, demand.amount),
            false => meter.bucket.take(sample.state, time, demand.cost(&meter.bucket)),
        };
    }
    let is_proven = || env.has(Features::FLOWS) && env.tracker().is_proven(E::reloaded(packet), env.flow_time());
    (env.coarse_now().0 < header.presumed_until.get() && !is_proven())
        .then(|| slot.state.set(header.presumed_state.get()))
}
