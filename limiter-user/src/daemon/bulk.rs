//! The bulk list: the trie of the list files, and of all but the most recent entries made by command.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::Result;
use limiter_ebpf::collections::trie::Trie;

use super::Daemon;
use crate::{
    compile::lists::BulkList,
    linux::bpf::ListMap,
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

impl Daemon {
    /// The bulk list for these files and connected subnets, with a new map unless the one in force will do.
    pub(super) fn build_bulk(
        &mut self,
        sources: &Arc<ConfiguredLists>,
        subnets: BTreeSet<AddressRange>,
    ) -> Result<(Bulk, Option<ListMap>)> {
        let (now, entries_version, current) = (self.now(), self.list_state.entries.bulk_version(), self.bulk.clone());
        let is_stale = !Arc::ptr_eq(sources, &self.sources) || entries_version != current.entries_version;
        if !is_stale && subnets == current.subnets {
            return Ok((current, None));
        }
        let (sources, mut listed) = (sources.clone(), Vec::from_iter(self.list_state.entries.bulk(now)));
        self.in_background(move || {
            let mut bulk = Bulk { trie: current.trie, spared: sources.covered(&subnets), subnets, entries_version };
            if !is_stale && bulk.spared == current.spared {
                return Ok((bulk, None));
            }
            if !is_small(&sources) {
                listed.extend(sources.listed(&bulk.spared, now));
            }
            let list = BulkList::new(listed);
            // One empty list is as good as another, and a new map would need a new program.
            if list.trie.depth == 0 && current.trie.depth == 0 {
                return Ok((bulk, None));
            }
            bulk.trie = list.trie;
            Ok((bulk, Some(ListMap::new(&list.words)?)))
        })?
    }
}
