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

use super::Member;
use crate::{
    bans,
    compile::lists::FOR_EVER,
    daemon::{
        bans::BanManager,
        core::Core,
        lists::{ClockMap, Lists, Origins},
    },
    fleet::{
        Label, StoreTime,
        copy::CacheRecord,
        replica::{Author, DenyEntry, DenyTarget, Key, MAX_RECORDS, Record},
        session::{Outgoing, Update},
    },
    linux::bpf::Datapath,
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

/// The most records that are sent in one exchange.
const BATCH: usize = 4096;
/// Past this many different terms, to rebuild the lists once is quicker than to change them for each.
const FEW: usize = 16;
/// The most blocks and bans of one exchange that are logged by name.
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

/// Gives the owner that a record's block has in the lists of the host `own_id`.
fn owner_of(author: Option<&Author>, own_id: &str) -> Owner {
    let host = author.map_or("", |author| author.host.as_str());
    let name = author.and_then(|author| author.owner.as_ref()).map(ToString::to_string);
    Owner { host: (host != own_id).then(|| host.into()), name }
}

/// This host's own lists and bans, which the fleet's records change.
pub struct Local<'a, K> {
    pub lists: &'a mut Lists,
    pub bans: &'a mut BanManager,
    pub core: &'a mut Core<K>,
}

impl Origins for Option<Member> {
    fn elsewhere(&self, target: DenyTarget, owner: Option<&Owner>) -> String {
        let host = self.as_ref().and_then(|member| member.author(target, owner));
        host.map(|host| format!(" on {host}")).unwrap_or_default()
    }
}

impl Member {
    /// Refuses more blocks than the fleet has room for.
    pub fn check_room(&self, blocks: usize) -> Result<()> {
        ensure!(
            blocks <= self.copy.replica.room(),
            Hinted::new(format!("a fleet shares up to {} blocks and bans", grouped(MAX_RECORDS as u64)))
                .fix("give each host a list that large in block_files")
        );
        Ok(())
    }

    /// Has changes made on this host sent to the others. Gives a warning if any will not reach them soon.
    pub fn tell(&mut self, targets: Vec<DenyTarget>, note: Note) -> Option<String> {
        targets.first()?;
        let host = Label::new(&self.copy.identity.id);
        let author = |owner: Option<String>| Some(Author { host, owner: owner.as_deref().map(Label::new) });
        let (author, lifted) = match note {
            Note::Made(owner) => (author(owner), false),
            Note::Lifted(owner) => (author(owner), true),
            Note::LiftedAll => (None, true),
        };
        let (mut targets, wide): (Vec<_>, Vec<_>) = targets.into_iter().partition(|target| target.can_travel());
        targets.truncate(if lifted { usize::MAX } else { self.copy.replica.room() });
        targets.iter().for_each(|&target| self.copy.replica.note((target, author.clone()), lifted));
        let lines: Vec<_> =
            targets.into_iter().map(|target| CacheRecord::Pending { target, lifted, author: author.clone() }).collect();
        let saved = self.copy.store.append(&lines);
        self.link.iter().for_each(|(link, _)| link.hurry());

        let wide = wide.first().filter(|_| !lifted).map(|(DenyTarget::Block(range) | DenyTarget::Ban(range))| {
            format!("{range} stays on this host: a fleet shares nothing wider than a /8, or a /16 in IPv6")
        });
        let late = self.outage.as_ref().map(|why| format!("the other hosts will hear of this later: {why}"));
        wide.or(late).or_else(|| saved.err().map(|error| format!("{error:#}")))
    }

