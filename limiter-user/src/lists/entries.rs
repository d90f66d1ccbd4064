//! The blocks and allows that were made by command.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    sync::Arc,
};

use limiter_ebpf::{abi::policy::Listing, base::time::Nanos};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{compile::lists::Listed, types::addresses::AddressRange};

/// Up to this many entries are compiled anew with every change, in a few milliseconds. More join the bulk list.
pub const MAX_RECENT: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Allow,
    Block,
}

impl Kind {
    pub const BOTH: [Self; 2] = [Self::Allow, Self::Block];

    pub fn name(self) -> &'static str {
        if self == Self::Allow { "allow" } else { "block" }
    }

    pub fn listing(self, forced: bool) -> u32 {
        match self {
            Self::Allow => Listing::ALLOW,
            Self::Block if forced => Listing::FORCED_BLOCK,
            Self::Block => Listing::BLOCK,
        }
    }
}

/// Whose a block is. Each owner's block of a range stands by itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Owner {
    /// The id of another host of the fleet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// What `--owner` gave.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

impl Owner {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

/// Shared by the entries of one command.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Terms {
    pub until: Nanos,
    pub reason: Option<String>,
    pub forced: bool,
    pub owner: Owner,
}

/// What a command does to one range. Removals sort first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Edit {
    /// This removes one owner's entry, or everyone's.
    Remove(Option<Owner>),
    /// This replaces what the same owner had.
    Put(Arc<Terms>),
}

/// The terms of each owner of a range, which nearly always has one.
type Owners = SmallVec<Arc<Terms>, 1>;

#[derive(Debug, Default)]
pub struct Entries {
    /// The entries, by kind.
    all: [BTreeMap<AddressRange, Owners>; 2],
    /// The number of ranges that end at each time, by kind.
    deadlines: [BTreeMap<Nanos, usize>; 2],
    /// The entries that are not in the bulk list.
    recent: BTreeSet<(Kind, AddressRange)>,
    bulk_version: u64,
}

/// A change that can still be taken back.
#[derive(Debug)]
pub struct Undo {
    kind: Kind,
    before: Vec<(AddressRange, Owners)>,
    recent: BTreeSet<(Kind, AddressRange)>,
    bulk_version: u64,
}

impl Entries {
    pub fn set(&mut self, kind: Kind, edits: impl IntoIterator<Item = (AddressRange, Edit)>) -> Undo {
        let mut change =
            Undo { kind, before: Vec::new(), recent: self.recent.clone(), bulk_version: self.bulk_version };
        let mut overflows = false;
        for (range, edit) in edits {
            let old = self.restore(kind, range, &edit);
            let was_recent = self.recent.remove(&(kind, range));
            self.bulk_version += u64::from(!old.is_empty() && !was_recent);
            if self.all[kind as usize].contains_key(&range) && !overflows {
                self.recent.insert((kind, range));
                overflows = self.recent.len() > MAX_RECENT;
            }
            change.before.push((range, old));
        }
        if overflows {
            self.recent.clear();
            self.bulk_version += 1;
        }
        change
    }

    /// Works like [`Self::set`], for changes read from the store. [`Self::regroup`] follows the last. Gives what was
    /// there.
    pub fn restore(&mut self, kind: Kind, range: AddressRange, edit: &Edit) -> Owners {
        let (owner, added) = match edit {
            Edit::Put(terms) => (Some(&terms.owner), Some(terms.clone())),
            Edit::Remove(owner) => (owner.as_ref(), None),
        };
        let old = self.all[kind as usize].get(&range).into_iter().flatten();
        let others = old.filter(|terms| owner.is_some_and(|owner| terms.owner != *owner)).cloned();
        self.put(kind, range, others.chain(added).collect())
    }

    /// Makes the entries recent if they are few, so that to remove one does not rebuild the bulk list.
    pub fn regroup(&mut self) {
        self.bulk_version += 1;
        let few = Kind::BOTH.into_iter().filter(|&kind| self.len(kind) <= MAX_RECENT / 2);
        self.recent = few.flat_map(|kind| self.all[kind as usize].keys().map(move |&range| (kind, range))).collect();
    }

