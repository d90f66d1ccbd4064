//! The allows, blocks and bans: those of the configuration, and those that are kept in step with the store.

mod bulk;
mod clock_map;
mod commands;
mod feeds;
mod last_good;
mod rows;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, ensure};
use limiter_ebpf::base::time::Nanos;

use self::last_good::LastGood;
use super::{events::Events, rules::Running};
use crate::{
    api::status::{FailedList, ListStatus},
    bans::{BanRecord, Bans},
    compile::{ListInput, lists::FOR_EVER},
    fleet::replica::DenyTarget,
    lists::{
        configured::ConfiguredLists,
        entries::{Edit, Entries, Kind, Owner, Terms, Undo},
        file::List,
        protected::Protected,
        stored::{Change, Store},
    },
    types::{addresses::AddressRange, error::Hinted},
};

pub use self::{
    bulk::{Bulk, BulkBuild},
    clock_map::ClockMap,
    commands::{EntryChange, describe},
    feeds::{Feeds, Fetched},
    rows::Rows,
};

/// Knows on which host an entry was made.
pub trait Origins {
    /// Gives " on HOST" for an entry or a ban of another host, and otherwise nothing.
    fn elsewhere(&self, target: DenyTarget, owner: Option<&Owner>) -> String;
}

pub struct Lists {
    pub configured: Arc<ConfiguredLists>,
    /// The number of times that new lists have come into force.
    pub reloads: u64,
    /// The files that could not be read at the start.
    pub failed: Vec<FailedList>,
    pub feeds: Feeds,
    pub bulk: Bulk,
    /// The addresses that are spared. They are not looked for while nothing can block or ban.
    pub protected: Option<Protected>,
    /// While the entries are ahead of the policy in force, this has the counts of those in force.
    enforced: Option<[usize; 2]>,
    last_good: LastGood,
    pub entries: Entries,
    pub bans: Bans,
    /// The list files that had entries when they were last in force.
    filled_lists: Vec<PathBuf>,
    pub store: Store,
    /// This is how the clocks stood when the stored times were worked out.
    clock_map: ClockMap,
}

impl Lists {
    pub fn open(folder: &Path, now: Nanos) -> Result<Self> {
        let clock_map = ClockMap::new(now);
        let (mut entries, mut bans, mut filled_lists) = (Entries::default(), Bans::default(), Vec::new());
        let store = Store::open_timed(folder, |change: Change, shift| match change.shifted(shift) {
            Change::Add { kind, ranges, until, reason, forced, owner } => {
                let until = until.map_or(FOR_EVER, |until| clock_map.coarse(until));
                let edit = Edit::Put(Terms { until, reason, forced, owner }.into());
                ranges.into_iter().for_each(|range| _ = entries.restore(kind, range, &edit));
            }
            Change::Remove { kind, ranges, unbans, owner } => {
                let edit = Edit::Remove(owner);
                ranges.into_iter().for_each(|range| _ = entries.restore(kind, range, &edit));
                unbans.iter().for_each(|range| bans.unban(range));
            }
            Change::Ban { range, rule, length_ms, until, forgotten, spoofable: is_spoofable } => {
                let (until, forgotten) = (clock_map.coarse(until), clock_map.coarse(forgotten));
                bans.restore(
                    range,
                    BanRecord {
                        rule: rule.into(),
                        length: Duration::from_millis(length_ms),
                        until,
                        forgotten,
                        is_spoofable,
                    },
                );
            }
            Change::Lists(paths) => filled_lists = paths,
        })?;
        entries.sweep(now);
        entries.regroup();
        while bans.release(now).is_some() {}
        Ok(Self {
            configured: Arc::default(),
            reloads: 0,
            failed: Vec::new(),
            feeds: Feeds::new(folder),
            bulk: Bulk::default(),
            protected: None,
            enforced: None,
            last_good: LastGood::new(folder),
            entries,
            bans,
            filled_lists,
            store,
            clock_map,
        })
    }

    /// Reads the first configuration's lists. One that fails is replaced by its last good copy, or else left out.
    pub fn read_at_start(&mut self, running: &Running, events: &mut Events) -> Result<ConfiguredLists> {
        let (configured, failed) = self.last_good.read(running, &self.feeds.copies, |list| self.check_list(list))?;
        for list in &failed {
            log::error!("{list}");
            events.publish_unlogged("list-failed", &list.file, list);
        }
        self.failed = failed;
        Ok(configured)
    }

    /// Gives the compiler the entries and the lengths of the bans.
    pub fn input(&self, configured: &ConfiguredLists, bulk: &Bulk, now: Nanos) -> ListInput {
        let small_files = bulk::is_small(configured).then(|| configured.listed(&bulk.spared, now));
        let recent = small_files.into_iter().flatten().chain(self.entries.recent(now)).collect();
        ListInput { bulk: bulk.index.clone(), recent, ban_lengths: self.bans.lengths(), ..ListInput::default() }
    }

