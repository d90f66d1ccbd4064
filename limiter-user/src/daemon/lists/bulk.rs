//! The bulk list: the trie of the list files, of the named lists that rules refer to, and of all but the most recent
//! entries made by command.

use std::{collections::BTreeSet, sync::Arc, time::Instant};

use anyhow::Result;
use limiter_ebpf::base::time::Nanos;

use super::Lists;
use crate::{
    compile::{
        Words,
        lists::{BulkIndex, BulkList, Listings},
    },
    lists::{
        configured::ConfiguredLists,
        entries::{Kind, MAX_RECENT},
    },
    types::addresses::AddressRange,
};

/// A bulk list, and what it was built from. It is built again whenever that differs, so no caller has to ask for it.
#[derive(Clone, Default)]
pub struct Bulk {
    pub index: BulkIndex,
    /// The connected subnets that the list files cover, and are loaded without.
    pub spared: BTreeSet<AddressRange>,
    subnets: BTreeSet<AddressRange>,
    entries_version: u64,
    classified: BTreeSet<String>,
    /// The classes have no deadlines, so it is built again then, without the named lists' entries that have ended.
    until: Option<Nanos>,
}

impl Bulk {
    pub fn has_expired(&self, now: Nanos) -> bool {
        self.until.is_some_and(|until| until <= now)
    }
}

/// Small files join the recent entries instead, which saves each packet a lookup and each reload a new program.
pub fn is_small(sources: &ConfiguredLists) -> bool {
    Kind::BOTH.map(|kind| sources.len(kind)).iter().sum::<usize>() <= MAX_RECENT
}

/// The work of building a bulk list, which any thread can do.
pub struct BulkBuild {
    configured: Arc<ConfiguredLists>,
    /// The entries by command that belong in it.
    listed: Listings,
    current: Bulk,
    next: Bulk,
    /// The files or the entries have changed, and not just the subnets.
    is_stale: bool,
    now: Nanos,
}

impl BulkBuild {
    /// Gives the build for these files, named lists and connected subnets, unless the list in force was built from the
    /// same.
    pub fn needed(
        lists: &Lists,
        configured: &Arc<ConfiguredLists>,
        classified: BTreeSet<String>,
        subnets: BTreeSet<AddressRange>,
        now: Nanos,
    ) -> Option<Self> {
        let (entries_version, current) = (lists.entries.bulk_version(), lists.bulk.clone());
        let is_stale = !Arc::ptr_eq(configured, &lists.configured)
            || entries_version != current.entries_version
            || classified != current.classified
            || current.has_expired(now);
        (is_stale || subnets != current.subnets).then(|| Self {
            configured: configured.clone(),
            listed: lists.entries.bulk(now).collect(),
            next: Bulk { subnets, entries_version, classified, ..current.clone() },
            current,
            is_stale,
            now,
        })
    }

    /// Builds it, and has `fill` make its map, unless the one in force will do.
    pub fn run<Map>(self, fill: impl FnOnce(&Words) -> Result<Map>) -> Result<(Bulk, Option<Map>)> {
        let Self { configured, mut listed, current, mut next, is_stale, now } = self;
        next.spared = configured.covered(&next.subnets);
        if !is_stale && next.spared == current.spared {
            return Ok((next, None));
        }
        if !is_small(&configured) {
            listed.extend(configured.listed(&next.spared, now));
        }
        let started = Instant::now();
        let members = configured.named.members(&next.classified, now, &mut listed)?;
        let BulkList { index, words } = BulkList::new(listed, &members.names);
        // Entries that end one after another keep the daemon busy for a twentieth of the time at most.
        next.until = members.until.map(|until| until.max(now.after(20 * started.elapsed())));
        // One empty list is as good as another, and a new map would need a new program.
        let is_new = index.trie.depth != 0 || current.index.trie.depth != 0;
        Ok((Bulk { index, ..next }, is_new.then(|| fill(&words)).transpose()?))
    }
}
