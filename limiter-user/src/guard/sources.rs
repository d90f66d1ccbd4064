//! The blocks and allows that a configuration brings: its own, and its files'.

use std::path::Path;

use anyhow::{Result, ensure};

use super::entries::Kind;
use crate::{
    compile::lists::Listed,
    config::{
        AddressRange, Config,
        list::{List, MAX_ENTRIES},
    },
    host::protected::Protected,
    text::{counted, grouped},
};

/// How many lock-outs are named one by one.
const MAX_WARNINGS: usize = 20;

#[derive(Debug, Default)]
pub struct Sources {
    pub inline: Vec<(Kind, AddressRange)>,
    pub files: Vec<(Kind, List)>,
}

impl Sources {
    /// Reads the files of a configuration that lies in `folder`.
    pub fn read(config: &Config, folder: &Path) -> Result<Self> {
        let mut sources = Self::default();
        for (kind, ranges, paths) in
            [(Kind::Allow, &config.allow, &config.allow_files), (Kind::Block, &config.block, &config.block_files)]
        {
            sources.inline.extend(ranges.iter().map(|&range| (kind, range)));
            for path in paths {
                sources.files.push((kind, List::read(&folder.join(path))?));
                let entries = Kind::BOTH.map(|kind| sources.len(kind)).iter().sum::<usize>();
                ensure!(
                    entries <= MAX_ENTRIES,
                    "the lists hold more than the limit of {} entries",
                    grouped(MAX_ENTRIES as u64)
                );
            }
        }
        Ok(sources)
    }

    pub fn len(&self, kind: Kind) -> usize {
        let files = self.files.iter().filter(|(own, _)| *own == kind).map(|(_, list)| list.len());
        self.inline.iter().filter(|(own, _)| *own == kind).count() + files.sum::<usize>()
    }

    /// How much a configuration holds, in a few words.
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

    pub fn listed(&self) -> impl Iterator<Item = Listed> {
        let files = self.files.iter().flat_map(|(kind, list)| list.ranges().map(|range| (*kind, range)));
        self.inline.iter().copied().chain(files).map(|(kind, range)| Listed::lasting(range, kind.listing(false)))
    }

    /// The entries of one kind that pass `test`, each with where it stands.
    pub fn find(
        &self,
        kind: Kind,
        test: impl Fn(&AddressRange) -> bool + Copy,
    ) -> impl Iterator<Item = (AddressRange, String)> {
        let inline = self.inline.iter().filter(move |(own, range)| *own == kind && test(range));
        let files = self.files.iter().filter(move |(own, _)| *own == kind).flat_map(move |(_, list)| {
            let found = list.entries().filter(move |(range, ..)| test(range));
            found.map(|(range, line, _)| (range, format!("{}: line {line}", list.path.display())))
        });
        inline.map(|&(_, range)| (range, "the configuration".to_owned())).chain(files)
    }

    /// A message for each block that covers a protected address, which it will spare.
    pub fn lock_outs(&self, protected: &Protected) -> Vec<String> {
        let blocks = self.find(Kind::Block, |range| protected.within(range).next().is_some());
        let spared = blocks.map(|(range, place)| {
            let covered: Vec<_> =
                protected.within(&range).take(4).map(|(address, role)| format!("{role} {address}")).collect();
            format!("{place}: the block of {range} leaves out {}", covered.join(", "))
        });
        spared.take(MAX_WARNINGS).collect()
    }
}
