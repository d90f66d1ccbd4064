//! The lists that a configuration brings: its own allows and blocks, its files, and its named lists.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    path::Path,
    sync::Arc,
};

use anyhow::{Result, ensure};
use limiter_ebpf::{abi::policy::Listing, base::time::Nanos};

use super::{
    entries::Kind,
    feed::FeedCopies,
    file::{Item, List, MAX_ENTRIES},
    named::NamedLists,
    protected::Protected,
};
use crate::{
    compile::lists::{BulkList, Listed, Listings},
    config::{Config, ListMembers, ListSelection, ListSource, ListTerms},
    types::{
        addresses::{AddressRange, bits},
        text::{counted, grouped},
    },
};

/// This is how many lock-outs are named one by one.
const MAX_WARNINGS: usize = 20;
const INLINE: &str = "the configuration";

#[derive(Debug, Default)]
pub struct ConfiguredLists {
    /// These two have the allows and the blocks, with those of the named lists under `allow` and `block`.
    pub inline: Vec<(Kind, AddressRange)>,
    pub files: Vec<(Kind, Arc<List>)>,
    pub named: NamedLists,
    /// The number of `files` that `allow_files` and `block_files` name, which come first.
    unnamed: usize,
}

/// One list to read.
pub struct ListRequest<'a> {
    /// Its file, or its URL.
    pub path: &'a Path,
    /// Where a URL's copy lies.
    pub copy: Option<&'a Path>,
    selection: &'a ListSelection,
    max_coverage: f64,
    /// The entries of the lists before it.
    held: usize,
}

impl<'a> ListRequest<'a> {
    pub fn of(terms: &'a ListTerms, path: &'a Path, max_coverage: f64) -> Self {
        let max_coverage = terms.max_coverage.unwrap_or(max_coverage);
        Self { path, copy: None, selection: &terms.selection, max_coverage, held: 0 }
    }

    pub fn read(&self) -> Result<List> {
        self.read_from(super::file::open(self.copy.unwrap_or(self.path))?)
    }

    /// Reads the list from `input`, and checks it.
    pub fn read_from(&self, input: impl std::io::Read) -> Result<List> {
        let list = List::read_from(self.path, input, self.selection)?;
        list.check_coverage(self.max_coverage, "if it is meant, set max_coverage = \"100%\"")?;
        check_total(self.held + list.len()).map(|()| list)
    }
}

pub fn check_total(entries: usize) -> Result<()> {
    ensure!(entries <= MAX_ENTRIES, "the lists hold more than the limit of {} entries", grouped(MAX_ENTRIES as u64));
    Ok(())
}

impl ConfiguredLists {
    /// Reads the files of a configuration that lies in `folder`, and what `copies` has of its URLs.
    pub fn read(config: &Config, folder: &Path, copies: &FeedCopies) -> Result<Self> {
        Self::read_with(config, folder, copies, |request| request.read().map(Some))
    }

    /// `read` gives the list for a request, or none to leave it out.
    pub fn read_with(
        config: &Config,
        folder: &Path,
        copies: &FeedCopies,
        mut read: impl FnMut(&ListRequest) -> Result<Option<List>>,
    ) -> Result<Self> {
        let (mut held, mut files, mut loaded) = (config.allow.len() + config.block.len(), Vec::new(), BTreeMap::new());
        let mut read = |request: ListRequest| {
            let list = read(&ListRequest { held, ..request })?;
            held += list.as_ref().map_or(0, List::len);
            anyhow::Ok(list.map(Arc::new))
        };
        let (selection, max_coverage) = (&ListSelection::default(), config.max_coverage);
        for (kind, paths) in [(Kind::Allow, &config.allow_files), (Kind::Block, &config.block_files)] {
            for path in paths.iter().map(|path| folder.join(path)) {
                let request = ListRequest { path: &path, copy: None, selection, max_coverage, held: 0 };
                files.extend(read(request)?.map(|list| (kind, list)));
            }
        }
        for terms in &config.lists {
            let path = terms.path(folder);
            let request = ListRequest::of(terms, &path, max_coverage);
            let list = match (&terms.source, copies.find(terms)) {
                (ListSource::File(_), _) => read(request)?,
                (_, Some((copy, record))) if record.is_of(terms) => read(ListRequest { copy: Some(&copy), ..request })?,
                // What an earlier URL gave stays in force until the new one has been fetched.
                (_, Some((copy, _))) => ListRequest { copy: Some(&copy), ..request }.read().ok().map(Arc::new),
                (_, None) => None,
            };
            loaded.extend(list.map(|list| (terms.name.clone(), list)));
        }
        Ok(Self::assemble(config, files, loaded))
    }

