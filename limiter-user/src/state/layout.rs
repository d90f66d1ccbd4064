//! Shares out the state map, and keeps an untouched rule where it was.

use std::collections::{BTreeMap, HashSet};

use limiter_ebpf::{
    abi::{
        direct_maps,
        state::{DemandRecord, RuleHeader},
        verdict::RuleId,
    },
    base::word::CacheLine,
    collections::{hash::Secret, set::WAYS, table::Table},
};
use serde::{Deserialize, Serialize};

use super::{totals::RuleTotals, units::Units};
use crate::{config::Problem, types::random};

/// Goes up when a packet is given another key or a state word another form. It is part of each rule's meaning.
pub const KEY_VERSION: u32 = 3;
pub const LINE_BYTES: u64 = size_of::<CacheLine>() as u64;
/// This is room for a few rules to come, since to grow the state map is to copy it.
const FIRST_SIZE: u64 = 9 << 20;
const DEMAND_SETS: u32 = 4096;
const MIN_SETS: u32 = 16;

/// Where each rule's state is. It is pinned beside the state map, so its fields belong to the pinned layout's version.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// The size of the state map.
    pub lines: u32,
    pub rules: BTreeMap<String, Placement>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub id: u32,
    /// What the state means. Under another meaning it is converted, or starts afresh if the keys have changed too.
    pub meaning: String,
    /// A service has none.
    #[serde(default)]
    pub units: Option<Units>,
    pub first: u32,
    /// The shapes of three tables: the limit's, that of source statistics, and that of strikes.
    pub tables: [TableShape; 3],
    /// A table of each key's demand follows those, for the fleet.
    #[serde(default)]
    pub counts_demand: bool,
    pub secret: [u64; 2],
    /// What the counters of this number read when the rule was given it.
    pub baseline: RuleTotals,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableShape {
    pub sets: u32,
    pub side_words: u32,
}

impl TableShape {
    fn lines(self) -> u32 {
        self.sets + (self.sets * WAYS * self.side_words).div_ceil(CacheLine::WORDS)
    }
}

fn with_demand([limit, source_stats, strikes]: [TableShape; 3], counts_demand: bool) -> [TableShape; 4] {
    let sets = if counts_demand { limit.sets.min(DEMAND_SETS) } else { 0 };
    [limit, source_stats, strikes, TableShape { sets, side_words: DemandRecord::SIDE_WORDS }]
}

/// A rule's first line holds its warmth and its share, and a service's its count of connections.
fn lines(tables: [TableShape; 3], counts_demand: bool) -> u32 {
    1 + with_demand(tables, counts_demand).into_iter().map(TableShape::lines).sum::<u32>()
}

impl Placement {
    pub fn lines(&self) -> std::ops::Range<usize> {
        self.first as usize..(self.first + lines(self.tables, self.counts_demand)) as usize
    }

    /// Makes a rule with a warm-up cold.
    pub fn reset_warmup(&self, memory: &[CacheLine]) {
        memory[self.first as usize].view::<RuleHeader>().warmth.reset();
    }

    pub fn tables(&self) -> [Table; 4] {
        let mut next = self.first + 1;
        with_demand(self.tables, self.counts_demand).map(|shape @ TableShape { sets, side_words }| {
            let first = next;
            next += shape.lines();
            let side = (first + sets) * CacheLine::WORDS;
            Table { secret: Secret::new(self.secret), first, sets, side, side_words, ..Table::default() }
        })
    }
}

/// A rule or a service, as the state map sees it.
pub struct TableRequest {
    pub name: String,
    pub meaning: String,
    pub units: Option<Units>,
    /// The tables that it would like.
    pub tables: [TableShape; 3],
    pub counts_demand: bool,
    pub can_shrink: bool,
}

/// Halves the largest tables until all fit in three quarters of the memory. The rest is room for changes.
fn shrink(all: &mut [TableRequest], memory: u64) -> Result<(), Problem> {
    loop {
        let bytes =
            all.iter().map(|request| u64::from(lines(request.tables, request.counts_demand)) * LINE_BYTES).sum::<u64>();
        if bytes <= memory / 4 * 3 {
            return Ok(());
        }
        let shapes = all.iter_mut().filter(|request| request.can_shrink).flat_map(|request| &mut request.tables);
        let shapes: Vec<_> = shapes.collect();
        let most = shapes.iter().map(|shape| shape.sets).max().unwrap_or(0) / 2;
        if most < MIN_SETS {
            let needed = (bytes * 4 / 3).div_ceil(1 << 20);
            let fix = match bytes <= direct_maps::MAX_BYTES / 4 * 3 {
                true => format!("set memory = \"{needed}MiB\" or more"),
                false => {
                    format!("{needed} MiB is more than the kernel can address, so lower their caps on connections")
                }
            };
            return Err(Problem::new(None, format!("the rules and services need more memory; {fix}")));
        }
        shapes.into_iter().for_each(|shape| shape.sets = shape.sets.min(most));
    }
}