    /// Gives the other host on which an owner's block was made, or the longest ban.
    fn author(&self, target: DenyTarget, owner: Option<&Owner>) -> Option<&Label> {
        let copy = &self.copy;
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

    pub(super) fn exchange_entries(
        &mut self,
        local: &mut Local<impl Datapath>,
        update: &mut Update,
        outgoing: &mut Outgoing,
    ) -> Result<()> {
        let clocks @ StoreClock(now, coarse) = StoreClock(update.now(), local.core.now());
        let (replica, lists) = (&mut self.copy.replica, &local.lists);
        if now.since(self.swept) > SWEEP {
            self.swept = now;
            replica.sweep(now);
        }
        let arrived = replica.merge(std::mem::take(&mut update.records), update.complete, now);
        let identity = &self.copy.identity;
        // The first release noted a block with no author.
        let owner = |author: Option<&Author>| author.map(|it| owner_of(Some(it), &identity.id)).unwrap_or_default();
        let made = replica.record(BATCH, &identity.host, now, |(target, author)| match *target {
            DenyTarget::Block(range) => {
                lists.entries.of_owner(Kind::Block, &range, &owner(author.as_ref()), coarse).map(|terms| DenyEntry {
                    until: clocks.shared(terms.until),
                    why: terms.reason.as_deref().map(Label::new),
                    probation: None,
                    spoofable: false,
                })
            }
            DenyTarget::Ban(range) => lists.bans.get(&range).filter(|ban| ban.until > coarse).map(|ban| DenyEntry {
                until: clocks.shared(ban.until),
                why: Some(Label::new(&ban.rule)),
                probation: Some((ban.length.as_millis() as u64, clocks.shared(ban.forgotten))),
                spoofable: ban.is_spoofable,
            }),
        });
        [outgoing.records, outgoing.outdated] = replica.outgoing(BATCH, &mut fastrand::Rng::new());
        outgoing.more = replica.has_more();
        if arrived.is_empty() && made.is_empty() {
            return Ok(());
        }

        let mut changes = Vec::new();
        self.take_in(local, &arrived, clocks, &mut changes);
        // The host's own store is written first, since a record that is in the copy is never taken in again.
        if !changes.is_empty() {
            local.lists.store.append(&changes)?;
        }
        let lines: Vec<_> = arrived.into_iter().chain(made).map(CacheRecord::Record).collect();
        self.copy.store.append(&lines)
    }

    /// Takes other hosts' records into the lists. None is forced, so this host's own addresses and gateways are spared.
    fn take_in(
        &self,
        local: &mut Local<impl Datapath>,
        records: &[Record],
        clocks: StoreClock,
        changes: &mut Vec<Change>,
    ) {
        let clock_map = ClockMap::new(clocks.1);
        let lengths = local.ban_lengths();
        let mut blocks: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (number, record) in records.iter().enumerate() {
            let entry = record.entry.as_ref().filter(|entry| entry.until > clocks.0);
            let (kind, range) = match record.target {
                DenyTarget::Block(range) => {
                    let edits = self.block_edits(local, range, record, clocks);
                    if edits.is_empty() {
                        continue;
                    }
                    edits.into_iter().for_each(|edit| blocks.entry(edit).or_default().push(range));
                    (if entry.is_some() { "block" } else { "unblock" }, range)
                }
                DenyTarget::Ban(range) => {
                    let Some(change) = self.take_ban(local, range, record, clocks, clock_map) else { continue };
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
            local.core.events.publish_unlogged(kind, range, message);
        }
        if records.len() > LOGGED {
            log::info!("{} blocks, bans and lifts have come from the fleet", grouped(records.len() as u64));
        }

        let many = blocks.len() > FEW;
        let has_new_length = local.ban_lengths().iter().zip(&lengths).any(|(now, before)| !now.is_subset(before));
        if has_new_length || !blocks.is_empty() {
            local.lists.get_ahead(clocks.1);
        }
        for (edit, ranges) in blocks {
            if many {
                ranges.iter().for_each(|&range| _ = local.lists.entries.restore(Kind::Block, range, &edit));
            } else {
                let edits = ranges.iter().map(|&range| (range, edit.clone()));
                local.lists.entries.set(Kind::Block, edits);
            }
            changes.push(match edit {
                Edit::Put(terms) => clock_map.addition(Kind::Block, ranges, &terms),
                Edit::Remove(owner) => Change::Remove { kind: Kind::Block, ranges, unbans: Vec::new(), owner },
            });
        }
        if many {
            local.lists.entries.regroup();
        }
    }

    /// Works out what a record that has just arrived does to the blocks of its range.
    fn block_edits(
        &self,
        local: &Local<impl Datapath>,
        range: AddressRange,
        record: &Record,
        clocks: StoreClock,
    ) -> Vec<Edit> {
        let copy = &self.copy;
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
        let ended = local.lists.entries.get(Kind::Block, &range, clocks.1).filter(|terms| ends(&terms.owner));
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
        &self,
        local: &mut Local<impl Datapath>,
        range: AddressRange,
        record: &Record,
        clocks: StoreClock,
        clock_map: ClockMap,
    ) -> Option<Change> {
        let copy = &self.copy;
        let entries = copy.replica.get(record.target).filter_map(|record| record.entry.clone());
        let Some(DenyEntry { until, why, probation, spoofable }) = &entries.max() else {
            let own = Author { host: Label::new(&copy.identity.id), owner: None };
            local.lists.bans.get(&range).filter(|_| !copy.replica.is_pending(&(record.target, Some(own))))?;
            local.bans.unban(range, &mut local.lists.bans, &mut local.core.kernel);
            return Some(Change::Remove { kind: Kind::Block, ranges: Vec::new(), unbans: vec![range], owner: None });
        };
        if record.author.is_some() && local.lists.bans.get(&range).is_some_and(|ban| ban.until >= clocks.local(*until))
        {
            return None;
        }
        let (length, forgotten) = probation.filter(|_| *until > clocks.0)?;
        let ban = bans::BanRecord {
            rule: why.as_ref()?.as_str().into(),
            length: Duration::from_millis(length).clamp(Duration::from_millis(1), LONGEST),
            until: clocks.local(*until),
            forgotten: clocks.local(forgotten.max(*until)),
            is_spoofable: *spoofable,
        };
        let own = local
            .lists
            .protected
            .iter()
            .flat_map(|protected| protected.within(&range))
            .any(|(own, _)| range == own.into());
        let mut lengths = local.ban_lengths()[range.source_kind().index()].clone();
        lengths.extend(range.length());
        let has_room = lengths.len() <= MAX_LENGTHS && local.lists.bans.active() < MAX_BANS as usize;
        if own || !has_room || local.bans.write(&mut local.core.kernel, range, &ban).is_err() {
            local.bans.refused += u64::from(!own);
            return None;
        }
        local.lists.bans.restore(range, ban.clone());
        Some(clock_map.ban(range, &ban))
    }
}

impl<K> Local<'_, K> {
    /// Gives, by kind of source, the prefix lengths of the bans that are in force or that a rule can make.
    fn ban_lengths(&self) -> [BTreeSet<u8>; 3] {
        let mut lengths = self.lists.bans.lengths();
        for prefixes in self.bans.prefixes() {
            lengths
                .iter_mut()
                .zip(SourceKind::ALL)
                .for_each(|(lengths, kind)| _ = lengths.insert(kind.length(prefixes)));
        }
        lengths
    }
}
