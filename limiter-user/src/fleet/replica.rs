//! A host's copy of the fleet's blocks and bans.
//!
//! Each change is a record, and of two records for one target the later wins, in whatever order they arrive. A lift
//! is a record too, and outlives what it lifts, so a host that was away cannot bring that back. Every host has every
//! record, so any of them can fill a store that has come back empty.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use limiter_ebpf::address::Family;
use serde::{Deserialize, Serialize};

use super::{Label, StoreTime};
use crate::config::{AddressRange, units::DAY};

/// Room for every ban that a host can enforce, as many blocks, and the lifts of both.
pub const MAX_RECORDS: usize = 1 << 20;
/// For how long a record outlives one that it replaces. A host that is away for longer may bring that one back.
const MEMORY: Duration = Duration::from_secs(30 * DAY.as_secs());
const BRIEFEST: Duration = Duration::from_secs(60);
/// By family. No host can check what a wider range would cut off on another.
const WIDEST: [u8; 2] = [8, 16];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    Block(AddressRange),
    Ban(AddressRange),
}

impl Target {
    pub fn can_travel(self) -> bool {
        let (Self::Block(range) | Self::Ban(range)) = self;
        let narrow =
            range.last.bits() - range.first.bits() <= u128::MAX >> WIDEST[usize::from(range.family == Family::V6)];
        narrow && (matches!(self, Self::Block(_)) || range.length().is_some())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Sanction {
    pub until: StoreTime,
    /// A block's reason, or the rule that made a ban.
    pub why: Option<Label>,
    /// For a ban: its length in milliseconds, and when good behaviour will have wiped it out.
    pub probation: Option<(u64, StoreTime)>,
}

/// They are ordered as they replace each other.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Record {
    pub time: StoreTime,
    pub target: Target,
    /// None for a lift.
    pub sanction: Option<Sanction>,
    pub host: Label,
    /// When it can be thrown away.
    pub kept_until: StoreTime,
}

#[derive(Debug, Default)]
pub struct Replica {
    records: BTreeMap<Target, Record>,
    /// Changes made on this host that have no record yet, and whether each was a lift.
    pending: BTreeMap<Target, bool>,
    /// Records that the store lacks.
    unsent: BTreeSet<Target>,
    /// Records that it has, and that others have replaced.
    outdated: Vec<Record>,
}

impl Replica {
    pub fn get(&self, target: Target) -> Option<&Record> {
        self.records.get(&target)
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.records.values()
    }

    pub fn pending(&self) -> impl Iterator<Item = (Target, bool)> {
        self.pending.iter().map(|(&target, &lifted)| (target, lifted))
    }

    pub fn room(&self) -> usize {
        MAX_RECORDS.saturating_sub(self.records.len() + self.pending.len())
    }

    pub fn has_more(&self) -> bool {
        !(self.pending.is_empty() && self.unsent.is_empty() && self.outdated.is_empty())
    }

    /// Notes a change made on this host.
    pub fn note(&mut self, target: Target, lifted: bool) {
        self.pending.insert(target, lifted);
    }

    /// Takes a record from this host's own copy.
    pub fn restore(&mut self, record: Record) {
        self.pending.remove(&record.target);
        self.records.insert(record.target, record);
    }

    /// Takes records from the store, and gives those that change anything here. `complete` says that it has no others.
    pub fn merge(&mut self, records: Vec<Record>, complete: bool, now: StoreTime) -> Vec<Record> {
        if complete {
            self.sweep(now);
            self.unsent = self.records.keys().copied().collect();
        }
        let mut changed = BTreeSet::new();
        for record in records.into_iter().filter(|record| record.kept_until > now) {
            let target = record.target;
            match self.records.get(&target).map(|known| known.cmp(&record)) {
                Some(std::cmp::Ordering::Greater) => self.outdated.extend(complete.then_some(record)),
                Some(std::cmp::Ordering::Equal) => _ = self.unsent.remove(&target),
                None if self.room() == 0 => {}
                _ => {
                    let (lacked, replaced) = (self.unsent.remove(&target), self.records.insert(target, record));
                    self.outdated.extend(replaced.filter(|_| complete && !lacked));
                    changed.insert(target);
                }
            }
        }
        // What is pending here is about to replace them.
        changed
            .iter()
            .filter(|target| !self.pending.contains_key(target))
            .map(|key| self.records[key].clone())
            .collect()
    }

    /// Makes records of up to `most` pending changes. `current` says what is in force on this host.
    pub fn record(
        &mut self,
        most: usize,
        host: &Label,
        now: StoreTime,
        current: impl Fn(Target) -> Option<Sanction>,
    ) -> Vec<Record> {
        let mut made = Vec::new();
        for (target, lifted) in std::iter::from_fn(|| self.pending.pop_first()).take(most) {
            let sanction = current(target);
            // It has run out while it waited.
            if sanction.is_none() && !lifted {
                continue;
            }
            let replaced = self.records.remove(&target);
            let outlives = replaced.as_ref().map_or(now, |replaced| replaced.kept_until.min(now + MEMORY));
            let kept_until = sanction.as_ref().map_or(now, |sanction| sanction.until).max(outlives).max(now + BRIEFEST);
            let time = now.following(replaced.as_ref().map(|replaced| replaced.time));
            let record = Record { time, target, sanction, host: host.clone(), kept_until };
            self.records.insert(target, record.clone());
            self.unsent.insert(target);
            self.outdated.extend(replaced);
            made.push(record);
        }
        made
    }

    /// Up to `most` records for the store to add, and as many for it to remove.
    ///
    /// Each host starts at a place of its own, so that they fill an empty store together and not over again.
    pub fn outgoing(&mut self, most: usize, random: &mut fastrand::Rng) -> [Vec<Record>; 2] {
        let start = random.usize(..=self.unsent.len().saturating_sub(most));
        let targets: Vec<_> = self.unsent.iter().copied().skip(start).take(most).collect();
        targets.iter().for_each(|target| _ = self.unsent.remove(target));
        // What is replaced goes only once the store has what replaces it.
        let keep = if self.unsent.is_empty() { self.outdated.len().saturating_sub(most) } else { self.outdated.len() };
        [targets.iter().filter_map(|target| self.get(*target).cloned()).collect(), self.outdated.split_off(keep)]
    }

    pub fn sweep(&mut self, now: StoreTime) {
        self.records.retain(|_, record| record.kept_until > now);
    }
}
