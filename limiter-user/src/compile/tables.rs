//! Sizes the tables of a rule, and points the rule at them once they have a place.

use limiter_ebpf::{
    abi::{features::Features, rule::CompiledRule, state::DemandRecord},
    algorithms::fair_share::SourceStats,
    base::time::Nanos,
    collections::set::WAYS,
};

use super::rule::{SMALL_PACKET, interval};
use crate::{
    config::Rule,
    state::{
        layout::{KEY_VERSION, LINE_BYTES, Placement, TableRequest, TableShape},
        units::Units,
    },
};

/// A bucket's table has a slot for every source that can be in debt at this many packets a second.
const FLOOD: f64 = 16e6;
const SETS_OF_A_FAST_RULE: u32 = 4096;
const SOURCE_STATS_SETS: u32 = 16384;
const STRIKE_SETS: u32 = 8192;

pub fn request(rule: &Rule, compiled: &CompiledRule, memory: u64) -> TableRequest {
    let ban = (compiled.strikes.window.cell, compiled.strikes.window.step);
    let meaning = serde_json::to_string(&(&rule.limit, ban, KEY_VERSION)).expect("plain data");
    let counts_demand = rule.limit.fleet && !rule.limit.per.is_total();
    TableRequest {
        name: rule.name.clone(),
        meaning,
        units: Some(Units::of(&rule.limit, compiled, KEY_VERSION)),
        tables: wanted_tables(rule, compiled, memory),
        counts_demand,
        can_shrink: true,
    }
}

/// Gives the tables that a rule would like. No table's slots take more than a sixteenth of the memory, and with their
/// side words no more than a fifth.
fn wanted_tables(rule: &Rule, compiled: &CompiledRule, memory: u64) -> [TableShape; 3] {
    let shape = |sets: u64, side_words: u32| {
        let most = (memory / 16).min(memory / 5 * 2 / u64::from(2 + side_words)) / LINE_BYTES;
        TableShape { sets: if sets == 0 { 0 } else { 1 << (sets.saturating_mul(2) - 1).min(most).ilog2() }, side_words }
    };
    // With more than the usual memory, every table is larger.
    let scaled = |sets: u32| u64::from(sets) * (memory >> 26).max(1);
    let (limit, [limit_words, strike_words]) = (&rule.limit, compiled.side_words());
    // A source has a key for each port or destination that it uses.
    let keys =
        if limit.per.source && (limit.per.port || limit.per.source_port || limit.per.destination) { 4 } else { 1 };
    let sets = match limit.algorithm.burst() {
        _ if limit.is_zero() => 0,
        _ if limit.per.is_total() => 1,
        Some(_) => {
            ((FLOOD * interval(limit.rate) / 1e9) as u64 / u64::from(WAYS)).max(scaled(keys * SETS_OF_A_FAST_RULE))
        }
        None => u64::MAX,
    };
    [
        shape(sets, limit_words),
        shape(if compiled.features.contains(Features::FAIRNESS) { scaled(SOURCE_STATS_SETS) } else { 0 }, 0),
        shape(if rule.ban.is_some() { scaled(STRIKE_SETS) } else { 0 }, strike_words),
    ]
}

pub fn install(place: &Placement, rule: &mut CompiledRule) {
    let [limit, source_stats, strikes, demand] = place.tables();
    // A table with room for any flood is full only of debts that would be paid within a tick or so. Two packets
    // of a large burst are then not worth a second cache line.
    let bucket = &rule.meter.bucket;
    let packet = bucket.cost * if rule.counts_bytes != 0 { SMALL_PACKET } else { 1 };
    let interval = packet as f64 * 2f64.powi(bucket.shift as i32) / f64::from(bucket.scale.max(1));
    let roomy = f64::from(place.tables[0].sets * WAYS) >= FLOOD * interval / 1e9;
    let evict_below = if roomy && bucket.capacity / 32 >= packet { 2 * packet } else { 0 };

    let any_time = Nanos::default();
    rule.header = place.first;
    rule.meter.table = limit.evicting(rule.meter.score(any_time), evict_below);
    rule.shed.source_stats = source_stats.evicting(SourceStats::score(any_time), SourceStats::EVICT_BELOW);
    rule.strikes.table = strikes.evicting(rule.strikes.score(any_time), 0);
    rule.fleet.demand = demand.evicting(DemandRecord::SCORE, 1);
    rule.service.bulkhead.table = limit;
    let sources = [&mut rule.source, &mut rule.stats_prefix, &mut rule.offender, &mut rule.service.bulkhead.source];
    for prefix in sources.into_iter().flatten().chain(&mut rule.destination) {
        *prefix = prefix.keyed(&limit.secret);
    }
}