/// What must happen to the state map before a new layout is used.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Moves {
    /// The old state map has no room, so there is a new one.
    pub new_map: bool,
    /// The rules that have a new place, and whether they bring their state along.
    pub rules: Vec<(String, bool)>,
}

/// Places `requests`. In a state map that stays, nothing new overlaps anything in `old`, which is still in use.
pub fn plan(mut requests: Vec<TableRequest>, memory: u64, old: &Layout) -> Result<(Layout, Moves), Problem> {
    let memory = memory.min(direct_maps::MAX_BYTES);
    shrink(&mut requests, memory)?;

    // A number that has just been freed is the last to be given out again, as its old rule may still be counting.
    let kept: HashSet<_> = requests.iter().filter_map(|request| Some(old.rules.get(&request.name)?.id)).collect();
    let used: HashSet<_> = old.rules.values().map(|place| place.id).collect();
    let mut free_ids = (0..RuleId::COUNT).filter(|id| !used.contains(id)).chain(used.difference(&kept).copied());

    let mut layout = Layout { lines: old.lines, rules: BTreeMap::new() };
    let mut moves = Moves::default();
    let mut staying = Vec::new();
    for TableRequest { name, meaning, units, tables, counts_demand, .. } in requests {
        let before = old.rules.get(&name);
        let same = before.filter(|before| before.meaning == meaning);
        let id = before.map(|before| before.id).or_else(|| free_ids.next()).expect("no more rules than numbers");
        let keys = |units: &Option<Units>| units.as_ref().map(|units| units.keys.clone());
        let related = same.or(before.filter(|before| units.is_some() && keys(&before.units) == keys(&units)));
        let (first, secret) = related.map_or_else(|| (0, random::secret()), |before| (before.first, before.secret));
        let baseline = before.map(|before| before.baseline).unwrap_or_default();
        layout
            .rules
            .insert(name.clone(), Placement { id, meaning, units, first, tables, counts_demand, secret, baseline });
        let list = if same.is_some_and(|same| same.tables == tables) { &mut staying } else { &mut moves.rules };
        list.push((name, related.is_some()));
    }

    let mut gaps = gaps(old);
    let mut fit = |name: &String| {
        let place = layout.rules.get_mut(name)?;
        let gap = gaps.iter_mut().find(|gap| gap.len() >= place.lines().len())?;
        place.first = gap.start as u32;
        gap.start = place.lines().end;
        Some(())
    };
    let fits = moves.rules.iter().all(|(name, _)| fit(name).is_some());
    if !fits || old.lines == 0 || u64::from(old.lines) * LINE_BYTES > memory {
        moves.new_map = true;
        moves.rules.append(&mut staying);
        layout.pack(memory);
    }
    Ok((layout, moves))
}

fn gaps(layout: &Layout) -> Vec<std::ops::Range<usize>> {
    let mut taken: Vec<_> = layout.rules.values().map(Placement::lines).collect();
    taken.sort_unstable_by_key(|range| range.start);
    let starts = std::iter::once(0).chain(taken.iter().map(|range| range.end));
    let ends = taken.iter().map(|range| range.start).chain([layout.lines as usize]);
    starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty()).collect()
}

impl Layout {
    /// Lays the rules end to end in a new state map, with room to change any one of them.
    fn pack(&mut self, memory: u64) {
        let (mut end, mut largest) = (0, 0);
        for place in self.rules.values_mut() {
            place.first = end;
            end = place.lines().end as u32;
            largest = largest.max(end - place.first);
        }
        let spare = if self.rules.len() > 1 { largest.max(end / 8) } else { 0 };
        self.lines = (u64::from(end + spare).max(FIRST_SIZE / LINE_BYTES)).min(memory / LINE_BYTES) as u32;
    }
}
