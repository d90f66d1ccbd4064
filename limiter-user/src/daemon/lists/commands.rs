//! Works out what `block`, `unblock`, `allow` and `disallow` would change, and what to tell the caller.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, anyhow, bail, ensure};
use limiter_ebpf::base::time::Nanos;

use super::{ClockMap, Lists, Origins};
use crate::{
    api::protocol::{Addition, Done},
    compile::lists::FOR_EVER,
    config::{Config, section::label},
    fleet::replica::DenyTarget,
    lists::{
        entries::{Edit, Kind, Owner, Terms},
        file::MAX_ENTRIES,
        protected::{Protected, Role},
        stored::Change,
    },
    types::{
        addresses::AddressRange,
        error::Hinted,
        text::{counted, grouped, printable, quoted, seconds},
        units::LONGEST,
    },
};

/// After removing up to this many entries, each is checked for others that still cover it.
const CHECKED: usize = 10;

pub fn describe(ranges: &[AddressRange]) -> String {
    match ranges {
        [range] => range.to_string(),
        _ => format!("{} entries", grouped(ranges.len() as u64)),
    }
}

/// Gives this host's owner of that name.
fn owner(name: Option<String>) -> Result<Owner> {
    let name = name.map(|name| label(64)(&name)).transpose().map_err(|why| anyhow!("--owner: {why}"))?;
    Ok(Owner { host: None, name })
}

/// The edits of one command, and the same as the store has them.
pub struct EntryChange {
    pub kind: Kind,
    pub owner: Option<Owner>,
    pub edits: Vec<(AddressRange, Edit)>,
    pub stored: Vec<Change>,
}

impl EntryChange {
    /// Gives the blocks that it makes or lifts, which a fleet shares.
    pub fn blocks(&self) -> Vec<DenyTarget> {
        let ranges: BTreeSet<_> =
            self.edits.iter().filter(|_| self.kind == Kind::Block).map(|&(range, _)| range).collect();
        ranges.into_iter().map(DenyTarget::Block).collect()
    }
}

/// What an `unblock` or a `disallow` was asked, and what it finds.
pub struct Removal {
    kind: Kind,
    pub owner: Option<Owner>,
    /// The first few of the ranges that were asked for.
    asked: Vec<AddressRange>,
    /// The entries and the bans in force that go.
    removed: Vec<AddressRange>,
    /// Every ban that goes, with those that are only remembered.
    pub unbans: Vec<AddressRange>,
}

impl Lists {
    /// Gives the entries that the named lists have now.
    pub fn expand(&self, config: &Config, names: &[String]) -> Result<Vec<AddressRange>> {
        if let Some(name) = names.iter().find(|&name| !config.has_list(name)) {
            bail!(config.no_such_list(&printable(name)));
        }
        let parts = self.configured.named.parts(names);
        ensure!(!parts.is_incomplete, Hinted::new("that list has not been loaded yet").fix("look at `status`"));
        Ok(parts.all().collect())
    }

    /// Plans a `block` or an `allow`. It is refused if it covers one of the `protected` addresses or the SSH client.
    pub fn plan_addition(
        &self,
        addition: Addition,
        protected: Option<Protected>,
        origins: &impl Origins,
        now: Nanos,
    ) -> Result<(EntryChange, Done)> {
        let Addition { kind, mut ranges, timed, duration, owner: name, reason, force, ssh_clients, .. } = addition;
        // The entries are grouped by how long they last.
        let mut groups: BTreeMap<Duration, Vec<_>> = BTreeMap::new();
        let longest = duration.map_or(Duration::MAX, |duration| duration.min(LONGEST));
        timed
            .iter()
            .for_each(|&(range, timeout)| groups.entry(timeout.min(longest).min(LONGEST)).or_default().push(range));
        groups.entry(longest).or_default().extend(&ranges);
        ranges.extend(timed.iter().map(|&(range, _)| range));
        ranges.sort_unstable();
        ranges.dedup();
        let held = Kind::BOTH.map(|kind| self.configured.len(kind) + self.entries.len(kind)).iter().sum::<usize>();
        ensure!(held + ranges.len() <= MAX_ENTRIES, "the lists can hold {} entries", grouped(MAX_ENTRIES as u64));
        let (owner, reason) = (owner(name)?, reason.filter(|reason| !reason.is_empty()));
        let reason = reason.map(|reason| label(200)(&reason)).transpose().map_err(|why| anyhow!("--reason: {why}"))?;
        if let Some(protected) = protected {
            let ssh = ssh_clients.into_iter().map(|address| (address, Role::SshClient)).collect();
            for protected in [ssh, protected] {
                if let Some((range, (address, role))) =
                    ranges.iter().find_map(|range| Some((range, protected.within(range).next()?)))
                {
                    bail!(
                        Hinted::new(format!("to block {range} would cut off {role}, {address}"))
                            .fix("leave that address out")
                            .fix("add --force")
                    );
                }
            }
        }

        let clock_map = ClockMap::new(now);
        let verb = if kind == Kind::Block { "blocked" } else { "allowed" };
        let time = duration.map(|duration| format!(" for {}", seconds(duration))).unwrap_or_default();
        let mut done = Done::new(format!("{verb} {}{time}", describe(&ranges)), false);
        if let (Kind::Block, [range]) = (kind, ranges.as_slice()) {
            let allowed = self.covering(Kind::Allow, |allow| allow.overlaps(range), origins, now);
            done.warnings
                .extend(allowed.map(|(allow, origin)| format!("{allow} is allowed by {origin}, and that wins")));
        }

        let (mut edits, mut stored, mut shortened) = (Vec::new(), Vec::new(), Vec::new());
        for (duration, ranges) in groups.into_iter().filter(|(_, ranges)| !ranges.is_empty()) {
            let until = if duration == Duration::MAX { FOR_EVER } else { clock_map.now.after(duration) };
            let terms = Arc::new(Terms { until, reason: reason.clone(), forced: force, owner: owner.clone() });
            let known = |range: &AddressRange| self.entries.of_owner(kind, range, &owner, clock_map.now);
            done.changed |= ranges.iter().any(|range| known(range).is_none_or(|known| *known != *terms));
            let before = |range| Some((range, known(&range)?.until));
            shortened.extend(ranges.iter().copied().filter_map(before).filter(|&(_, before)| before > until));
            edits.extend(ranges.iter().map(|&range| (range, Edit::Put(terms.clone()))));
            stored.push(clock_map.addition(kind, ranges, &terms));
        }
        if let [(range, until), more @ ..] = &shortened[..] {
            let left = if *until == FOR_EVER {
                "no end".into()
            } else {
                format!("{} left", seconds(until.since(clock_map.now)))
            };
            let more = if more.is_empty() { String::new() } else { format!(", and {}", counted(more.len(), "other")) };
            let hint =
                if kind == Kind::Block { "; blocks with different --owner names stand side by side" } else { "" };
            done.warnings
                .push(format!("this replaces a longer {} of {range}, which had {left}{more}{hint}", kind.name()));
        }
        Ok((EntryChange { kind, owner: Some(owner), edits, stored }, done))
    }

