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
use aya::maps::MapData;
use limiter_ebpf::{
    abi::{direct_maps, policy::Bank, state::GlobalState},
    base::{
        time::Moment,
        word::{CacheLine, Word},
    },
};
use serde::{Deserialize, Serialize};

use super::{
    banks::InForce,
    counters::{self, Counters},
    maps::{self, Mapped},
};
use crate::state::{layout::Layout, migrate::Vacated};

/// Goes up with any change to [`Manifest`], to the values of these maps, or to what a state word means. A daemon that
/// finds another version replaces the program without a gap, and starts with fresh buckets and counters.
pub const VERSION: u32 = 2;
const PINNED: [&str; 2] = ["STATE", "SHARED"];
const POLICY: &str = "POLICY";
/// The kernel empties a program array that nothing pins.
const ALSO_PINNED: [&str; 3] = [POLICY, direct_maps::PREVIOUS.name, "NOTICES"];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Manifest {
    pub layout: Layout,
    /// This is how many pages of counters have ever been used.
    pub pages: u32,
    /// The places that rules had in the state map before.
    #[serde(default)]
    pub vacated: Vacated,
}

#[derive(Clone)]
pub struct PinnedState {
    pub manifest: Manifest,
    pub memory: Rc<MapData>,
    pub shared: Rc<MapData>,
    pub counters: Counters,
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

impl PinnedState {
    pub fn new() -> Result<Self> {
        Ok(Self {
            manifest: Manifest::default(),
            memory: maps::direct::<CacheLine>("limiter_state", 1)?.into(),
            shared: maps::array::<GlobalState>("limiter_shared", 1)?.into(),
            counters: Counters::default(),
        })
    }

    /// It finishes any migration that the last daemon was killed in.
    pub fn open(folder: &Path, now: impl Fn() -> Moment) -> Result<Self> {
        let in_force = InForce::new(&MapData::from_pin(folder.join(POLICY))?)?;
        let bank = in_force.bank();
        let bytes: Vec<_> = Mapped::<Word>::new(&MapData::from_pin(manifest(folder, bank))?)?
            .iter()
            .flat_map(|word| word.get().to_ne_bytes())
            .collect();
        let manifest: Manifest = serde_json::from_slice(&bytes)?;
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
        let state = Self {
            memory: open(PINNED[0], manifest.layout.lines as usize * size_of::<CacheLine>(), 1)?,
            shared: open(PINNED[1], size_of::<GlobalState>(), 1)?,
            counters: Counters::open(folder)?,
            manifest,
        };
        let Manifest { layout, vacated, .. } = &state.manifest;
        if !vacated.is_empty() {
            let previous = MapData::from_pin(folder.join(direct_maps::PREVIOUS.name))?;
            let [from, to] = [Mapped::new(&previous)?, Mapped::new(&state.memory)?];
            in_force.finish_migration(|| layout.finish(vacated, [&from, &to], now));
        }
        Ok(state)
    }

    pub fn maps(&self) -> impl Iterator<Item = (String, &MapData)> {
        PINNED.map(String::from).into_iter().zip([&*self.memory, &self.shared]).chain(self.counters.maps())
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
            let name = entry.file_name().to_string_lossy().into_owned();
            if !PINNED.contains(&&*name) && !ALSO_PINNED.contains(&&*name) && !name.starts_with(counters::NAME) {
                fs::remove_file(entry.path())?;
            }
        }
        self.describe(stage, bank)?;
        fs::rename(stage, &folder).with_context(|| format!("cannot create {}", folder.display()))?;
        Ok(Folder { path: folder, kept: false })
    }
}
