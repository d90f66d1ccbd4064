//! Keeps this host's blocks and bans in step with the fleet's records.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Result, ensure};
use limiter_ebpf::{
    abi::bans::{MAX_BANS, MAX_LENGTHS},
    base::time::Nanos,
    net::address::SourceKind,
};

use crate::{
    bans,
    compile::lists::FOR_EVER,
    daemon::{Daemon, change::Next, list_state::ClockMap},
    fleet::{
        Label, StoreTime,
        copy::CacheRecord,
        replica::{Author, DenyEntry, DenyTarget, Key, MAX_RECORDS, Record},
        session::{Outgoing, Update},
    },
    lists::{
        entries::{Edit, Kind, Owner, Terms},
        stored::Change,
    },
    types::{
        addresses::AddressRange,
        error::Hinted,
        text::{grouped, seconds},
        units::LONGEST,
    },
};

/// The most records that are sent in one beat.
const BATCH: usize = 4096;
/// Past this many different terms, to rebuild the lists once is quicker than to change them for each.
const FEW: usize = 16;
/// The most blocks and bans of one beat that are logged by name.
const LOGGED: usize = 5;
const SWEEP: Duration = Duration::from_secs(60);

/// The store's clock and the kernel's at one moment. Deadlines cross between hosts as the time that is left.
#[derive(Clone, Copy)]
struct StoreClock(StoreTime, Nanos);

impl StoreClock {
    fn local(self, time: StoreTime) -> Nanos {
        self.1.after(time.since(self.0).min(LONGEST))
    }

    fn shared(self, time: Nanos) -> StoreTime {
        if time == FOR_EVER { StoreTime::NEVER } else { self.0 + time.since(self.1) }
    }
}

/// What has been done on this host, and by the owner of which name.
pub enum Note {
    Made(Option<String>),
    Lifted(Option<String>),
    LiftedAll,
}

/// The owner that a record's block has in the lists of the host `own_id`.
fn owner_of(author: Option<&Author>, own_id: &str) -> Owner {
    let host = author.map_or("", |author| author.host.as_str());
    let name = author.and_then(|author| author.owner.as_ref()).map(ToString::to_string);
    Owner { host: (host != own_id).then(|| host.into()), name }
}

impl Daemon {
    /// Refuses more blocks than the fleet has room for.
    pub(in crate::daemon) fn check_fleet_room(&self, blocks: usize) -> Result<()> {
        ensure!(
            self.fleet.as_ref().is_none_or(|member| blocks <= member.copy.replica.room()),
            Hinted::new(format!("a fleet shares up to {} blocks and bans", grouped(MAX_RECORDS as u64)))
                .fix("give each host a list that large in block_files")
        );
        Ok(())
    }

    /// Has changes made on this host sent to the others. Gives a warning if any will not reach them soon.
    pub(in crate::daemon) fn tell_fleet(&mut self, targets: Vec<DenyTarget>, note: Note) -> Option<String> {
        let member = self.fleet.as_mut().filter(|_| !targets.is_empty())?;
        let host = Label::new(&member.copy.identity.id);
        let author = |owner: Option<String>| Some(Author { host, owner: owner.as_deref().map(Label::new) });
        let (author, lifted) = match note {
            Note::Made(owner) => (author(owner), false),
            Note::Lifted(owner) => (author(owner), true),
            Note::LiftedAll => (None, true),
        };
        let (mut targets, wide): (Vec<_>, Vec<_>) = targets.into_iter().partition(|target| target.can_travel());
        targets.truncate(if lifted { usize::MAX } else { member.copy.replica.room() });
        targets.iter().for_each(|&target| member.copy.replica.note((target, author.clone()), lifted));
        let lines: Vec<_> =
            targets.into_iter().map(|target| CacheRecord::Pending { target, lifted, author: author.clone() }).collect();
        let saved = member.copy.store.append(&lines);
        member.link.iter().for_each(|(link, _)| link.hurry());

        let wide = wide.first().filter(|_| !lifted).map(|(DenyTarget::Block(range) | DenyTarget::Ban(range))| {
            format!("{range} stays on this host: a fleet shares nothing wider than a /8, or a /16 in IPv6")
        });
        let late = member.outage.as_ref().map(|why| format!("the other hosts will hear of this later: {why}"));
        wide.or(late).or_else(|| saved.err().map(|error| format!("{error:#}")))
    }

