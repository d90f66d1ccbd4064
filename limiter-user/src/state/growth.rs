//! Finds how many keys each table needs room for, from a sample of its slots.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Deref,
    time::Duration,
};

use limiter_ebpf::{
    algorithms::source_stats::SourceStats,
    base::{
        time::{Moment, Nanos},
        word::CacheLine,
    },
    collections::{
        set::{EvictionScore, WAYS},
        table::Table,
    },
};

use super::{
    layout::{Layout, Placement},
    totals::{RuleTotals, Totals},
};

/// The tables are reviewed this soon after an eviction.
pub const REVIEW: Duration = Duration::from_millis(100);
/// Keys are spread evenly, so this many slots show a table's load to within about 3%.
const SAMPLE: usize = 1024;
/// A table evicts hardly anything below the first of these loads. Above the second its load tells nothing more.
const CROWDED: f64 = 0.5;
const FULL: f64 = 0.85;
/// A table shrinks once it has had an eighth of its keys for this long.
const QUIET: Duration = Duration::from_secs(120);
/// No table of statistics holds a flood of this many packets a second for long enough to see its sources return.
const HOPELESS: f64 = 2e6;

/// The keys of each rule's first three tables, by its name.
pub type Needs = BTreeMap<String, [u32; 3]>;

#[derive(Default)]
pub struct Growth {
    /// The counters at the last review, and its time.
    before: (Totals, Nanos),
    /// Since when each rule has had a table that is too large.
    oversized: HashMap<String, Nanos>,
}

impl Growth {
    /// Gives the needs to compile the policy for, if they have changed. `memory` is not asked for on an idle host.
    pub fn review<M: Deref<Target: Deref<Target = [CacheLine]>>, E>(
        &mut self,
        layout: &Layout,
        totals: Totals,
        now: Moment,
        memory: impl FnOnce() -> Result<M, E>,
    ) -> Result<Option<Needs>, E> {
        let (before, then) = std::mem::replace(&mut self.before, (totals, now.coarse));
        let recent = |place: &Placement| self.before.0.rule(place.id).since(before.rule(place.id));
        let is_in_use = |(_, place): &(_, &Placement)| recent(place) != RuleTotals::default() || place.keys != [0; 3];
        if !layout.rules.iter().any(|rule| is_in_use(&rule)) {
            return Ok(None);
        }
        let (memory, elapsed) = (memory()?, now.coarse.since(then).max(REVIEW / 10));
        let (mut needs, mut oversized, mut has_changed) = (Needs::new(), HashMap::new(), false);
        for (name, place) in layout.rules.iter().filter(is_in_use) {
            let Some(found) = keys(place, &memory, now, recent(place), elapsed) else { continue };
            let mut keys = place.keys;
            for ((keys, found), shape) in keys.iter_mut().zip(found).zip(place.shapes.tables) {
                if f64::from(found) > CROWDED * f64::from(shape.sets * WAYS) && found / 3 > *keys / 2 {
                    has_changed = true;
                } else if found < *keys / 8 {
                    let since =
                        *oversized.entry(name.clone()).or_insert(*self.oversized.get(name).unwrap_or(&now.coarse));
                    if now.coarse.since(since) >= QUIET {
                        (*keys, has_changed) = (found, true);
                    }
                }
                // This keeps a table that is in use from being taken for an idle one when another grows.
                *keys = found.max(*keys);
            }
            needs.insert(name.clone(), keys);
        }
        self.oversized = oversized;
        Ok(has_changed.then_some(needs))
    }
}

/// Estimates the keys that each of a rule's tables would hold if it had the room.
fn keys(
    place: &Placement,
    memory: &[CacheLine],
    now: Moment,
    recent: RuleTotals,
    elapsed: Duration,
) -> Option<[u32; 3]> {
    let [limit, source_stats, strikes, ..] = place.tables();
    let [meter, counter] = place.meters()?;
    let per_second = |count: u64| count as f64 / elapsed.as_secs_f64();
    let estimate = |table: Table, score: EvictionScore, above: u64, evicted: u64| {
        if table.sets <= 1 {
            return 0;
        }
        let slots = (table.sets * WAYS) as usize;
        let live = table.slots(memory).take(SAMPLE).filter(|slot| score.rank(0, slot.state.get()) > above).count();
        let load = live as f64 / slots.min(SAMPLE) as f64;
        // A full table makes room for two seconds of what it evicts.
        (if load < FULL { load * slots as f64 } else { (3.0 * slots as f64).max(2.0 * per_second(evicted)) }) as u32
    };
    let is_hopeless = per_second(recent.passed.packets + recent.limited.packets) > HOPELESS;
    Some([
        estimate(limit, meter.score(now), 0, recent.evicted),
        estimate(
            source_stats,
            SourceStats::score(now.on(meter.clock)),
            u64::from(is_hopeless) * SourceStats::EVICT_BELOW,
            0,
        ),
        estimate(strikes, counter.score(now), 0, 0),
    ])
}
