//! Creating maps, and reaching their contents as memory.

use std::{
    marker::PhantomData,
    ops::Deref,
    os::fd::{AsFd, AsRawFd},
};

use anyhow::{Context, Result};
use aya::maps::MapData;
use aya_obj::generated::{BPF_F_MMAPABLE, bpf_map_type};
use bytemuck::Pod;
use limiter_ebpf::base::word::AtomicWords;
use memmap2::{MmapOptions, MmapRaw};

pub fn create<K, V>(name: &str, kind: bpf_map_type, entries: usize, flags: u32) -> Result<MapData> {
    sized(name, kind, [size_of::<K>(), size_of::<V>(), entries.max(1)], flags)
}

fn sized(name: &str, kind: bpf_map_type, [key, value, entries]: [usize; 3], flags: u32) -> Result<MapData> {
    let definition = aya_obj::Map::new_from_params(kind as u32, key as u32, value as u32, entries as u32, flags);
    let size = (entries * value).div_ceil(1 << 20);
    MapData::create(definition, name, None).with_context(|| format!("the kernel would not give {size} MiB for {name}"))
}

/// Creates an array of zeroes that can be mapped. That also aligns its values to cache lines.
pub fn array<V>(name: &str, entries: usize) -> Result<MapData> {
    create::<u32, V>(name, bpf_map_type::BPF_MAP_TYPE_ARRAY, entries, BPF_F_MMAPABLE)
}

/// Creates the same as one long value, for [`limiter_ebpf::abi::direct_maps`].
pub fn direct<V>(name: &str, entries: usize) -> Result<MapData> {
    sized(name, bpf_map_type::BPF_MAP_TYPE_ARRAY, [size_of::<u32>(), entries * size_of::<V>(), 1], BPF_F_MMAPABLE)
}

/// Gives another descriptor of a map. aya's typed maps each own theirs.
pub fn duplicate(map: &MapData) -> Result<MapData> {
    Ok(MapData::from_fd(map.fd().as_fd().try_clone_to_owned()?)?)
}

fn map(array: &MapData, bytes: usize) -> Result<MmapRaw> {
    MmapOptions::new().len(bytes).map_raw(array.fd().as_fd().as_raw_fd()).context("cannot map a BPF array")
}

/// Creates an array that holds `values`, whose size is a multiple of eight bytes.
pub fn filled<V: Pod>(name: &str, values: &[V]) -> Result<MapData> {
    let array = array::<V>(name, values.len())?;
    let bytes: &[u8] = bytemuck::cast_slice(values);
    let memory = map(&array, bytes.len().max(1))?;
    // SAFETY: the mapping is that long, and nothing else knows the new array.
    unsafe { memory.as_mut_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    Ok(array)
}

/// The values of an array, which the program may be changing too.
pub struct Mapped<V> {
    memory: MmapRaw,
    values: PhantomData<V>,
}

impl<V: AtomicWords> Mapped<V> {
    pub fn new(array: &MapData) -> Result<Self> {
        let info = array.info()?;
        let memory = map(array, info.max_entries() as usize * info.value_size() as usize)?;
        Ok(Self { memory, values: PhantomData })
    }
}

impl<V: AtomicWords> Deref for Mapped<V> {
    type Target = [V];

    fn deref(&self) -> &[V] {
        // SAFETY: the mapping is aligned to a page and lives as long as `self`, and atomics allow other writers.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.memory.len() / size_of::<V>()) }
    }
}