    pub fn plan_removal(
        &self,
        kind: Kind,
        mut ranges: Vec<AddressRange>,
        name: Option<String>,
        now: Nanos,
    ) -> Result<(EntryChange, Removal)> {
        let owner = name.map(|name| owner(Some(name))).transpose()?;
        let asked: Vec<_> = ranges.iter().copied().take(CHECKED).collect();
        let (mut unbans, mut lifted) = (Vec::new(), Vec::new());
        let ends_bans = kind == Kind::Block && owner.is_none();
        for (range, record) in ranges.iter().filter(|_| ends_bans).flat_map(|&range| self.bans.overlapping(range)) {
            unbans.push(range);
            lifted.extend((record.until > now).then_some(range));
        }
        let goes = |terms: &Terms| owner.as_ref().is_none_or(|owner| terms.owner == *owner);
        ranges.retain(|range| self.entries.get(kind, range, now).any(goes));
        let change = Change::Remove { kind, ranges: ranges.clone(), unbans: unbans.clone(), owner: owner.clone() };
        let stored = if ranges.is_empty() && unbans.is_empty() { Vec::new() } else { vec![change] };
        let edits = ranges.iter().map(|&range| (range, Edit::Remove(owner.clone()))).collect();
        ranges.append(&mut lifted);
        Ok((
            EntryChange { kind, owner: owner.clone(), edits, stored },
            Removal { kind, owner, asked, removed: ranges, unbans },
        ))
    }

    /// Tells what a removal has done, and what still covers its ranges.
    pub fn describe_removal(&self, removal: Removal, origins: &impl Origins, now: Nanos) -> Result<Done> {
        let Removal { kind, owner, asked, removed: ranges, .. } = removal;
        let state = if kind == Kind::Block { "blocked" } else { "allowed" };
        let remaining = asked.iter().filter_map(|range| {
            let (entry, origin) = self.covering(kind, |entry| entry.contains(range), origins, now)?;
            let part = if entry == *range { "by an entry".into() } else { format!("as part of {entry}") };
            Some(format!("{range} is still {state}, {part} from {origin}"))
        });
        let warnings: Vec<_> = remaining.collect();
        let message = match (ranges.is_empty(), warnings.first()) {
            // An owner, such as a jail, may ask for a block that has run out while another's has not.
            (true, Some(why)) if owner.is_none() => {
                let allow = (kind == Kind::Block).then_some("`allow` the address");
                bail!(allow.into_iter().fold(Hinted::new(why).fix("remove that entry"), Hinted::fix))
            }
            (true, _) => format!("nothing to remove: no such {} is in force", kind.name()),
            (false, Some(_)) if owner.is_some() => format!("removed that owner's block of {}", describe(&ranges)),
            (false, _) => format!("no longer {state}: {}", describe(&ranges)),
        };
        Ok(Done { warnings, ..Done::new(message, !ranges.is_empty()) })
    }

    /// Finds the first entry of a kind that passes `test`, and where it came from.
    fn covering(
        &self,
        kind: Kind,
        test: impl Fn(&AddressRange) -> bool + Copy,
        origins: &impl Origins,
        now: Nanos,
    ) -> Option<(AddressRange, String)> {
        let commands = self.entries.iter(kind, now).filter(|(range, _)| test(range));
        let origin = |(range, Terms { owner, .. }): (AddressRange, &Terms)| {
            let name = owner.name.as_deref().map(|name| format!(" of owner {}", quoted(name))).unwrap_or_default();
            (range, format!("a command{name}{}", origins.elsewhere(DenyTarget::Block(range), Some(owner))))
        };
        commands.map(origin).chain(self.configured.find(kind, test)).next()
    }
}