    /// Takes up a change that has come into force.
    pub fn follow(&mut self, configured: Option<Arc<ConfiguredLists>>, bulk: Bulk, protected: Option<Protected>) {
        if let Some(configured) = configured {
            (self.configured, self.reloads) = (configured, self.reloads + 1);
        }
        (self.bulk, self.protected, self.enforced) = (bulk, protected, None);
    }

    /// Takes up a configuration file whose lists have just come into force.
    pub fn follow_file(&mut self, running: &Running, now: Nanos) -> Result<()> {
        let is_reload = self.reloads > 1;
        self.failed.retain(|_| !is_reload);
        self.feeds.follow(&running.config, running.folder(), &self.configured, &self.failed, is_reload, now)
    }

    /// Gives the slow work that follows new files: to keep their copies, and to find what there is to warn of.
    pub fn review(&mut self) -> impl FnOnce() -> Vec<String> + Send + use<> {
        let noted = self.note_lists();
        let (configured, protected, failed) = (self.configured.clone(), self.protected.clone(), self.failed.clone());
        let copies = self.last_good.clone();
        move || {
            let lock_outs = protected.iter().flat_map(|protected| configured.lock_outs(protected));
            let failures = [noted, copies.keep(&configured, &failed)].into_iter().filter_map(Result::err);
            lock_outs.chain(failures.map(|error| format!("{error:#}"))).collect()
        }
    }

    /// Says whether there are entries or bans that the policy in force lacks.
    pub fn is_ahead(&self) -> bool {
        self.enforced.is_some()
    }

    /// Notes that the entries, or the lengths of the bans, are about to get ahead of the policy in force.
    pub fn get_ahead(&mut self, now: Nanos) {
        self.enforced = Some(self.counts(now));
    }

    fn counts(&self, now: Nanos) -> [usize; 2] {
        self.enforced.unwrap_or_else(|| Kind::BOTH.map(|kind| self.entries.count(kind, now)))
    }

    /// Changes the entries, for the next policy. If that fails, [`Self::undo`] takes the result.
    pub fn edit(&mut self, kind: Kind, edits: Vec<(AddressRange, Edit)>, now: Nanos) -> (Undo, Option<[usize; 2]>) {
        let enforced = self.enforced;
        self.get_ahead(now);
        (self.entries.set(kind, edits), enforced)
    }

    pub fn undo(&mut self, (undo, enforced): (Undo, Option<[usize; 2]>)) {
        self.entries.undo(undo);
        self.enforced = enforced;
    }

    /// Counts what is in force.
    pub fn status(&self, now: Nanos) -> ListStatus {
        let counts = self.counts(now);
        let [allows, blocks] = Kind::BOTH.map(|kind| self.configured.len(kind) + counts[kind as usize]);
        ListStatus { allows, blocks, bans: self.bans.active(), bans_refused: 0 }
    }

    /// Refuses a list that has lost all its entries.
    pub fn check_list(&self, list: &List) -> Result<()> {
        ensure!(
            !list.is_empty() || !self.filled_lists.contains(&list.path),
            Hinted::new(format!(
                "{} had entries and now has none, which looks like a failed download",
                list.path.display()
            ))
            .fix("fetch it again")
            .fix("take it out of the configuration")
        );
        Ok(())
    }

    /// Remembers which lists have entries. One that has failed keeps what it had.
    fn note_lists(&mut self) -> Result<()> {
        let (sources, failed) = (&self.configured, &self.failed);
        let filled = sources.all().filter(|list| !list.is_empty() && list.path.to_str().is_some());
        let is_left_out = |path: &&PathBuf| failed.iter().any(|list| !list.uses_copy && Path::new(&list.file) == *path);
        let filled: Vec<_> =
            filled.map(|list| &list.path).chain(self.filled_lists.iter().filter(is_left_out)).cloned().collect();
        if filled == self.filled_lists {
            return Ok(());
        }
        self.filled_lists.clone_from(&filled);
        self.store.commit(&[Change::Lists(filled)])
    }

    /// Syncs new bans, and rewrites the store if it is mostly out of date or the wall clock has been set.
    pub fn tick(&mut self, now: Nanos) -> Result<()> {
        let clock_map = ClockMap::new(now);
        let jumped = self.clock_map.wall(now).0.abs_diff(clock_map.wall.0) > 2000;
        if jumped {
            self.clock_map = clock_map;
        }
        if self.store.is_empty() || !jumped && !self.store.wants_rewrite() {
            return self.store.sync();
        }
        self.entries.sweep(now);
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for kind in Kind::BOTH {
            self.entries
                .iter(kind, now)
                .for_each(|(range, terms)| groups.entry((kind, terms)).or_default().push(range));
        }
        let entries = groups.into_iter().map(|((kind, terms), ranges)| clock_map.addition(kind, ranges, terms));
        let bans = self.bans.records().map(|(range, record)| clock_map.ban(range, record));
        self.store.rewrite(entries.chain(bans).chain([Change::Lists(self.filled_lists.clone())]))
    }
}
