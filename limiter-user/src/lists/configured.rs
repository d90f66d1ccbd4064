//! The blocks and allows that a configuration brings: its own, and its files'.

use std::{collections::BTreeSet, path::Path, time::Instant};

use anyhow::{Result, ensure};
use limiter_ebpf::{abi::policy::Listing, base::time::Nanos};

use super::{
    entries::Kind,
    file::{Item, List, MAX_ENTRIES},
    protected::Protected,
};
use crate::{
    compile::lists::{FOR_EVER, Listed},
    config::Config,
    types::{
        addresses::AddressRange,
        text::{counted, grouped},
    },
};

/// This is how many lock-outs are named one by one.
const MAX_WARNINGS: usize = 20;
const INLINE: &str = "the configuration";

#[derive(Debug)]
pub struct ConfiguredLists {
    pub inline: Vec<(Kind, AddressRange)>,
    pub files: Vec<(Kind, List)>,
    /// The timeouts of entries run from then.
    read_at: Instant,
}

impl Default for ConfiguredLists {
    fn default() -> Self {
        Self { inline: Vec::new(), files: Vec::new(), read_at: Instant::now() }
    }
}

impl ConfiguredLists {
    /// Reads the files of a configuration that lies in `folder`.
    pub fn read(config: &Config, folder: &Path) -> Result<Self> {
        Self::read_with(config, folder, |path, check| List::read(path).and_then(check).map(Some))
    }

    /// `read` gives the list for a path, or none to leave it out. It is handed the check that a list must pass.
    pub fn read_with(
        config: &Config,
        folder: &Path,
        mut read: impl FnMut(&Path, &dyn Fn(List) -> Result<List>) -> Result<Option<List>>,
    ) -> Result<Self> {
        let mut sources = Self::default();
        for (kind, ranges, paths) in
            [(Kind::Allow, &config.allow, &config.allow_files), (Kind::Block, &config.block, &config.block_files)]
        {
            sources.inline.extend(ranges.iter().map(|&range| (kind, range)));
            for path in paths {
                let held = Kind::BOTH.map(|kind| sources.len(kind)).iter().sum::<usize>();
                let check = |list: List| {
                    list.check_coverage(config.max_coverage, "if it is meant, set max_coverage = \"100%\"")?;
                    let most = grouped(MAX_ENTRIES as u64);
                    ensure!(held + list.len() <= MAX_ENTRIES, "the lists hold more than the limit of {most} entries");
                    Ok(list)
                };
                sources.files.extend(read(&folder.join(path), &check)?.map(|list| (kind, list)));
            }
        }
        sources.read_at = Instant::now();
        Ok(sources)
    }

    /// Says when an entry of a file ends, on the clock that now reads `now`.
    pub fn deadline(&self, now: Nanos) -> impl Fn(&Item) -> Nanos + Copy + use<> {
        let read_at = Nanos(now.0.saturating_sub(self.read_at.elapsed().as_nanos() as u64));
        move |item| item.timeout.map_or(FOR_EVER, |timeout| read_at.after(timeout))
    }

    pub fn len(&self, kind: Kind) -> usize {
        let files = self.files.iter().filter(|(own, _)| *own == kind).map(|(_, list)| list.len());
        self.inline.iter().filter(|(own, _)| *own == kind).count() + files.sum::<usize>()
    }

    /// Says how much a configuration holds, in a few words.
    pub fn summary(&self, config: &Config) -> String {
        let lists =
            Kind::BOTH.into_iter().filter(|&kind| self.len(kind) > 0).map(|kind| counted(self.len(kind), kind.name()));
        let services = (!config.services.is_empty()).then(|| counted(config.services.len(), "service"));
        let callees = config.dependencies.iter().map(|dependency| dependency.addresses.len()).sum();
        let callees = (callees > 0).then(|| counted(callees, "dependency breaker"));
        lists
            .chain(services)
            .chain(callees)
            .fold(counted(config.rules.len(), "rule"), |all, next| format!("{all}, {next}"))
    }

    /// A file's block that covers the whole of one of the `spared` subnets comes without it.
    pub fn listed(&self, spared: &BTreeSet<AddressRange>, now: Nanos) -> impl Iterator<Item = Listed> {
        let deadline = self.deadline(now);
        let files = self.files.iter().flat_map(move |(kind, list)| {
            let kind = if *kind == Kind::Block { Listing::FILE_BLOCK } else { Listing::ALLOW };
            list.entries().flat_map(move |item| {
                let mut holes = subnets_in(spared, item.range).filter(|_| kind != Listing::ALLOW).peekable();
                let (whole, parts) = if holes.peek().is_none() {
                    (Some(item.range), Vec::new())
                } else {
                    (None, item.range.without(holes))
                };
                whole.into_iter().chain(parts).map(move |range| Listed { range, kind, until: deadline(&item) })
            })
        });
        self.inline.iter().map(|&(kind, range)| Listed::permanent(range, kind.listing(false))).chain(files)
    }

    /// Gives those of `subnets` that a file's block covers whole.
    pub fn covered(&self, subnets: &BTreeSet<AddressRange>) -> BTreeSet<AddressRange> {
        let blocks = self.files.iter().filter(|(kind, _)| *kind == Kind::Block).flat_map(|(_, list)| list.ranges());
        blocks.flat_map(|range| subnets_in(subnets, range)).copied().collect()
    }

    /// Gives the entries of one kind that pass `test`, each with where it stands.
    pub fn find(
        &self,
        kind: Kind,
        test: impl Fn(&AddressRange) -> bool + Copy,
    ) -> impl Iterator<Item = (AddressRange, String)> {
        let inline = self.inline.iter().filter(move |(own, range)| *own == kind && test(range));
        let files = self.files.iter().filter(move |(own, _)| *own == kind).flat_map(move |(_, list)| {
            let found = list.entries().filter(move |item| test(&item.range));
            found.map(|Item { range, line, .. }| (range, format!("{}: line {line}", list.path.display())))
        });
        inline.map(|&(_, range)| (range, INLINE.to_owned())).chain(files)
    }

    /// Gives a message for each block that covers a protected address or a connected subnet, which it will spare.
    pub fn lock_outs(&self, protected: &Protected) -> Vec<String> {
        let blocks = self.find(Kind::Block, |range| protected.within(range).next().is_some());
        let spared = blocks.map(|(range, place)| {
            let subnets = subnets_in(&protected.subnets, range).filter(|_| place != INLINE);
            let addresses = protected.within(&range).take(4).map(|(address, role)| format!("{role} {address}"));
            let covered: Vec<_> =
                subnets.take(4).map(|subnet| format!("the connected subnet {subnet}")).chain(addresses).collect();
            format!("{place}: the block of {range} leaves out {}", covered.join(", "))
        });
        spared.take(MAX_WARNINGS).collect()
    }
}

fn subnets_in(subnets: &BTreeSet<AddressRange>, range: AddressRange) -> impl Iterator<Item = &AddressRange> {
    let start = AddressRange { last: range.first, ..range };
    subnets
        .range(start..)
        .take_while(move |subnet| subnet.overlaps(&range))
        .filter(move |subnet| range.contains(subnet))
}