    /// The other host on which an owner's block was made, or the longest ban.
    pub(in crate::daemon) fn author(&self, target: DenyTarget, owner: Option<&Owner>) -> Option<&Label> {
        let copy = &self.fleet.as_ref()?.copy;
        let owner_of = |record: &Record| owner_of(record.author.as_ref(), &copy.identity.id);
        // The first release wrote no authors or owners, and told hosts apart by their names.
        let is_of = |record: &Record, owner: &Owner| {
            owner_of(record) == *owner || record.author.is_none() && owner.is_default()
        };
        let records = copy.replica.get(target).filter(|record| owner.is_none_or(|owner| is_of(record, owner)));
        let rank = |record: &Record| Some((owner.is_some() && record.author.is_some(), record.entry.as_ref()?.until));
        let (_, record) = records.filter_map(|record| Some((rank(record)?, record))).max()?;
        let is_own =
            record.author.as_ref().map_or(record.host == copy.identity.host, |_| owner_of(record).host.is_none());
        (!is_own).then_some(&record.host)
    }

    pub(super) fn exchange_entries(&mut self, update: &mut Update, outgoing: &mut Outgoing) -> Result<()> {
        let clocks @ StoreClock(now, local) = StoreClock(update.now(), self.now());
        let Some(member) = &mut self.fleet else { return Ok(()) };
        let (replica, list_state) = (&mut member.copy.replica, &self.list_state);
        if now.since(member.swept) > SWEEP {
            member.swept = now;
            replica.sweep(now);
        }
        let arrived = replica.merge(std::mem::take(&mut update.records), update.complete, now);
        let identity = &member.copy.identity;
        // The first release noted a block with no author.
        let owner = |author: Option<&Author>| author.map(|it| owner_of(Some(it), &identity.id)).unwrap_or_default();
        let made = replica.record(BATCH, &identity.host, now, |(target, author)| match *target {
            DenyTarget::Block(range) => list_state
                .entries
                .of_owner(Kind::Block, &range, &owner(author.as_ref()), local)
                .map(|terms| DenyEntry {
                    until: clocks.shared(terms.until),
                    why: terms.reason.as_deref().map(Label::new),
                    probation: None,
                }),
            DenyTarget::Ban(range) => {
                list_state.bans.get(&range).filter(|ban| ban.until > local).map(|ban| DenyEntry {
                    until: clocks.shared(ban.until),
                    why: Some(Label::new(&ban.rule)),
                    probation: Some((ban.length.as_millis() as u64, clocks.shared(ban.forgotten))),
                })
            }
        });
        [outgoing.records, outgoing.outdated] = replica.outgoing(BATCH, &mut fastrand::Rng::new());
        outgoing.more = replica.has_more();
        if arrived.is_empty() && made.is_empty() {
            return Ok(());
        }

        let mut changes = Vec::new();
        let enforced = self.take_in(&arrived, clocks, &mut changes);
        // The host's own store is written first, since a record that is in the copy is never taken in again.
        if !changes.is_empty() {
            self.list_state.store.append(&changes)?;
        }
        let lines: Vec<_> = arrived.into_iter().chain(made).map(CacheRecord::Record).collect();
        self.fleet.as_mut().map_or(Ok(()), |member| member.copy.store.append(&lines)).and(enforced)
    }

    /// Puts other hosts' records in force. None is forced, so this host's own addresses and gateways are spared.
    fn take_in(&mut self, records: &[Record], clocks: StoreClock, changes: &mut Vec<Change>) -> Result<()> {
        let clock_map = ClockMap::new(clocks.1);
        let lengths = self.ban_lengths();
        let mut blocks: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (number, record) in records.iter().enumerate() {
            let entry = record.entry.as_ref().filter(|entry| entry.until > clocks.0);
            let (kind, range) = match record.target {
                DenyTarget::Block(range) => {
                    let edits = self.block_edits(range, record, clocks);
                    if edits.is_empty() {
                        continue;
                    }
                    edits.into_iter().for_each(|edit| blocks.entry(edit).or_default().push(range));
                    (if entry.is_some() { "block" } else { "unblock" }, range)
                }
                DenyTarget::Ban(range) => {
                    let Some(change) = self.take_ban(range, record, clocks, clock_map) else { continue };
                    changes.push(change);
                    (if entry.is_some() { "ban" } else { "unban" }, range)
                }
            };
            let left = entry.filter(|entry| entry.until != StoreTime::NEVER);
            let left = left.map(|entry| format!(" for {}", seconds(entry.until.since(clocks.0))));
            let message = format!("{kind} of {range}{}, from host {}", left.unwrap_or_default(), record.host);
            if number < LOGGED {
                log::info!("{message}");
            }
            self.events.publish_unlogged(kind, range, message);
        }
        if records.len() > LOGGED {
            log::info!("{} blocks, bans and lifts have come from the fleet", grouped(records.len() as u64));
        }

        let many = blocks.len() > FEW;
        let mut stale = !blocks.is_empty();
        for (edit, ranges) in blocks {
            if many {
                ranges.iter().for_each(|&range| _ = self.list_state.entries.restore(Kind::Block, range, &edit));
            } else {
                let edits = ranges.iter().map(|&range| (range, edit.clone()));
                self.list_state.entries.set(Kind::Block, edits);
            }
            changes.push(match edit {
                Edit::Put(terms) => clock_map.addition(Kind::Block, ranges, &terms),
                Edit::Remove(owner) => Change::Remove { kind: Kind::Block, ranges, unbans: Vec::new(), owner },
            });
        }
        if many {
            self.list_state.entries.regroup();
        }
        stale |= self.ban_lengths().iter().zip(&lengths).any(|(now, before)| !now.is_subset(before));
        if !stale {
            return Ok(());
        }
        self.fleet.iter_mut().for_each(|member| member.behind = true);
        self.apply(Next::default())
    }

