//! A host's copy of the fleet's blocks and bans.
//!
//! Each change is a record, and of one author's two records for a target the later wins, in whatever order they
//! arrive. So nobody shortens another's block. A record with no author replaces every earlier one for its target:
//! that is a bare `unblock`, or a record of the first release.
//!
//! A lift is a record too, and outlives what it lifts, so a host that was away cannot bring that back. Every host has
//! every record, so any of them can fill a store that has come back empty.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use limiter_ebpf::net::address::Family;
use serde::{Deserialize, Serialize};

use super::{Format, Label, StoreTime};
use crate::types::{addresses::AddressRange, units::DAY};

/// This is room for every ban that a host can enforce, as many blocks, and the lifts of both.
pub const MAX_RECORDS: usize = 1 << 20;
/// A record outlives one that it replaces by this long. A host that is away for longer may bring that one back.
const MEMORY: Duration = Duration::from_secs(30 * DAY.as_secs());
const BRIEFEST: Duration = Duration::from_secs(60);
/// The widest prefix that is shared, in each family. No host can check what a wider range would cut off on another.
const WIDEST: [u8; 2] = [8, 16];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DenyTarget {
    Block(AddressRange),
    Ban(AddressRange),
}

impl DenyTarget {
    pub fn can_travel(self) -> bool {
        let (Self::Block(range) | Self::Ban(range)) = self;
        let narrow =
            range.last.bits() - range.first.bits() <= u128::MAX >> WIDEST[usize::from(range.family == Family::V6)];
        narrow && (matches!(self, Self::Block(_)) || range.length().is_some())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DenyEntry {
    pub until: StoreTime,
    /// A block's reason, or the rule that made a ban.
    pub why: Option<Label>,
    /// A ban's length in milliseconds, and the time at which a repeat no longer doubles it.
    pub probation: Option<(u64, StoreTime)>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub spoofable: bool,
}

/// One owner on one host.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Author {
    /// The host's id.
    pub host: Label,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<Label>,
}

/// What a record replaces.
pub type Key = (DenyTarget, Option<Author>);

/// They are ordered as they replace each other.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Record {
    pub time: StoreTime,
    pub target: DenyTarget,
    /// This is `None` for a lift.
    #[serde(rename = "sanction")]
    pub entry: Option<DenyEntry>,
    pub host: Label,
    /// This is when it can be thrown away.
    pub kept_until: StoreTime,
    // The store finds a record by its text, so an unversioned one must be written again just as it was.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub author: Option<Author>,
    #[serde(default, skip_serializing_if = "Format::is_unversioned")]
    pub format: Format,
}

impl Record {
    pub fn key(&self) -> Key {
        (self.target, self.author.clone())
    }
}

#[derive(Debug, Default)]
pub struct Replica {
    records: BTreeMap<Key, Record>,
    /// Changes made on this host that have no record yet, and whether each was a lift.
    pending: BTreeMap<Key, bool>,
    /// Records that the store lacks.
    unsent: BTreeSet<Key>,
    /// Records that it has, and that others have replaced.
    outdated: Vec<Record>,
}

/// Gives the entries of a map for one target, that with no author first.
fn of_target<T>(map: &BTreeMap<Key, T>, target: DenyTarget) -> impl Iterator<Item = (&Key, &T)> {
    map.range((target, None)..).take_while(move |((other, _), _)| *other == target)
}

impl Replica {
    /// Gives the latest record of each author.
    pub fn get(&self, target: DenyTarget) -> impl Iterator<Item = &Record> {
        of_target(&self.records, target).map(|(_, record)| record)
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.records.values()
    }

    pub fn pending(&self) -> impl Iterator<Item = (&Key, bool)> {
        self.pending.iter().map(|(key, &lifted)| (key, lifted))
    }

    /// Says whether a change on this host is about to replace the records of this key.
    pub fn is_pending(&self, key: &Key) -> bool {
        self.pending.contains_key(key) || self.pending.contains_key(&(key.0, None))
    }

    pub fn room(&self) -> usize {
        MAX_RECORDS.saturating_sub(self.records.len() + self.pending.len())
    }

    pub fn has_more(&self) -> bool {
        !(self.pending.is_empty() && self.unsent.is_empty() && self.outdated.is_empty())
    }

