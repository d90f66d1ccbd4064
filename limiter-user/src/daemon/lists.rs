//! `block`, `unblock`, `allow` and `disallow`.

use anyhow::{Result, anyhow, bail, ensure};

use super::{Daemon, Next, ledger::Calendar};
use crate::{
    compile::lists::FOR_EVER,
    config::{AddressRange, list::MAX_ENTRIES, section::label, units::LONGEST},
    fleet::replica::Target,
    guard::entries::{Kind, Terms},
    host::protected::Role,
    protocol::{Addition, Done},
    store::Change,
    text::{grouped, seconds},
};

/// After removing up to this many entries, each is checked for others that still cover it.
const CHECKED: usize = 10;

pub(super) fn describe(ranges: &[AddressRange]) -> String {
    match ranges {
        [range] => range.to_string(),
        _ => format!("{} entries", grouped(ranges.len() as u64)),
    }
}

impl Daemon {
    pub(super) fn add(&mut self, addition: Addition) -> Result<Done> {
        let Addition { kind, mut ranges, lasting, reason, force, ssh_clients } = addition;
        ranges.sort_unstable();
        ranges.dedup();
        let held = Kind::BOTH.map(|kind| self.sources.len(kind) + self.ledger.entries.len(kind)).iter().sum::<usize>();
        ensure!(held + ranges.len() <= MAX_ENTRIES, "the lists can hold {} entries", grouped(MAX_ENTRIES as u64));
        let shared: Vec<_> = ranges.iter().filter(|_| kind == Kind::Block && self.fleet.is_some()).copied().collect();
        self.check_fleet_room(shared.len())?;
        let reason = reason.filter(|reason| !reason.is_empty());
        let reason = reason.map(|reason| label(200)(&reason)).transpose().map_err(|why| anyhow!("--reason: {why}"))?;
        if kind == Kind::Block && !force {
            let ssh = ssh_clients.into_iter().map(|address| (address, Role::SshClient)).collect();
            for protected in [ssh, self.discover_protected()?] {
                if let Some((range, (address, role))) =
                    ranges.iter().find_map(|range| Some((range, protected.within(range).next()?)))
                {
                    bail!(
                        "to block {range} would cut off {role}, {address}\n  fix: leave that address out\n   or: add --force"
                    );
                }
            }
        }

        let calendar = Calendar::new(self.now());
        let until = lasting.map_or(FOR_EVER, |lasting| calendar.now.after(lasting.min(LONGEST)));
        let terms = Terms { until, reason, forced: force };
        let verb = if kind == Kind::Block { "blocked" } else { "allowed" };
        let time = lasting.map(|lasting| format!(" for {}", seconds(lasting))).unwrap_or_default();
        let mut done = Done::new(format!("{verb} {}{time}", describe(&ranges)));
        if let (Kind::Block, [range]) = (kind, ranges.as_slice()) {
            let allowed = self.covering(Kind::Allow, |allow| allow.overlaps(range));
            done.warnings
                .extend(allowed.map(|(allow, origin)| format!("{allow} is allowed by {origin}, and that wins")));
        }
        self.change_entries(kind, &ranges, Some(terms.clone()), calendar.addition(kind, ranges.clone(), &terms))?;
        done.warnings.extend(self.tell_fleet(shared.into_iter().map(Target::Block).collect(), false));
        Ok(done)
    }

    pub(super) fn remove(&mut self, kind: Kind, mut ranges: Vec<AddressRange>) -> Result<Done> {
        let now = self.now();
        let asked: Vec<_> = ranges.iter().copied().take(CHECKED).collect();
        let (mut pardons, mut lifted) = (Vec::new(), Vec::new());
        for (range, record) in
            ranges.iter().filter(|_| kind == Kind::Block).flat_map(|&range| self.ledger.bans.overlapping(range))
        {
            pardons.push(range);
            lifted.extend((record.until > now).then_some(range));
        }
        ranges.retain(|range| self.ledger.entries.get(kind, range, now).is_some());
        let change = Change::Remove { kind, ranges: ranges.clone(), pardons: pardons.clone() };
        if !ranges.is_empty() {
            self.change_entries(kind, &ranges, None, change)?;
        } else if !pardons.is_empty() {
            self.ledger.store.commit(&[change])?;
        }
        let unblocked = ranges.iter().filter(|_| kind == Kind::Block).copied().map(Target::Block);
        let untold = self.tell_fleet(unblocked.chain(pardons.iter().copied().map(Target::Ban)).collect(), true);
        for range in pardons {
            self.ledger.bans.pardon(&range);
            self.court.write(&mut self.kernel, range, None)?;
        }
        ranges.append(&mut lifted);

        let state = if kind == Kind::Block { "blocked" } else { "allowed" };
        let remaining = asked.iter().filter_map(|range| {
            let (entry, origin) = self.covering(kind, |entry| entry.contains(range))?;
            Some(format!("{range} is still {state}, as part of {entry} from {origin}"))
        });
        let warnings: Vec<_> = remaining.collect();
        let message = match (ranges.is_empty(), warnings.first()) {
            (true, Some(why)) => bail!(
                "{why}\n  fix: remove that entry{}",
                if kind == Kind::Block { "\n   or: `allow` the address" } else { "" }
            ),
            (true, None) => format!("nothing to remove: no such {} is in force", kind.name()),
            (false, _) => format!("no longer {state}: {}", describe(&ranges)),
        };
        Ok(Done { message, warnings: warnings.into_iter().chain(untold).collect() })
    }

    fn change_entries(
        &mut self,
        kind: Kind,
        ranges: &[AddressRange],
        terms: Option<Terms>,
        stored: Change,
    ) -> Result<()> {
        let change = self.ledger.entries.set(kind, ranges, terms);
        let next = Next { new_bulk: change.alters_bulk, ..Next::default() };
        self.enforce(next, |ledger| ledger.store.commit(&[stored])).inspect_err(|_| self.ledger.entries.undo(change))
    }

    /// The first entry of a kind that passes `test`, and where it came from.
    fn covering(&self, kind: Kind, test: impl Fn(&AddressRange) -> bool + Copy) -> Option<(AddressRange, String)> {
        let commands = self.ledger.entries.iter(kind, self.now()).filter(|(range, _)| test(range));
        commands.map(|(range, _)| (range, "a command".to_owned())).chain(self.sources.find(kind, test)).next()
    }
}