    /// What a record that has just arrived does to the blocks of its range.
    fn block_edits(&self, range: AddressRange, record: &Record, clocks: StoreClock) -> Vec<Edit> {
        let Some(copy) = self.fleet.as_ref().map(|member| &member.copy) else { return Vec::new() };
        let owner = owner_of(record.author.as_ref(), &copy.identity.id);
        let entry = record.entry.as_ref().filter(|entry| entry.until > clocks.0);
        // A record with no author ends the blocks of every owner who has not spoken since.
        let has_spoken = |Owner { host, name }: &Owner| {
            let author = Author {
                host: Label::new(host.as_ref().unwrap_or(&copy.identity.id)),
                owner: name.as_deref().map(Label::new),
            };
            let key: Key = (record.target, Some(author));
            copy.replica.is_pending(&key) || copy.replica.get(record.target).any(|later| later.author == key.1)
        };
        let ends = |other: &Owner| {
            if *other == owner { entry.is_none() } else { record.author.is_none() && !has_spoken(other) }
        };
        let ended = self.list_state.entries.get(Kind::Block, &range, clocks.1).filter(|terms| ends(&terms.owner));
        let put = entry.map(|DenyEntry { until, why, .. }| Terms {
            until: if *until == StoreTime::NEVER { FOR_EVER } else { clocks.local(*until) },
            reason: why.as_ref().map(ToString::to_string),
            forced: false,
            owner: owner.clone(),
        });
        ended
            .map(|terms| Edit::Remove(Some(terms.owner.clone())))
            .chain(put.map(|terms| Edit::Put(terms.into())))
            .collect()
    }

    /// Puts the longest of the hosts' bans of a range in force, or ends the ban after a lift, unless that changes
    /// nothing or this host cannot have it.
    fn take_ban(
        &mut self,
        range: AddressRange,
        record: &Record,
        clocks: StoreClock,
        clock_map: ClockMap,
    ) -> Option<Change> {
        let copy = &self.fleet.as_ref()?.copy;
        let entries = copy.replica.get(record.target).filter_map(|record| record.entry.clone());
        let Some(DenyEntry { until, why, probation }) = &entries.max() else {
            let own = Author { host: Label::new(&copy.identity.id), owner: None };
            self.list_state.bans.get(&range).filter(|_| !copy.replica.is_pending(&(record.target, Some(own))))?;
            self.list_state.bans.unban(&range);
            _ = self.ban_manager.write(&mut self.kernel, range, None);
            return Some(Change::Remove { kind: Kind::Block, ranges: Vec::new(), unbans: vec![range], owner: None });
        };
        if record.author.is_some()
            && self.list_state.bans.get(&range).is_some_and(|ban| ban.until >= clocks.local(*until))
        {
            return None;
        }
        let (length, forgotten) = probation.filter(|_| *until > clocks.0)?;
        let ban = bans::BanRecord {
            rule: why.as_ref()?.as_str().into(),
            length: Duration::from_millis(length).clamp(Duration::from_millis(1), LONGEST),
            until: clocks.local(*until),
            forgotten: clocks.local(forgotten.max(*until)),
        };
        let own =
            self.protected.iter().flat_map(|protected| protected.within(&range)).any(|(own, _)| range == own.into());
        let mut lengths = self.ban_lengths()[range.source_kind().index()].clone();
        lengths.extend(range.length());
        let has_room = lengths.len() <= MAX_LENGTHS && self.list_state.bans.active() < MAX_BANS as usize;
        if own || !has_room || self.ban_manager.write(&mut self.kernel, range, Some(&ban)).is_err() {
            self.ban_manager.refused += u64::from(!own);
            return None;
        }
        self.list_state.bans.restore(range, ban.clone());
        Some(clock_map.ban(range, &ban))
    }

    /// By kind of source, the prefix lengths of the bans that are in force or that a rule can make.
    fn ban_lengths(&self) -> [BTreeSet<u8>; 3] {
        let mut lengths = self.list_state.bans.lengths();
        for prefixes in self.ban_manager.prefixes() {
            lengths
                .iter_mut()
                .zip(SourceKind::ALL)
                .for_each(|(lengths, kind)| _ = lengths.insert(kind.length(prefixes)));
        }
        lengths
    }
}
