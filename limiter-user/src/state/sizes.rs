//! Decides how large each table is, within the memory that all may take.

use limiter_ebpf::{
    abi::{direct_maps, state::DemandRecord},
    base::word::CacheLine,
    collections::set::WAYS,
};
use serde::{Deserialize, Serialize};

use super::units::Units;
use crate::config::Problem;

pub const LINE_BYTES: u64 = size_of::<CacheLine>() as u64;
const DEMAND_SETS: u32 = 4096;
const MIN_SETS: u32 = 16;
/// With no `memory`, this is what the tables are sized for until they need more.
const USUAL_MEMORY: u64 = 64 << 20;

/// The bytes of the state map. Tables take three quarters, and the rest is room for changes.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub at_first: u64,
    pub most: u64,
}

impl Budget {
    /// With no `memory`, tables may grow to a sixteenth of the machine's.
    pub fn new(memory: Option<u64>, machine: u64) -> Self {
        let most = memory.unwrap_or(USUAL_MEMORY.max(machine / 16));
        Self {
            at_first: memory.unwrap_or(USUAL_MEMORY).min(direct_maps::MAX_BYTES),
            most: most.min(direct_maps::MAX_BYTES),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableShape {
    pub sets: u32,
    pub side_words: u32,
}

impl TableShape {
    pub fn lines(self) -> u32 {
        self.sets + (self.sets * WAYS * self.side_words).div_ceil(CacheLine::WORDS)
    }
}

/// The tables of a rule or a service.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shapes {
    /// These are the limit's, that of source statistics, and that of strikes.
    pub tables: [TableShape; 3],
    /// A table of each key's demand follows those, for the fleet.
    #[serde(default)]
    pub counts_demand: bool,
    /// The limit's table is too small, so a sample of the keys that it forgets comes last.
    #[serde(default)]
    pub overflows: bool,
}

impl Shapes {
    pub fn all(self) -> [TableShape; 5] {
        let [limit, source_stats, strikes] = self.tables;
        let demand = u32::from(self.counts_demand) * limit.sets.min(DEMAND_SETS);
        let overflow = u32::from(self.overflows) * (limit.sets / 8).max(MIN_SETS);
        let demand = TableShape { sets: demand, side_words: DemandRecord::SIDE_WORDS };
        [limit, source_stats, strikes, demand, TableShape { sets: overflow, side_words: 0 }]
    }

    /// A rule's first line holds its warmth and its share, and a service's its count of connections.
    pub fn lines(self) -> u32 {
        1 + self.all().into_iter().map(TableShape::lines).sum::<u32>()
    }
}

/// A rule or a service, as the state map sees it.
#[derive(Default)]
pub struct TableRequest {
    pub name: String,
    pub meaning: String,
    pub units: Option<Units>,
    /// The tables that it would like, whatever its traffic.
    pub shapes: Shapes,
    pub can_shrink: bool,
    /// The keys that its traffic brings to each table, and the sets that are of use for those.
    pub keys: [u32; 3],
    pub needed: [u32; 3],
}

/// Gives the sets in which this many keys fill at most two slots in five, and so hardly ever evict each other.
pub fn sets_for(keys: u32) -> u32 {
    (u64::from(keys) * 5 / 2 / u64::from(WAYS)).next_power_of_two() as u32
}

fn bytes(all: &[TableRequest]) -> u64 {
    all.iter().map(|request| u64::from(request.shapes.lines()) * LINE_BYTES).sum()
}

/// Gives each table that can shrink, with the sets that it needs.
fn tables(all: &mut [TableRequest]) -> impl Iterator<Item = (&mut TableShape, u32)> {
    let requests = all.iter_mut().filter(|request| request.can_shrink);
    requests.flat_map(|request| request.shapes.tables.iter_mut().zip(request.needed))
}

/// Halves the largest of the tables that `may` allows, and says whether there was one.
fn halve(all: &mut [TableRequest], may: impl Fn(u32, u32) -> bool) -> bool {
    let chosen: Vec<_> = tables(all).filter(|(shape, needed)| may(shape.sets, *needed)).collect();
    let most = chosen.iter().map(|(shape, _)| shape.sets).max().unwrap_or(0) / 2;
    chosen.into_iter().for_each(|(shape, _)| shape.sets = shape.sets.min(most.max(MIN_SETS)));
    most >= MIN_SETS
}

/// Fits the tables that the requests would like into the first budget, and then those that they need into the second.
pub fn fit(all: &mut [TableRequest], budget: Budget) -> Result<(), Problem> {
    while bytes(all) > budget.at_first / 4 * 3 {
        if !halve(all, |_, _| true) {
            return Err(too_little(bytes(all)));
        }
    }
    let room = budget.most / 4 * 3;
    for (shape, needed) in tables(all).filter(|(shape, _)| shape.sets > 1) {
        let line_bytes = u64::from(TableShape { sets: 2, ..*shape }.lines()) * LINE_BYTES / 2;
        shape.sets = shape.sets.max(needed.min(1 << (room / line_bytes).ilog2()));
    }
    loop {
        for TableRequest { shapes, needed: [needed, ..], .. } in all.iter_mut() {
            shapes.overflows = shapes.tables[0].sets > 1 && shapes.tables[0].sets < *needed / 2;
        }
        if bytes(all) <= room {
            return Ok(());
        }
        // Idle tables give way first, until they are down to a quarter of the room.
        let is_idle = |sets: u32, needed: u32| sets > needed;
        let idle = tables(all).filter(|(shape, needed)| is_idle(shape.sets, *needed)).map(|(shape, _)| shape.lines());
        let has_yielded = idle.map(u64::from).sum::<u64>() * LINE_BYTES > room / 4 && halve(all, is_idle);
        if !has_yielded && !halve(all, |_, _| true) {
            // The smallest tables fit, but not with their samples.
            all.iter_mut().for_each(|request| request.shapes.overflows = false);
            return Ok(());
        }
    }
}

fn too_little(bytes: u64) -> Problem {
    let needed = (bytes * 4 / 3).div_ceil(1 << 20);
    let fix = match bytes <= direct_maps::MAX_BYTES / 4 * 3 {
        true => format!("set memory = \"{needed}MiB\" or more"),
        false => format!("{needed} MiB is more than the kernel can address, so lower their caps on connections"),
    };
    Problem::new(None, format!("the rules and services need more memory; {fix}"))
}
