//! The bans in force: a hash map, and the filter of bits in front of it.

use std::os::fd::AsFd;

use anyhow::{Context, Result};
use aya::maps::{HashMap, Map, MapData};
use aya_obj::generated::{BPF_F_NO_PREALLOC, bpf_map_type};
use limiter_ebpf::{
    abi::bans::{Ban, BanIndex, FILTER_BITS, MAX_BANS},
    base::word::Word,
};
use rustc_hash::FxHashMap;

use super::maps::{self, Mapped};

pub struct BanTable {
    pub(super) map: MapData,
    pub(super) filter_map: MapData,
    entries: HashMap<MapData, u64, u64>,
    filter: Mapped<Word>,
    /// How many bans rest on each bit that is set.
    weights: FxHashMap<u32, u32>,
}

impl BanTable {
    pub(super) fn new() -> Result<Self> {
        let kind = bpf_map_type::BPF_MAP_TYPE_HASH;
        let map = maps::create::<u64, Ban>("limiter_bans", kind, MAX_BANS as usize, BPF_F_NO_PREALLOC)?;
        let entries = Map::HashMap(MapData::from_fd(map.fd().as_fd().try_clone_to_owned()?)?).try_into()?;
        let filter_map = maps::direct::<Word>("limiter_filter", 1 << FILTER_BITS >> 6)?;
        Ok(Self { map, entries, filter: Mapped::new(&filter_map)?, filter_map, weights: FxHashMap::default() })
    }

    pub fn get(&self, key: u64) -> Option<Ban> {
        self.entries.get(&key, 0).ok().map(bytemuck::cast)
    }

    pub fn set(&mut self, key: u64, ban: Option<Ban>) -> Result<()> {
        let bit = BanIndex::filter_bit(key);
        let mut weight = self.weights.get(&bit).copied().unwrap_or(0);
        if let Some(ban) = ban {
            let new = self.entries.get(&key, 0).is_err();
            self.entries.insert(key, bytemuck::cast::<_, u64>(ban), 0).context("the kernel has no room for a ban")?;
            weight += u32::from(new);
        } else if self.entries.remove(&key).is_ok() {
            weight -= 1;
        }
        _ = if weight == 0 { self.weights.remove(&bit) } else { self.weights.insert(bit, weight) };
        let word = &self.filter[bit as usize / 64];
        word.set(word.get() & !(1 << (bit % 64)) | u64::from(weight != 0) << (bit % 64));
        Ok(())
    }
}
