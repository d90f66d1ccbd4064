//! Shares out the state map, and keeps an untouched rule where it was.

use std::collections::{BTreeMap, HashSet};

use limiter_ebpf::{
    abi::{state::RuleHeader, verdict::RuleId},
    base::word::CacheLine,
    collections::{hash::Secret, set::WAYS, table::Table},
};
use serde::{Deserialize, Serialize};

use super::{
    sizes::{self, Budget, LINE_BYTES, Shapes, TableRequest, TableShape},
    totals::RuleTotals,
    units::{Timed, Units},
};
use crate::{config::Problem, types::random};

/// Goes up when a packet is given another key or a state word another form. It is part of each rule's meaning.
pub const KEY_VERSION: u32 = 4;
/// This is room for a few rules to come, since to grow the state map is to copy it.
const FIRST_SIZE: u64 = 9 << 20;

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
    #[serde(flatten)]
    pub shapes: Shapes,
    /// How many keys each of its first three tables was last found to need room for.
    #[serde(default)]
    pub keys: [u32; 3],
    pub secret: [u64; 2],
    /// What the counters of this number read when the rule was given it.
    pub baseline: RuleTotals,
}

impl Placement {
    pub fn lines(&self) -> std::ops::Range<usize> {
        self.first as usize..(self.first + self.shapes.lines()) as usize
    }

    /// Gives the size of the limit's table.
    pub fn slots(&self) -> u32 {
        self.shapes.tables[0].sets * WAYS
    }

    /// Makes a rule with a warm-up cold.
    pub fn reset_warmup(&self, memory: &[CacheLine]) {
        memory[self.first as usize].view::<RuleHeader>().warmth.reset();
    }

    /// Gives a rule's limit and its strikes.
    pub fn meters(&self) -> Option<[Timed; 2]> {
        let [limit, _, strikes, ..] = self.tables();
        self.units.as_ref()?.meters([limit, strikes])
    }

    pub fn tables(&self) -> [Table; 5] {
        let mut next = self.first + 1;
        self.shapes.all().map(|shape @ TableShape { sets, side_words }| {
            let first = next;
            next += shape.lines();
            let side = (first + sets) * CacheLine::WORDS;
            Table { secret: Secret::new(self.secret), first, sets, side, side_words, ..Table::default() }
        })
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
pub fn plan(mut requests: Vec<TableRequest>, budget: Budget, old: &Layout) -> Result<(Layout, Moves), Problem> {
    sizes::fit(&mut requests, budget)?;

    // A number that has just been freed is the last to be given out again, as its old rule may still be counting.
    let kept: HashSet<_> = requests.iter().filter_map(|request| Some(old.rules.get(&request.name)?.id)).collect();
    let used: HashSet<_> = old.rules.values().map(|place| place.id).collect();
    let mut free_ids = (0..RuleId::COUNT).filter(|id| !used.contains(id)).chain(used.difference(&kept).copied());

    let mut layout = Layout { lines: old.lines, rules: BTreeMap::new() };
    let mut moves = Moves::default();
    let mut staying = Vec::new();
    for TableRequest { name, meaning, units, shapes, keys, .. } in requests {
        let before = old.rules.get(&name);
        let same = before.filter(|before| before.meaning == meaning);
        let id = before.map(|before| before.id).or_else(|| free_ids.next()).expect("no more rules than numbers");
        let kind = |units: &Option<Units>| units.as_ref().map(|units| units.keys.clone());
        let related = same.or(before.filter(|before| units.is_some() && kind(&before.units) == kind(&units)));
        let (first, secret) = related.map_or_else(|| (0, random::secret()), |before| (before.first, before.secret));
        let baseline = before.map(|before| before.baseline).unwrap_or_default();
        layout.rules.insert(name.clone(), Placement { id, meaning, units, first, shapes, keys, secret, baseline });
        let list = if same.is_some_and(|same| same.shapes == shapes) { &mut staying } else { &mut moves.rules };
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
    let is_too_large = u64::from(old.lines) * LINE_BYTES > budget.most || old.lines > 2 * layout.packed_lines(budget);
    if !fits || old.lines == 0 || is_too_large {
        moves.new_map = true;
        moves.rules.append(&mut staying);
        layout.pack(budget);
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
    /// Gives the size of a state map with room to change any one rule that has not grown.
    fn packed_lines(&self, budget: Budget) -> u32 {
        let sizes = || self.rules.values().map(|place| u64::from(place.shapes.lines()));
        let (all, largest) = (sizes().sum::<u64>(), sizes().max().unwrap_or(0));
        let spare = if self.rules.len() > 1 { largest.max(all / 8).min(budget.at_first / 4 / LINE_BYTES) } else { 0 };
        (all + spare).max(FIRST_SIZE / LINE_BYTES).min(budget.most / LINE_BYTES) as u32
    }

    /// Lays the rules end to end in a new state map.
    fn pack(&mut self, budget: Budget) {
        let mut end = 0;
        for place in self.rules.values_mut() {
            place.first = end;
            end = place.lines().end as u32;
        }
        self.lines = self.packed_lines(budget);
    }
}
