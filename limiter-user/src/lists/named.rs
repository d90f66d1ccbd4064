//! The contents of the named lists, which may take each other in.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::Result;
use limiter_ebpf::base::time::Nanos;

use super::{configured::check_total, file::List};
use crate::{
    compile::lists::{FOR_EVER, Listed, Listings},
    config::{Addresses, ListSource, ListTerms},
    types::addresses::AddressRange,
};

#[derive(Debug, Default)]
pub struct NamedLists {
    /// The lists that are written in the configuration, and those whose file or URL has been read.
    written: BTreeMap<String, Addresses>,
    pub loaded: BTreeMap<String, Arc<List>>,
}

/// What some named lists come to.
#[derive(Default)]
pub struct Parts<'a> {
    pub ranges: Vec<&'a AddressRange>,
    pub files: Vec<&'a Arc<List>>,
    /// One of them has not been loaded.
    pub is_incomplete: bool,
}

/// The entries that tell the classifier which lists hold an address.
#[derive(Default)]
pub struct Members {
    /// The lists that are complete, by number.
    pub names: Vec<String>,
    /// This is when the first of the entries ends.
    pub until: Option<Nanos>,
}

impl Parts<'_> {
    pub fn all(&self) -> impl Iterator<Item = AddressRange> {
        self.ranges.iter().map(|&&range| range).chain(self.files.iter().flat_map(|list| list.ranges()))
    }

    pub fn entries(&self) -> usize {
        self.ranges.len() + self.files.iter().map(|list| list.len()).sum::<usize>()
    }
}

impl NamedLists {
    pub fn new(terms: &[ListTerms], loaded: BTreeMap<String, Arc<List>>) -> Self {
        let written = |terms: &ListTerms| match &terms.source {
            ListSource::Addresses(addresses) => Some((terms.name.clone(), addresses.clone())),
            _ => None,
        };
        Self { written: terms.iter().filter_map(written).collect(), loaded }
    }

    pub fn parts(&self, names: &[String]) -> Parts<'_> {
        let (mut parts, mut seen, mut waiting) =
            (Parts::default(), BTreeSet::new(), Vec::from_iter(names.iter().rev()));
        while let Some(name) = waiting.pop() {
            match (self.written.get(name), self.loaded.get(name)) {
                _ if !seen.insert(name) => {}
                (Some(Addresses { ranges, lists }), _) => {
                    parts.ranges.extend(ranges);
                    waiting.extend(lists);
                }
                (None, Some(list)) => parts.files.push(list),
                (None, None) => parts.is_incomplete = true,
            }
        }
        parts
    }

    /// Adds the entries of these lists that have not ended by `now`.
    pub fn members(&self, names: &BTreeSet<String>, now: Nanos, listed: &mut Listings) -> Result<Members> {
        let (mut members, mut count) = (Members::default(), 0);
        for name in names {
            let parts = self.parts(std::slice::from_ref(name));
            if parts.is_incomplete {
                continue;
            }
            count += parts.entries();
            check_total(count)?;
            let member = |range| Listed::member(range, members.names.len());
            listed.extend(parts.ranges.iter().map(|&&range| member(range)));
            for (list, deadline) in parts.files.iter().map(|list| (list, list.deadline(now))) {
                for (range, until) in
                    list.entries().map(|item| (item.range, deadline(&item))).filter(|&(_, until)| until > now)
                {
                    listed.push(member(range));
                    members.until = members.until.into_iter().chain((until != FOR_EVER).then_some(until)).min();
                }
            }
            members.names.push(name.clone());
        }
        Ok(members)
    }
}
