//! What a daemon holds, and what it has left in the kernel.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use aya::{
    maps::MapInfo,
    programs::{loaded_links, loaded_programs},
};
use limiter_tests::{
    bpf::map_ids,
    daemon::Daemon,
    instance::Instance,
    process::{field, wait_for},
};

const KINDS: [&str; 3] = ["map_id", "prog_id", "link_id"];

/// Maps, programs and links, by kind and id. Other tests have theirs in the same kernel, so a leak is told by its id.
#[derive(Debug, Default)]
pub struct Objects(BTreeSet<(&'static str, u64)>);

impl Objects {
    /// Adds those that the daemon has open.
    pub fn note(&mut self, daemon: &Daemon) -> Result<()> {
        for entry in fs::read_dir(format!("/proc/{}/fdinfo", daemon.pid()))? {
            let info = fs::read_to_string(entry?.path()).unwrap_or_default();
            self.0.extend(KINDS.into_iter().filter_map(|kind| Some((kind, field(&info, kind)?))));
        }
        Ok(())
    }

    pub fn count(&self, kind: &str) -> usize {
        self.0.iter().filter(|(own, _)| *own == kind).count()
    }

    /// Waits for the kernel to free them all, but for those that `daemon` has open.
    pub fn await_freed(&self, daemon: Option<&Daemon>) -> Result<()> {
        let (mut held, mut left) = (Self::default(), Vec::new());
        daemon.map(|daemon| held.note(daemon)).transpose()?;
        let freed = wait_for("the kernel to free what is not in use", || {
            let maps = map_ids().map(|id| (KINDS[0], id));
            let programs = loaded_programs().flatten().map(|program| (KINDS[1], program.id()));
            let links = loaded_links().flatten().map(|link| (KINDS[2], link.id()));
            let live = maps.chain(programs).chain(links).map(|(kind, id)| (kind, id.into()));
            left = live.filter(|object| self.0.contains(object) && !held.0.contains(object)).collect();
            Ok(left.is_empty().then_some(()))
        });
        freed.with_context(|| format!("these are left: {left:?}"))
    }
}

/// How many descriptors, mappings of maps, and pins.
#[derive(Debug)]
pub struct Footprint([usize; 3]);

impl Footprint {
    pub fn of(limiter: &Instance, daemon: &Daemon) -> Result<Self> {
        let open = fs::read_dir(format!("/proc/{}/fd", daemon.pid()))?.flatten();
        let open: Vec<_> = open.filter_map(|entry| fs::read_link(entry.path()).ok()).collect();
        // The store is open only once it has been written, and a bank has a manifest only once it has been used.
        let descriptors = open.len() - usize::from(open.iter().any(|file| file.ends_with("store.jsonl")));
        let pins = files(&limiter.pins())?.iter().filter(|pin| !pin.to_string_lossy().contains("MANIFEST")).count();
        let mappings = fs::read_to_string(format!("/proc/{}/maps", daemon.pid()))?.matches("bpf-map").count();
        Ok(Self([descriptors, mappings, pins]))
    }

    /// Waits for the daemon to hold no more than this. A command's connection outlasts the command.
    pub fn await_again(&self, limiter: &Instance, daemon: &Daemon) -> Result<()> {
        let mut now = [0; 3];
        let back = wait_for("the daemon to hold no more than it did", || {
            now = Self::of(limiter, daemon)?.0;
            Ok(now.iter().zip(&self.0).all(|(now, before)| now <= before).then_some(()))
        });
        back.with_context(|| format!("{self:?} has become {now:?}"))
    }
}

/// Everything under a folder.
pub fn files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        found.extend(if path.is_dir() { files(&path)? } else { vec![path] });
    }
    Ok(found)
}

/// Where the tables in force lie: the state's id, and the size of each. If that changes, state has been copied.
pub fn tables(limiter: &Instance) -> Result<(u32, Vec<u64>)> {
    // The daemon loads another program soon after a change, to free the old state, and moves the pins with it.
    let id = || MapInfo::from_pin(files(&limiter.pins()).ok()?.into_iter().find(|pin| pin.ends_with("STATE"))?).ok();
    let memory = wait_for("the pinned state", || Ok(id()))?;
    let status = limiter.status()?;
    let slots = ["steady", "bucket", "window"].map(|name| status.rule(name).table.slots);
    Ok((memory.id(), slots.into()))
}
