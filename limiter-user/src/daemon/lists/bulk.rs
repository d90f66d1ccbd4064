//! The bulk list: the trie of the list files, and of all but the most recent entries made by command.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::Result;
use limiter_ebpf::{base::time::Nanos, collections::trie::Trie};

use super::Lists;
use crate::{
    compile::{
        Words,
        lists::{BulkList, Listed},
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
    pub trie: Trie,
    /// The connected subnets that the list files cover, and are loaded without.
    pub spared: BTreeSet<AddressRange>,
    subnets: BTreeSet<AddressRange>,
    entries_version: u64,
}

/// Small files join the recent entries instead, which saves each packet a lookup and each reload a new program.
pub fn is_small(sources: &ConfiguredLists) -> bool {
    Kind::BOTH.map(|kind| sources.len(kind)).iter().sum::<usize>() <= MAX_RECENT
}

/// The work of building a bulk list, which any thread can do.
pub struct BulkBuild {
    configured: Arc<ConfiguredLists>,
    /// The entries by command that belong in it.
    listed: Vec<Listed>,
    current: Bulk,
    next: Bulk,
    /// The files or the entries have changed, and not just the subnets.
    is_stale: bool,
    now: Nanos,
}

impl BulkBuild {
    /// Gives the build for these files and connected subnets, unless the list in force was built from the same.
    pub fn needed(
        lists: &Lists,
        configured: &Arc<ConfiguredLists>,
        subnets: BTreeSet<AddressRange>,
        now: Nanos,
    ) -> Option<Self> {
        let (entries_version, current) = (lists.entries.bulk_version(), lists.bulk.clone());
        let is_stale = !Arc::ptr_eq(configured, &lists.configured) || entries_version != current.entries_version;
        (is_stale || subnets != current.subnets).then(|| Self {
            configured: configured.clone(),
            listed: lists.entries.bulk(now).collect(),
            next: Bulk { subnets, entries_version, ..current.clone() },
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
        let list = BulkList::new(listed);
        // One empty list is as good as another, and a new map would need a new program.
        if list.trie.depth == 0 && current.trie.depth == 0 {
            return Ok((next, None));
        }
        Ok((Bulk { trie: list.trie, ..next }, Some(fill(&list.words)?)))
    }
}
