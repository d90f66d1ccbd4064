//! Blocks and bans, between the ledger and the fleet's records.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Result, ensure};
use limiter_ebpf::{
    bans::{MAX_BANS, MAX_LENGTHS},
    clock::Nanos,
};

use super::{Daemon, Next};
use crate::{
    compile::lists::FOR_EVER,
    config::{AddressRange, units::LONGEST},
    daemon::ledger::Calendar,
    fleet::{
        Label, StoreTime,
        copy::Line,
        replica::{MAX_RECORDS, Record, Sanction, Target},
        session::{News, Outgoing},
    },
    guard::{
        bans,
        entries::{Kind, Terms},
    },
    store::Change,
    text::{grouped, seconds},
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
struct Clocks(StoreTime, Nanos);

impl Clocks {
    fn local(self, time: StoreTime) -> Nanos {
        self.1.after(time.since(self.0).min(LONGEST))
    }

    fn shared(self, time: Nanos) -> StoreTime {
        if time == FOR_EVER { StoreTime::NEVER } else { self.0 + time.since(self.1) }
    }
}

impl Daemon {
    /// Refuses more blocks than the fleet has room for.
    pub(in crate::daemon) fn check_fleet_room(&self, blocks: usize) -> Result<()> {
        ensure!(
            self.fleet.as_ref().is_none_or(|member| blocks <= member.copy.replica.room()),
            "a fleet shares up to {} blocks and bans\n  fix: give each host a list that large in block_files",
            grouped(MAX_RECORDS as u64)
        );
        Ok(())
    }

    /// Has changes made on this host sent to the others. Gives a warning if any will not reach them soon.
    pub(in crate::daemon) fn tell_fleet(&mut self, targets: Vec<Target>, lifted: bool) -> Option<String> {
        let member = self.fleet.as_mut().filter(|_| !targets.is_empty())?;
        let (mut targets, wide): (Vec<_>, Vec<_>) = targets.into_iter().partition(|target| target.can_travel());
        targets.truncate(if lifted { usize::MAX } else { member.copy.replica.room() });
        targets.iter().for_each(|&target| member.copy.replica.note(target, lifted));
        let lines: Vec<_> = targets.into_iter().map(|target| Line::Pending { target, lifted }).collect();
        let saved = member.copy.store.append(&lines);
        member.link.iter().for_each(|(link, _)| link.hurry());

        let wide = wide.first().filter(|_| !lifted).map(|(Target::Block(range) | Target::Ban(range))| {
            format!("{range} stays on this host: a fleet shares nothing wider than a /8, or a /16 in IPv6")
        });
        let late = member.outage.as_ref().map(|why| format!("the other hosts will hear of this later: {why}"));
        wide.or(late).or_else(|| saved.err().map(|error| format!("{error:#}")))
    }

    /// The other host on which a block or ban was made.
    pub(in crate::daemon) fn author(&self, target: Target) -> Option<&Label> {
        let copy = &self.fleet.as_ref()?.copy;
        let record = copy.replica.get(target).filter(|record| record.sanction.is_some())?;
        Some(&record.host).filter(|host| **host != copy.identity.host)
    }

    pub(super) fn trade_sanctions(&mut self, news: &mut News, outgoing: &mut Outgoing) -> Result<()> {
        let clocks @ Clocks(now, local) = Clocks(news.now(), self.now());
        let Some(member) = &mut self.fleet else { return Ok(()) };
        let (replica, ledger) = (&mut member.copy.replica, &self.ledger);
        if now.since(member.swept) > SWEEP {
            member.swept = now;
            replica.sweep(now);
        }
        let arrived = replica.merge(std::mem::take(&mut news.records), news.complete, now);
        let made = replica.record(BATCH, &member.copy.identity.host, now, |target| match target {
            Target::Block(range) => ledger.entries.get(Kind::Block, &range, local).map(|terms| Sanction {
                until: clocks.shared(terms.until),
                why: terms.reason.as_deref().map(Label::new),
                probation: None,
            }),
            Target::Ban(range) => ledger.bans.get(&range).filter(|ban| ban.until > local).map(|ban| Sanction {
                until: clocks.shared(ban.until),
                why: Some(Label::new(&ban.rule)),
                probation: Some((ban.length.as_millis() as u64, clocks.shared(ban.forgotten))),
            }),
        });
        [outgoing.records, outgoing.outdated] = replica.outgoing(BATCH, &mut fastrand::Rng::new());
        outgoing.more = replica.has_more();
        if arrived.is_empty() && made.is_empty() {
            return Ok(());
        }

        let mut changes = Vec::new();
        let enforced = self.take_in(&arrived, clocks, &mut changes);
        // The ledger first: a record that is in the copy is never taken in again.
        if !changes.is_empty() {
            self.ledger.store.append(&changes)?;
        }
        let lines: Vec<_> = arrived.into_iter().chain(made).map(Line::Record).collect();
        self.fleet.as_mut().map_or(Ok(()), |member| member.copy.store.append(&lines)).and(enforced)
    }

    /// Puts other hosts' records in force. None is forced, so this host's own addresses and gateways are spared.
    fn take_in(&mut self, records: &[Record], clocks: Clocks, changes: &mut Vec<Change>) -> Result<()> {
        let calendar = Calendar::new(clocks.1);
        let lengths = self.ban_lengths();
        let mut blocks: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (number, record) in records.iter().enumerate() {
            let sanction = record.sanction.as_ref().filter(|sanction| sanction.until > clocks.0);
            let (kind, range) = match record.target {
                Target::Block(range)
                    if sanction.is_none() && self.ledger.entries.get(Kind::Block, &range, clocks.1).is_none() =>
                {
                    continue;
                }
                Target::Block(range) => {
                    let terms = sanction.map(|Sanction { until, why, .. }| Terms {
                        until: if *until == StoreTime::NEVER { FOR_EVER } else { clocks.local(*until) },
                        reason: why.as_ref().map(ToString::to_string),
                        forced: false,
                    });
                    blocks.entry(terms).or_default().push(range);
                    (if sanction.is_some() { "block" } else { "unblock" }, range)
                }
                Target::Ban(range) => {
                    let Some(change) = self.take_ban(range, record, clocks, calendar) else { continue };
                    changes.push(change);
                    (if sanction.is_some() { "ban" } else { "unban" }, range)
                }
            };
            let left = sanction.filter(|sanction| sanction.until != StoreTime::NEVER);
            let left = left.map(|sanction| format!(" for {}", seconds(sanction.until.since(clocks.0))));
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
        let (mut stale, mut new_bulk) = (!blocks.is_empty(), many);
        for (terms, ranges) in blocks {
            if many {
                self.ledger.entries.restore(Kind::Block, &ranges, terms.clone());
            } else {
                new_bulk |= self.ledger.entries.set(Kind::Block, &ranges, terms.clone()).alters_bulk;
            }
            changes.push(match terms {
                Some(terms) => calendar.addition(Kind::Block, ranges, &terms),
                None => Change::Remove { kind: Kind::Block, ranges, pardons: Vec::new() },
            });
        }
        if many {
            self.ledger.entries.regroup();
        }
        stale |= self.ban_lengths().iter().zip(&lengths).any(|(now, before)| !now.is_subset(before));
        if !stale {
            return Ok(());
        }
        self.fleet.iter_mut().for_each(|member| member.behind = true);
        self.enforce_unsaved(Next { new_bulk, ..Next::default() })
    }

    /// Starts or ends a ban, unless it changes nothing or this host cannot have it.
    fn take_ban(&mut self, range: AddressRange, record: &Record, clocks: Clocks, calendar: Calendar) -> Option<Change> {
        let Some(Sanction { until, why, probation }) = &record.sanction else {
            self.ledger.bans.get(&range)?;
            self.ledger.bans.pardon(&range);
            _ = self.court.write(&mut self.kernel, range, None);
            return Some(Change::Remove { kind: Kind::Block, ranges: Vec::new(), pardons: vec![range] });
        };
        let (length, forgotten) = probation.filter(|_| *until > clocks.0)?;
        let ban = bans::Record {
            rule: why.as_ref()?.as_str().into(),
            length: Duration::from_millis(length).clamp(Duration::from_millis(1), LONGEST),
            until: clocks.local(*until),
            forgotten: clocks.local(forgotten.max(*until)),
        };
        let own =
            self.protected.iter().flat_map(|protected| protected.within(&range)).any(|(own, _)| range == own.into());
        let mut lengths = self.ban_lengths()[range.family.index()].clone();
        lengths.extend(range.length());
        let has_room = lengths.len() <= MAX_LENGTHS && self.ledger.bans.serving() < MAX_BANS as usize;
        if own || !has_room || self.court.write(&mut self.kernel, range, Some(&ban)).is_err() {
            self.court.refused += u64::from(!own);
            return None;
        }
        self.ledger.bans.restore(range, ban.clone());
        Some(calendar.ban(range, &ban))
    }

    /// By family, the prefix lengths of the bans that are in force or that a rule can make.
    fn ban_lengths(&self) -> [BTreeSet<u8>; 2] {
        let mut lengths = self.ledger.bans.lengths();
        for prefixes in self.court.prefixes() {
            lengths.iter_mut().zip(prefixes).for_each(|(lengths, length)| _ = lengths.insert(length));
        }
        lengths
    }
}
