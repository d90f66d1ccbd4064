//! The blocks and allows that were made by command.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use limiter_ebpf::{clock::Nanos, lists::Listing};
use serde::{Deserialize, Serialize};

use crate::{compile::lists::Listed, config::AddressRange};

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

/// Shared by the entries of one command.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Terms {
    pub until: Nanos,
    pub reason: Option<String>,
    pub forced: bool,
}

#[derive(Debug, Default)]
pub struct Entries {
    /// By kind.
    all: [BTreeMap<AddressRange, Arc<Terms>>; 2],
    /// By kind, how many entries have each deadline.
    deadlines: [BTreeMap<Nanos, usize>; 2],
    /// Those that are not in the bulk list.
    recent: BTreeSet<(Kind, AddressRange)>,
}

/// A change that can still be taken back.
#[derive(Debug)]
pub struct Change {
    kind: Kind,
    before: Vec<(AddressRange, Option<Arc<Terms>>)>,
    recent: BTreeSet<(Kind, AddressRange)>,
    /// The bulk list no longer agrees with the entries.
    pub alters_bulk: bool,
}

impl Entries {
    /// Gives each range these terms, in place of any that it had, or with none removes it.
    pub fn set(&mut self, kind: Kind, ranges: &[AddressRange], terms: Option<Terms>) -> Change {
        let mut change = Change { kind, before: Vec::new(), recent: self.recent.clone(), alters_bulk: false };
        let overflows = terms.is_some() && self.recent.len() + ranges.len() > MAX_RECENT;
        let terms = terms.map(Arc::new);
        for &range in ranges {
            let old = self.put(kind, range, terms.clone());
            let was_recent = self.recent.remove(&(kind, range));
            change.alters_bulk |= overflows || old.is_some() && !was_recent;
            if terms.is_some() && !overflows {
                self.recent.insert((kind, range));
            }
            change.before.push((range, old));
        }
        if overflows {
            self.recent.clear();
        }
        change
    }

    /// Like [`Self::set`], for changes read from the store. [`Self::regroup`] follows the last.
    pub fn restore(&mut self, kind: Kind, ranges: &[AddressRange], terms: Option<Terms>) {
        let terms = terms.map(Arc::new);
        ranges.iter().for_each(|&range| _ = self.put(kind, range, terms.clone()));
    }

    /// Makes the entries recent if they are few, so that to remove one does not rebuild the bulk list.
    pub fn regroup(&mut self) {
        let few = Kind::BOTH.into_iter().filter(|&kind| self.len(kind) <= MAX_RECENT / 2);
        self.recent = few.flat_map(|kind| self.all[kind as usize].keys().map(move |&range| (kind, range))).collect();
    }

    fn put(&mut self, kind: Kind, range: AddressRange, terms: Option<Arc<Terms>>) -> Option<Arc<Terms>> {
        let (all, deadlines) = (&mut self.all[kind as usize], &mut self.deadlines[kind as usize]);
        let old = if let Some(terms) = terms {
            *deadlines.entry(terms.until).or_default() += 1;
            all.insert(range, terms)
        } else {
            all.remove(&range)
        };
        old.inspect(|old| _ = deadlines.entry(old.until).and_modify(|count| *count -= 1))
    }

    /// How many are in force.
    pub fn count(&self, kind: Kind, now: Nanos) -> usize {
        self.len(kind) - self.deadlines[kind as usize].range(..=now).map(|(_, count)| count).sum::<usize>()
    }

    pub fn undo(&mut self, change: Change) {
        for (range, old) in change.before.into_iter().rev() {
            self.put(change.kind, range, old);
        }
        self.recent = change.recent;
    }

    /// Frees what has expired. The kernel has long stopped heeding it.
    pub fn sweep(&mut self, now: Nanos) {
        self.all.iter_mut().for_each(|all| all.retain(|_, terms| terms.until > now));
        self.deadlines.iter_mut().for_each(|all| all.retain(|&until, count| until > now && *count > 0));
        self.recent.retain(|(kind, range)| self.all[*kind as usize].contains_key(range));
    }

    pub fn get(&self, kind: Kind, range: &AddressRange, now: Nanos) -> Option<&Terms> {
        self.all[kind as usize].get(range).map(Arc::as_ref).filter(|terms| terms.until > now)
    }

    /// Including any that have expired since the last sweep.
    pub fn len(&self, kind: Kind) -> usize {
        self.all[kind as usize].len()
    }

    pub fn iter(&self, kind: Kind, now: Nanos) -> impl Iterator<Item = (AddressRange, &Terms)> {
        self.all[kind as usize]
            .iter()
            .map(|(&range, terms)| (range, &**terms))
            .filter(move |(_, terms)| terms.until > now)
    }

    pub fn recent(&self, now: Nanos) -> Vec<Listed> {
        self.recent
            .iter()
            .filter_map(|&(kind, range)| Some(listed(kind, range, self.get(kind, &range, now)?)))
            .collect()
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