    fn put(&mut self, kind: Kind, range: AddressRange, owners: Owners) -> Owners {
        let (all, deadlines) = (&mut self.all[kind as usize], &mut self.deadlines[kind as usize]);
        let end = |owners: &Owners| owners.iter().map(|terms| terms.until).max();
        let old = if let Some(until) = end(&owners) {
            *deadlines.entry(until).or_default() += 1;
            all.insert(range, owners)
        } else {
            all.remove(&range)
        };
        let old = old.unwrap_or_default();
        end(&old).into_iter().for_each(|until| _ = deadlines.entry(until).and_modify(|count| *count -= 1));
        old
    }

    /// Says how many ranges are in force.
    pub fn count(&self, kind: Kind, now: Nanos) -> usize {
        self.len(kind) - self.deadlines[kind as usize].range(..=now).map(|(_, count)| count).sum::<usize>()
    }

    pub fn undo(&mut self, change: Undo) {
        for (range, old) in change.before.into_iter().rev() {
            self.put(change.kind, range, old);
        }
        (self.recent, self.bulk_version) = (change.recent, change.bulk_version);
    }

    /// Frees what has expired. The kernel has long stopped enforcing it.
    pub fn sweep(&mut self, now: Nanos) {
        for all in &mut self.all {
            all.retain(|_, owners| {
                owners.retain(|terms| terms.until > now);
                !owners.is_empty()
            });
        }
        self.deadlines.iter_mut().for_each(|all| all.retain(|&until, count| until > now && *count > 0));
        self.recent.retain(|(kind, range)| self.all[*kind as usize].contains_key(range));
    }

    /// Gives the terms of each owner whose entry for just this range is in force.
    pub fn get(&self, kind: Kind, range: &AddressRange, now: Nanos) -> impl Iterator<Item = &Terms> + use<'_> {
        let owners = self.all[kind as usize].get(range).into_iter().flatten();
        owners.map(Arc::as_ref).filter(move |terms| terms.until > now)
    }

    pub fn of_owner(&self, kind: Kind, range: &AddressRange, owner: &Owner, now: Nanos) -> Option<&Terms> {
        self.get(kind, range, now).find(|terms| terms.owner == *owner)
    }

    /// Counts the ranges, with any that have expired since the last sweep.
    pub fn len(&self, kind: Kind) -> usize {
        self.all[kind as usize].len()
    }

    pub fn iter(&self, kind: Kind, now: Nanos) -> impl Iterator<Item = (AddressRange, &Terms)> {
        self.after(kind, None, now)
    }

    /// Gives the entries of the ranges that come after one.
    pub fn after(
        &self,
        kind: Kind,
        range: Option<AddressRange>,
        now: Nanos,
    ) -> impl Iterator<Item = (AddressRange, &Terms)> {
        let ranges = self.all[kind as usize].range((range.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        let entries = ranges.flat_map(|(&range, owners)| owners.iter().map(move |terms| (range, &**terms)));
        entries.filter(move |(_, terms)| terms.until > now)
    }

    pub fn recent(&self, now: Nanos) -> Vec<Listed> {
        let of = |&(kind, range)| self.get(kind, &range, now).map(move |terms| listed(kind, range, terms));
        self.recent.iter().flat_map(of).collect()
    }

    /// It changes whenever [`Self::bulk`] does, other than by expiry.
    pub fn bulk_version(&self) -> u64 {
        self.bulk_version
    }

    pub fn bulk(&self, now: Nanos) -> impl Iterator<Item = Listed> {
        let of = move |kind| self.iter(kind, now).map(move |(range, terms)| (kind, range, terms));
        let old = Kind::BOTH.into_iter().flat_map(of).filter(|&(kind, range, _)| !self.recent.contains(&(kind, range)));
        old.map(|(kind, range, terms)| listed(kind, range, terms))
    }
}

fn listed(kind: Kind, range: AddressRange, terms: &Terms) -> Listed {
    Listed { range, kind: kind.listing(terms.forced), until: terms.until }
}