    /// Notes a change made on this host.
    pub fn note(&mut self, key: Key, lifted: bool) {
        if key.1.is_none() {
            let replaced: Vec<_> = of_target(&self.pending, key.0).map(|(key, _)| key.clone()).collect();
            replaced.iter().for_each(|key| _ = self.pending.remove(key));
        }
        self.pending.insert(key, lifted);
    }

    /// Takes a record from this host's own copy.
    pub fn restore(&mut self, record: Record) {
        self.pending.remove(&record.key());
        self.insert(record);
    }

    /// Gives the records that it replaces, and for each whether the store lacked it.
    fn insert(&mut self, record: Record) -> Vec<(Record, bool)> {
        let replaces = |other: &&Record| other.author == record.author || record.author.is_none() && **other < record;
        let keys: Vec<_> = self.get(record.target).filter(replaces).map(Record::key).collect();
        let replaced =
            keys.iter().filter_map(|key| Some((self.records.remove(key)?, self.unsent.remove(key)))).collect();
        self.records.insert(record.key(), record);
        replaced
    }

    /// Takes records from the store, and gives those that change anything here. `complete` says that it has no others.
    pub fn merge(&mut self, records: Vec<Record>, complete: bool, now: StoreTime) -> Vec<Record> {
        if complete {
            self.sweep(now);
            self.unsent = self.records.keys().cloned().collect();
        }
        let mut changed = BTreeSet::new();
        for record in records.into_iter().filter(|record| record.kept_until > now) {
            let key = record.key();
            let rivals =
                self.get(record.target).filter(|known| known.author.is_none() || known.author == record.author);
            match rivals.max().map(|known| known.cmp(&record)) {
                Some(std::cmp::Ordering::Greater) => self.outdated.extend(complete.then_some(record)),
                Some(std::cmp::Ordering::Equal) => _ = self.unsent.remove(&key),
                None if self.room() == 0 => {}
                _ => {
                    let replaced = self.insert(record).into_iter().filter(|&(_, lacked)| complete && !lacked);
                    self.outdated.extend(replaced.map(|(record, _)| record));
                    changed.insert(key);
                }
            }
        }
        changed.iter().filter(|key| !self.is_pending(key)).filter_map(|key| self.records.get(key).cloned()).collect()
    }

    /// Makes records of up to `most` pending changes. `current` says what is in force on this host.
    pub fn record(
        &mut self,
        most: usize,
        host: &Label,
        now: StoreTime,
        current: impl Fn(&Key) -> Option<DenyEntry>,
    ) -> Vec<Record> {
        let mut made = Vec::new();
        for _ in 0..most {
            let Some((key, lifted)) = self.pending.pop_first() else { break };
            let entry = current(&key).filter(|_| !lifted);
            // It has run out while it waited.
            if entry.is_none() && !lifted {
                continue;
            }
            let (target, author) = key;
            let replaced = self.get(target).filter(|known| author.is_none() || known.author == author);
            let outlives = replaced.map(|known| known.kept_until.min(now + MEMORY)).max().unwrap_or(now);
            let kept_until = entry.as_ref().map_or(now, |entry| entry.until).max(outlives).max(now + BRIEFEST);
            let time = now.following(self.get(target).map(|known| known.time).max());
            let record =
                Record { time, target, entry, host: host.clone(), kept_until, author, format: Format::CURRENT };
            let replaced = self.insert(record.clone());
            self.outdated.extend(replaced.into_iter().map(|(record, _)| record));
            self.unsent.insert(record.key());
            made.push(record);
        }
        made
    }

    /// Gives up to `most` records for the store to add, and as many for it to remove.
    ///
    /// Each host starts at a place of its own, so that they fill an empty store together and not over again.
    pub fn outgoing(&mut self, most: usize, random: &mut fastrand::Rng) -> [Vec<Record>; 2] {
        let start = random.usize(..=self.unsent.len().saturating_sub(most));
        let keys: Vec<_> = self.unsent.iter().skip(start).take(most).cloned().collect();
        keys.iter().for_each(|key| _ = self.unsent.remove(key));
        // What is replaced goes only once the store has what replaces it.
        let keep = if self.unsent.is_empty() { self.outdated.len().saturating_sub(most) } else { self.outdated.len() };
        [keys.iter().filter_map(|key| self.records.get(key).cloned()).collect(), self.outdated.split_off(keep)]
    }

    pub fn sweep(&mut self, now: StoreTime) {
        self.records.retain(|_, record| record.kept_until > now);
    }
}

#[cfg(test)]
mod tests;
