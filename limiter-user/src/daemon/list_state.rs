//! The blocks, allows and bans that outlive the daemon, kept in step with their store.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use limiter_ebpf::base::time::Nanos;

use crate::{
    api::status::FailedList,
    bans::{BanRecord, Bans},
    compile::lists::FOR_EVER,
    lists::{
        configured::ConfiguredLists,
        entries::{Edit, Entries, Kind, Terms},
        file::List,
        stored::{Change, Store, WallTime},
    },
    types::{addresses::AddressRange, error::Hinted},
};

/// The wall clock and the kernel's coarse clock at one moment. Deadlines run on the second, which nobody can set.
#[derive(Clone, Copy, Debug)]
pub struct ClockMap {
    wall: WallTime,
    pub now: Nanos,
}

impl ClockMap {
    pub fn new(now: Nanos) -> Self {
        let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { wall: WallTime(wall.as_millis() as u64), now }
    }

    pub fn wall(self, time: Nanos) -> WallTime {
        WallTime(self.wall.0.saturating_add_signed((time.0 as i64 - self.now.0 as i64) / Nanos::MILLISECOND as i64))
    }

    fn coarse(self, time: WallTime) -> Nanos {
        // Half a century either way is as good as any longer time, and cannot overflow.
        let ahead = (i128::from(time.0) - i128::from(self.wall.0)).clamp(-1 << 41, 1 << 41) as i64;
        Nanos(self.now.0.saturating_add_signed(ahead * Nanos::MILLISECOND as i64))
    }

    pub fn addition(self, kind: Kind, ranges: Vec<AddressRange>, terms: &Terms) -> Change {
        let until = (terms.until != FOR_EVER).then(|| self.wall(terms.until));
        Change::Add {
            kind,
            ranges,
            until,
            reason: terms.reason.clone(),
            forced: terms.forced,
            owner: terms.owner.clone(),
        }
    }

    pub fn ban(self, range: AddressRange, record: &BanRecord) -> Change {
        let (until, forgotten) = (self.wall(record.until), self.wall(record.forgotten));
        Change::Ban {
            range,
            rule: record.rule.to_string(),
            length_ms: record.length.as_millis() as u64,
            until,
            forgotten,
        }
    }
}

pub struct ListState {
    pub entries: Entries,
    pub bans: Bans,
    /// The list files that had entries when they were last in force.
    filled_lists: Vec<PathBuf>,
    pub store: Store,
    /// How the clocks stood when the stored times were worked out.
    clock_map: ClockMap,
}

impl ListState {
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
            Change::Ban { range, rule, length_ms, until, forgotten } => {
                let (until, forgotten) = (clock_map.coarse(until), clock_map.coarse(forgotten));
                bans.restore(
                    range,
                    BanRecord { rule: rule.into(), length: Duration::from_millis(length_ms), until, forgotten },
                );
            }
            Change::Lists(paths) => filled_lists = paths,
        })?;
        entries.sweep(now);
        entries.regroup();
        while bans.release(now).is_some() {}
        Ok(Self { entries, bans, filled_lists, store, clock_map })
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

    /// Remembers which lists have entries. One that has `failed` keeps what it had.
    pub fn note_lists(&mut self, sources: &ConfiguredLists, failed: &[FailedList]) -> Result<()> {
        let filled =
            sources.files.iter().map(|(_, list)| list).filter(|list| !list.is_empty() && list.path.to_str().is_some());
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
