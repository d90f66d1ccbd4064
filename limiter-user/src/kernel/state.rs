//! The maps that outlive a change of policy, and a daemon.
//!
//! They are pinned in a folder named for the layout's version and for the program that uses them, with a manifest
//! for each bank that says what lies where. The next daemon asks a link for its program and the policy for its active
//! bank, and so finds the very state that is in use, wherever in a change its predecessor was killed.

use std::{
    fs,
    path::{Path, PathBuf},
    rc::Rc,
};

use anyhow::{Context, Result, ensure};
use aya::maps::{Map, MapData, PerCpuArray};
use aya_obj::generated::bpf_map_type;
use limiter_ebpf::{
    counters::Page,
    machine::Shared,
    policy::Bank,
    word::{Line, Word},
};
use serde::{Deserialize, Serialize};

use super::{
    banks,
    maps::{self, Mapped},
};
use crate::{compile::Layout, totals::Totals};

/// Goes up with any change to [`Manifest`], to the values of these maps, or to what a state word means. A daemon that
/// finds another version replaces the program without a gap, and starts with fresh buckets and counters.
pub const VERSION: u32 = 1;
const PINNED: [&str; 3] = ["ARENA", "SHARED", "COUNTERS"];
const POLICY: &str = "POLICY";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Manifest {
    pub layout: Layout,
    /// How many pages of counters have ever been used.
    pub pages: u32,
}

#[derive(Clone)]
pub struct State {
    pub manifest: Manifest,
    pub arena: Rc<MapData>,
    pub shared: Rc<MapData>,
    pub counters: Rc<MapData>,
}

/// Where a program's state is pinned. Until it is kept, to drop it unpins that.
pub struct Folder {
    pub path: PathBuf,
    kept: bool,
}

impl Folder {
    /// Its program is in force. Every other folder goes: earlier states, and those of other versions.
    pub fn keep(&mut self) {
        self.kept = true;
        for entry in self.path.parent().and_then(|pins| fs::read_dir(pins).ok()).into_iter().flatten().flatten() {
            if entry.path().is_dir() && entry.path() != self.path {
                _ = fs::remove_dir_all(entry.path());
            }
        }
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if !self.kept {
            _ = fs::remove_dir_all(&self.path);
        }
    }
}

pub fn folder(pins: &Path, program: u32) -> PathBuf {
    pins.join(format!("v{VERSION}-{program}"))
}

fn manifest(folder: &Path, bank: u32) -> PathBuf {
    folder.join(format!("MANIFEST{bank}"))
}

impl State {
    pub fn new() -> Result<Self> {
        let per_cpu = bpf_map_type::BPF_MAP_TYPE_PERCPU_ARRAY;
        Ok(Self {
            manifest: Manifest::default(),
            arena: maps::flat::<Line>("limiter_arena", 1)?.into(),
            shared: maps::array::<Shared>("limiter_shared", 1)?.into(),
            counters: maps::create::<u32, Page>("limiter_counts", per_cpu, Page::COUNT as usize, 0)?.into(),
        })
    }

    pub fn open(folder: &Path) -> Result<Self> {
        let bank = banks::active_in(&MapData::from_pin(folder.join(POLICY))?)?;
        let bytes: Vec<_> = Mapped::<Word>::new(&MapData::from_pin(manifest(folder, bank))?)?
            .iter()
            .flat_map(|word| word.get().to_ne_bytes())
            .collect();
        let mut manifest: Manifest = serde_json::from_slice(&bytes)?;
        // aya would take a pinned map of any shape.
        let open = |name: &str, value_size: usize, entries: u32| {
            let map = MapData::from_pin(folder.join(name))?;
            let info = map.info()?;
            ensure!(
                (info.value_size() as usize, info.max_entries()) == (value_size, entries),
                "{name} has another shape"
            );
            Ok(Rc::new(map))
        };
        let lines = manifest.layout.lines;
        // Release 0.1 pinned the same bytes with an entry for each line. A layout with no room has them copied.
        let arena = open(PINNED[0], lines as usize * size_of::<Line>(), 1).or_else(|_: anyhow::Error| {
            open(PINNED[0], size_of::<Line>(), lines).inspect(|_| manifest.layout.lines = 0)
        })?;
        Ok(Self {
            arena,
            shared: open(PINNED[1], size_of::<Shared>(), 1)?,
            counters: open(PINNED[2], size_of::<Page>(), Page::COUNT)?,
            manifest,
        })
    }

    pub fn maps(&self) -> impl Iterator<Item = (&'static str, &MapData)> {
        PINNED.into_iter().zip([&*self.arena, &self.shared, &self.counters])
    }

    /// Pins the manifest of a bank that is not yet active.
    pub fn describe(&self, folder: &Path, bank: Bank) -> Result<()> {
        let mut json = serde_json::to_vec(&self.manifest)?;
        json.resize(json.len().next_multiple_of(8), b' ');
        let path = manifest(folder, bank.number);
        _ = fs::remove_file(&path);
        Ok(maps::filled("limiter_layout", json.as_chunks::<8>().0)?.pin(path)?)
    }

    /// Turns the folder that a new program's maps were loaded through into `folder`, by one rename.
    pub fn publish(&self, stage: &Path, folder: PathBuf, bank: Bank) -> Result<Folder> {
        for entry in fs::read_dir(stage)?.flatten() {
            if !PINNED.iter().chain([&POLICY]).any(|name| entry.file_name() == *name) {
                fs::remove_file(entry.path())?;
            }
        }
        self.describe(stage, bank)?;
        fs::rename(stage, &folder).with_context(|| format!("cannot create {}", folder.display()))?;
        Ok(Folder { path: folder, kept: false })
    }

    pub fn totals(&self) -> Result<Totals> {
        use std::os::fd::AsFd;
        let map = Map::PerCpuArray(MapData::from_fd(self.counters.fd().as_fd().try_clone_to_owned()?)?);
        let counters = PerCpuArray::<_, [u8; size_of::<Page>()]>::try_from(map)?;
        let page = |page| Ok(counters.get(&page, 0)?.iter().map(|bytes| bytemuck::cast(*bytes)).collect::<Vec<Page>>());
        (0..self.manifest.pages).map(page).collect()
    }
}
