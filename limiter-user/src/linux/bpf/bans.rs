//! The bans in force: a hash map, and the filter of bits in front of it.

use anyhow::{Context, Result};
use aya::maps::{HashMap, Map, MapData};
use aya_obj::generated::{BPF_F_NO_PREALLOC, bpf_map_type};
use limiter_ebpf::{
    abi::bans::{Ban, BanIndex, FILTER_BITS, MAX_BANS, Offence},
    base::word::Word,
};
use rustc_hash::FxHashMap;

use super::{
    BanTable, Kernel,
    maps::{self, Mapped},
};

pub struct BanMap {
    pub(super) map: MapData,
    pub(super) filter_map: MapData,
    entries: HashMap<MapData, u64, u64>,
    filter: Mapped<Word>,
    /// This is how many bans rest on each bit that is set.
    weights: FxHashMap<u32, u32>,
}

impl BanMap {
    fn new() -> Result<Self> {
        let kind = bpf_map_type::BPF_MAP_TYPE_HASH;
        let map = maps::create::<u64, Ban>("limiter_bans", kind, MAX_BANS as usize, BPF_F_NO_PREALLOC)?;
        let entries = Map::HashMap(maps::duplicate(&map)?).try_into()?;
        let filter_map = maps::direct::<Word>("limiter_filter", 1 << FILTER_BITS >> 6)?;
        Ok(Self { map, entries, filter: Mapped::new(&filter_map)?, filter_map, weights: FxHashMap::default() })
    }

    pub fn get(&self, key: u64) -> Option<Ban> {
        self.entries.get(&key, 0).ok().map(bytemuck::cast)
    }

    /// Changes the number of bans on a key's bit of the filter.
    fn weigh(&mut self, key: u64, change: i32) {
        let bit = BanIndex::filter_bit(key);
        let weight = self.weights.get(&bit).copied().unwrap_or(0).saturating_add_signed(change);
        _ = if weight == 0 { self.weights.remove(&bit) } else { self.weights.insert(bit, weight) };
        let word = &self.filter[bit as usize / 64];
        word.set(word.get() & !(1 << (bit % 64)) | u64::from(weight != 0) << (bit % 64));
    }
}

impl Kernel {
    pub(super) fn ban_map(&mut self) -> Result<&mut BanMap> {
        Ok(match &mut self.bans {
            Some(bans) => bans,
            none => none.insert(BanMap::new()?),
        })
    }
}

impl BanTable for Kernel {
    fn ban(&mut self, key: u64, ban: Ban) -> Result<()> {
        let bans = self.ban_map()?;
        let is_new = bans.get(key).is_none();
        bans.entries.insert(&key, &bytemuck::cast::<_, u64>(ban), 0).context("the kernel has no room for a ban")?;
        bans.weigh(key, is_new.into());
        Ok(())
    }

    fn unban(&mut self, key: u64) {
        if let Some(bans) = &mut self.bans
            && bans.entries.remove(&key).is_ok()
        {
            bans.weigh(key, -1);
        }
    }

    fn next_offence(&mut self) -> Option<Offence> {
        std::iter::from_fn(|| self.offences.next().map(|bytes| bytemuck::try_pod_read_unaligned(&bytes)))
            .find_map(Result::ok)
    }
}
