//! Sizes the tables of a rule, and points the rule at them once they have a place.

use limiter_ebpf::{
    abi::{features::Features, meter::Meter, rule::CompiledRule, state::DemandRecord},
    algorithms::source_stats::SourceStats,
    base::time::Nanos,
    collections::set::WAYS,
};

use super::rule::{SMALL_PACKET, interval};
use crate::{
    config::{Limit, Rule},
    state::{
        layout::{KEY_VERSION, Placement},
        migrate::Move,
        sizes::{LINE_BYTES, Shapes, TableRequest, TableShape, sets_for},
        units::Units,
    },
};

/// A bucket's table has a slot for every source that can be in debt at this many packets a second.
const FLOOD: f64 = 16e6;
/// A window has this many times as many. A key that owes least then stays for eight packets of its limit, on average.
const WINDOW_FACTOR: f64 = 32.0;
const SETS_OF_A_FAST_RULE: u32 = 4096;
const SOURCE_STATS_SETS: u32 = 16384;
/// That is a million sources. A flood from more is like one that never repeats a source.
const MOST_SOURCE_STATS_SETS: u32 = 1 << 18;
const STRIKE_SETS: u32 = 8192;

/// `keys` is what its traffic has been found to bring to each table.
pub fn request(rule: &Rule, compiled: &CompiledRule, memory: u64, keys: [u32; 3]) -> TableRequest {
    let ban = (compiled.strikes.window.cell, compiled.strikes.window.step);
    let meaning = serde_json::to_string(&(&rule.limit, ban, KEY_VERSION)).expect("plain data");
    let counts_demand = rule.limit.fleet && !rule.limit.per.is_total();
    let of_use = [sets_for_any_flood(&rule.limit), MOST_SOURCE_STATS_SETS.into(), u64::MAX];
    TableRequest {
        name: rule.name.clone(),
        meaning,
        units: Some(Units::of(&rule.limit, compiled, KEY_VERSION)),
        shapes: Shapes { tables: wanted_tables(rule, compiled, memory), counts_demand, overflows: false },
        can_shrink: true,
        keys,
        needed: std::array::from_fn(|table| of_use[table].min(sets_for(keys[table]).into()) as u32),
    }
}

/// A window pays no debt off, so it needs more slots than a bucket to forget as little.
fn sets_for_any_flood(limit: &Limit) -> u64 {
    let factor = if limit.algorithm.burst().is_some() { 1.0 } else { WINDOW_FACTOR };
    ((factor * FLOOD * interval(limit.rate) / 1e9) as u64 / u64::from(WAYS)).min(1 << 31).next_power_of_two()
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
    let sets = match () {
        () if limit.is_zero() => 0,
        () if limit.per.is_total() => 1,
        () => sets_for_any_flood(limit).max(scaled(keys * SETS_OF_A_FAST_RULE)),
    };
    [
        shape(sets, limit_words),
        shape(
            if compiled.features.contains(Features::FAIRNESS) { scaled(SOURCE_STATS_SETS) } else { 0 },
            SourceStats::SIDE_WORDS,
        ),
        shape(if rule.ban.is_some() { scaled(STRIKE_SETS) } else { 0 }, strike_words),
    ]
}

/// A table with room for any flood is full only of debts that hardly matter. Two packets of a large burst or window are
/// then not worth a second cache line.
fn evict_below(
    CompiledRule { meter: Meter { bucket, window, .. }, counts_bytes, .. }: &CompiledRule,
    slots: f64,
) -> u64 {
    let amount = if *counts_bytes != 0 { SMALL_PACKET } else { 1 };
    let (packet, capacity, nanos_each) = match window.cell {
        0 => (bucket.cost * amount, bucket.capacity, 2f64.powi(bucket.shift as i32) / f64::from(bucket.scale.max(1))),
        cell => (amount, window.limit, WINDOW_FACTOR * cell as f64 * f64::from(window.span) / window.limit as f64),
    };
    if slots >= FLOOD * packet as f64 * nanos_each / 1e9 && capacity / 32 >= packet { 2 * packet } else { 0 }
}

/// `before` is the place that it brings its state from.
pub fn install(place: &Placement, before: Option<&Placement>, rule: &mut CompiledRule) {
    let [limit, source_stats, strikes, demand, overflow] = place.tables();
    let evict_below = evict_below(rule, f64::from(limit.sets * WAYS));

    let any_time = Nanos::default();
    rule.header = place.first;
    rule.meter.table = limit.evicting(rule.meter.score(any_time), evict_below);
    rule.shed.source_stats = source_stats.evicting(SourceStats::score(any_time), SourceStats::EVICT_BELOW);
    rule.strikes.table = strikes.evicting(rule.strikes.score(any_time), 0);
    rule.fleet.demand = demand.evicting(DemandRecord::SCORE, 1);
    rule.overflow = overflow.evicting(rule.meter.score(any_time), 0);
    rule.features.set(Features::OVERFLOW, place.shapes.overflows);
    rule.migration =
        before.and_then(|before| Move::of_limit(before, place)).map(|own| own.migration()).unwrap_or_default();
    rule.service.bulkhead.table = limit;
    let sources = [&mut rule.source, &mut rule.stats_prefix, &mut rule.offender, &mut rule.service.bulkhead.source];
    for prefix in sources.into_iter().flatten().chain(&mut rule.destination) {
        *prefix = prefix.keyed(&limit.secret);
    }
}
