//! The maps of counters, which have a copy for each possible CPU, and so only as many pages as the rules need.
//!
//! When the rules outgrow a map, the next program gets one at least twice as large. The earlier maps stay pinned, and
//! a total is the sum over all of them. So no count is ever copied, and none is lost to a packet that was under way.

use std::{path::Path, rc::Rc};

use anyhow::{Result, ensure};
use aya::maps::{Map, MapData, PerCpuArray};
use aya_obj::generated::bpf_map_type::BPF_MAP_TYPE_PERCPU_ARRAY;
use limiter_ebpf::abi::counters::CounterPage;

use super::maps;
use crate::state::totals::Totals;

/// The pin of the map in use. An earlier one has its number of pages after this.
pub const NAME: &str = "COUNTERS";

/// Each map with its number of pages, the one in use last.
#[derive(Clone, Default)]
pub struct Counters(Vec<(u32, Rc<MapData>)>);

impl Counters {
    pub fn open(folder: &Path) -> Result<Self> {
        let earlier = (0..CounterPage::COUNT.ilog2()).map(|power| folder.join(format!("{NAME}{}", 1 << power)));
        let open = |pin| {
            let map = MapData::from_pin(pin)?;
            let info = map.info()?;
            ensure!(info.value_size() as usize == size_of::<CounterPage>(), "{NAME} has another shape");
            Ok((info.max_entries(), Rc::new(map)))
        };
        earlier.filter(|pin| pin.exists()).chain([folder.join(NAME)]).map(open).collect::<Result<_>>().map(Self)
    }

    /// Makes room for this many pages, and says whether that took a new map.
    pub fn grow(&mut self, pages: u32) -> Result<bool> {
        let grows = self.0.last().is_none_or(|&(room, _)| room < pages);
        if grows {
            let room = pages.next_power_of_two();
            let map = maps::create::<u32, CounterPage>("limiter_counts", BPF_MAP_TYPE_PERCPU_ARRAY, room as usize, 0)?;
            self.0.push((room, map.into()));
        }
        Ok(grows)
    }

    /// Gives the maps, with the names to pin them under.
    pub fn maps(&self) -> impl Iterator<Item = (String, &MapData)> {
        let name = |age, room| if age == 0 { NAME.into() } else { format!("{NAME}{room}") };
        self.0.iter().rev().enumerate().map(move |(age, (room, map))| (name(age, room), &**map))
    }

    /// Gives the sums of the first `pages` pages.
    pub fn totals(&self, pages: u32) -> Result<Totals> {
        let mut copies = vec![Vec::<CounterPage>::new(); pages as usize];
        for (room, map) in &self.0 {
            let map = Map::PerCpuArray(maps::duplicate(map)?);
            let map = PerCpuArray::<_, [u8; size_of::<CounterPage>()]>::try_from(map)?;
            for (page, copies) in (0..*room).zip(&mut copies) {
                copies.extend(map.get(&page, 0)?.iter().map(|bytes| bytemuck::cast::<_, CounterPage>(*bytes)));
            }
        }
        Ok(copies.into_iter().collect())
    }
}