    fn assemble(config: &Config, mut files: Vec<(Kind, Arc<List>)>, loaded: BTreeMap<String, Arc<List>>) -> Self {
        let (named, unnamed, mut inline) = (NamedLists::new(&config.lists, loaded), files.len(), Vec::new());
        for (kind, addresses) in [(Kind::Allow, &config.allow), (Kind::Block, &config.block)] {
            let parts = named.parts(&addresses.lists);
            inline.extend(addresses.ranges.iter().chain(parts.ranges).map(|&range| (kind, range)));
            files.extend(parts.files.into_iter().map(|list| (kind, list.clone())));
        }
        Self { inline, files, named, unnamed }
    }

    /// Gives the same with new contents for some named lists.
    pub fn with(&self, config: &Config, lists: impl IntoIterator<Item = (String, Arc<List>)>) -> Result<Self> {
        let loaded = self.named.loaded.clone().into_iter().chain(lists).collect();
        let next = Self::assemble(config, self.files[..self.unnamed].to_vec(), loaded);
        check_total(next.all().map(List::len).sum()).map(|()| next)
    }

    /// Gives each list that has been read, once.
    pub fn all(&self) -> impl Iterator<Item = &List> {
        self.files[..self.unnamed].iter().map(|(_, list)| list).chain(self.named.loaded.values()).map(AsRef::as_ref)
    }

    /// Gives the paths of the lists whose contents are not those that `before` has.
    pub fn changed_since<'a>(&'a self, before: &Self) -> impl Iterator<Item = &'a Path> {
        let known: BTreeSet<_> = before.all().map(|list| (list.path.clone(), list.checksum)).collect();
        self.all()
            .filter(move |list| !known.contains(&(list.path.clone(), list.checksum)))
            .map(|list| list.path.as_path())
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
            .chain((!config.lists.is_empty()).then(|| counted(config.lists.len(), "named list")))
            .chain(services)
            .chain(callees)
            .fold(counted(config.rules.len(), "rule"), |all, next| format!("{all}, {next}"))
    }

    /// A file's block that covers the whole of one of the `spared` subnets comes without it.
    pub fn listed(&self, spared: &BTreeSet<AddressRange>, now: Nanos) -> impl Iterator<Item = Listed> {
        let files = self.files.iter().flat_map(move |(kind, list)| {
            let deadline = list.deadline(now);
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

    /// Builds one bulk list of all the entries and of the named lists that `config` classifies by.
    pub fn bulk(&self, config: &Config, now: Nanos) -> Result<BulkList> {
        let mut listed = Listings::from_iter(self.listed(&BTreeSet::new(), now));
        let members = self.named.members(&config.classified_lists(), now, &mut listed)?;
        Ok(BulkList::new(listed, &members.names))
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
            found.map(|Item { range, line, .. }| (range, list.place(line, ": line ")))
        });
        inline.map(|&(_, range)| (range, INLINE.to_owned())).chain(files)
    }

    /// Gives a message for each URL that there is no copy of.
    pub fn unfetched(&self, config: &Config) -> impl Iterator<Item = String> {
        let urls = config.lists.iter().filter(|terms| matches!(terms.source, ListSource::Url { .. }));
        let unfetched = urls.filter(|terms| !self.named.loaded.contains_key(&terms.name));
        unfetched.map(|terms| format!("list {} has not been fetched yet, and drops nothing until it is", terms.name))
    }

    /// Gives a message for each block that covers a protected address or a connected subnet, which it will spare.
    pub fn lock_outs(&self, protected: &Protected) -> Vec<String> {
        let mut hosts = protected.ranges();
        hosts.sort();
        let covers_one = |range: &AddressRange| {
            let next = hosts.partition_point(|host| (host.family, host.first) < (range.family, range.first));
            hosts.get(next).is_some_and(|host| range.contains(host))
        };
        let blocks = self.find(Kind::Block, covers_one);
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
    // One host, as most entries are, holds no subnet.
    (range.length() != Some(bits(range.family)))
        .then(|| subnets.range(start..))
        .into_iter()
        .flatten()
        .take_while(move |subnet| subnet.overlaps(&range))
        .filter(move |subnet| range.contains(subnet))
}

impl ListMembers for ConfiguredLists {
    fn holds(&self, list: &str, address: IpAddr) -> bool {
        self.named.parts(&[list.into()]).all().any(|range| range.contains(&address.into()))
    }
}
