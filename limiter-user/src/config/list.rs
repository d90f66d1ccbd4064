//! `[[list]]`: a list of addresses that has a name.

use std::{
    collections::{BTreeSet, HashSet},
    fmt,
    ops::Range,
    path::{Path, PathBuf},
    time::Duration,
};

use url::{Host, Url};

use super::{
    Addresses, Config, Problem, key,
    redact::without_tokens,
    section::{Section, label, path, several},
    service::share,
};
use crate::types::{
    Parsed,
    text::{bare, nearest, quoted, some},
    units::{self, DAY},
};

pub const MAX_LISTS: usize = 4096;
/// Spamhaus asks not to be fetched more often.
const DEFAULT_REFRESH: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, PartialEq)]
pub struct ListTerms {
    pub name: String,
    pub source: ListSource,
    /// A file without this is read only at the start and at a reload.
    pub refresh: Option<Duration>,
    pub selection: ListSelection,
    pub max_coverage: Option<f64>,
    pub span: Option<Range<usize>>,
}

/// The paths are relative to the main configuration file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ListSource {
    Addresses(Addresses),
    File(PathBuf),
    Url { url: FeedUrl, ca: Option<PathBuf> },
}

/// Which entries of a file belong to the list.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ListSelection {
    /// Two capital letters each.
    pub countries: Vec<String>,
    pub asns: Vec<u32>,
    pub column: Option<String>,
    pub ipset: Option<String>,
    /// A row must have, in each of these columns, one of the values that are given for it.
    pub filters: Vec<(String, String)>,
}

impl ListSelection {
    pub fn is_geographic(&self) -> bool {
        !self.countries.is_empty() || !self.asns.is_empty()
    }

    /// Says whether it goes by the columns or the keys of each entry.
    pub fn picks_rows(&self) -> bool {
        self.is_geographic() || self.column.is_some() || !self.filters.is_empty()
    }
}

/// Shows what it picks rows by.
impl fmt::Display for ListSelection {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let parts = [(key::COUNTRY, some(&self.countries, 5)), (key::ASN, some(&self.asns, 5))];
        let parts = parts.into_iter().filter(|(_, values)| !values.is_empty()).map(|(key, all)| format!("{key} {all}"));
        let column = self.column.iter().map(|column| format!("an address under {}", quoted(column)));
        let filters = self.filters.iter().map(|(column, value)| quoted(&format!("{column}={value}")));
        Vec::from_iter(parts.chain(column).chain(filters)).join(" and ").fmt(formatter)
    }
}

/// It is shown without what could be a password or a token.
#[derive(Clone, PartialEq, Eq)]
pub struct FeedUrl(pub Url);

impl FeedUrl {
    fn parse(text: &str) -> Parsed<Self> {
        let url = Url::parse(text).map_err(|_| "expected the form https://feeds.example.net/drop.txt")?;
        let url = Self(url);
        match url.0.scheme() {
            "https" => Ok(url),
            "http" if url.is_local() => Ok(url),
            "http" => Err("anyone on the way could change a list that comes over http://; use https://".into()),
            _ => Err("expected an https:// URL; for a file on this host, use `file`".into()),
        }
    }

    pub fn is_local(&self) -> bool {
        match self.0.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        }
    }
}

impl fmt::Display for FeedUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        without_tokens(self.0.as_str()).fmt(formatter)
    }
}

impl fmt::Debug for FeedUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

/// Reads a list's name, with or without its `@`.
pub fn name(text: &str) -> Parsed<String> {
    let name = bare(text.strip_prefix('@').unwrap_or(text));
    let is_word = name.chars().all(|character| character.is_alphanumeric() || "-_.".contains(character));
    let fits = is_word && (1..=64).contains(&name.chars().count()) && !name.ends_with('-');
    let wrong = || format!("{} is not the name of a list: up to 64 letters, digits, dots, - and _", quoted(text));
    fits.then_some(name).ok_or_else(wrong)
}

fn country(text: &str) -> Parsed<String> {
    match text.to_uppercase() {
        code if code == "UK" => Err("the code of the United Kingdom is GB".into()),
        code if code.len() == 2 && code.bytes().all(|letter| letter.is_ascii_uppercase()) => Ok(code),
        _ => Err(format!("{} is not a code of two letters, like DE", quoted(text))),
    }
}

/// Reads `64500` or `AS64500`.
pub fn asn(text: &str) -> Parsed<u32> {
    let digits = text.trim_start_matches(['A', 'S', 'a', 's']);
    digits.parse().map_err(|_| format!("{} is not an AS number, like 64500", quoted(text)))
}

fn filter(text: &str) -> Parsed<(String, String)> {
    let text = label(200)(text)?;
    let (column, value) = text.split_once('=').ok_or("expected a column and its value, like \"service=CLOUDFRONT\"")?;
    Ok((column.trim().into(), value.trim().into()))
}

impl ListTerms {
    /// `folder` is that of the section's file, relative to the main one.
    pub(super) fn read(section: &Section, folder: &Path) -> Result<Self, Problem> {
        let name = section.require(key::NAME, "\"drop\"", name)?;
        let path = |key| Ok::<_, Problem>(section.get(key, path)?.map(|path| folder.join(path)));
        let (source, unused): (_, &[_]) =
            match (section.has(key::ADDRESSES), path(key::FILE)?, section.get(key::URL, FeedUrl::parse)?) {
                (true, None, None) => {
                    let reading = &[key::REFRESH, key::COUNTRY, key::ASN, key::COLUMN, key::IPSET, key::WHERE];
                    (ListSource::Addresses(Addresses::read(section, key::ADDRESSES)?), reading)
                }
                (false, Some(file), None) => (ListSource::File(file), &[key::CA_FILE]),
                (false, None, Some(url)) => (ListSource::Url { url, ca: path(key::CA_FILE)? }, &[]),
                _ => return Err(Problem::new(section.span(), "a list needs one of `addresses`, `file` and `url`")),
            };
        if let Some(key) = unused.iter().find(|key| section.has(key)) {
            return Err(section.problem(key, "a list with this kind of source has no use for it"));
        }
        let refresh = section.get(key::REFRESH, units::duration(Duration::from_secs(1)..=366 * DAY))?;
        Ok(Self {
            name,
            refresh: refresh.or(section.has(key::URL).then_some(DEFAULT_REFRESH)),
            source,
            selection: ListSelection {
                countries: section.some(key::COUNTRY, several(country))?,
                asns: section.some(key::ASN, several(asn))?,
                column: section.get(key::COLUMN, label(200))?,
                ipset: section.get(key::IPSET, label(200))?,
                filters: section.each(key::WHERE, filter)?,
            },
            max_coverage: section.get(key::MAX_COVERAGE, share)?,
            span: section.span(),
        })
    }

    /// Gives what messages call its file or its URL, for a configuration in `folder`.
    pub fn path(&self, folder: &Path) -> PathBuf {
        match &self.source {
            ListSource::Addresses(_) => PathBuf::new(),
            ListSource::File(path) => folder.join(path),
            ListSource::Url { url, .. } => url.to_string().into(),
        }
    }

    /// Gives the lists that it takes in.
    fn nested(&self) -> &[String] {
        if let ListSource::Addresses(addresses) = &self.source { &addresses.lists } else { &[] }
    }
}

impl Config {
    /// Refuses a reference to a list that there is not.
    pub(super) fn check_lists(&self) -> Result<(), Problem> {
        let known: HashSet<_> = self.lists.iter().map(|list| &list.name).collect();
        let top = self.allow.lists.iter().chain(&self.block.lists).map(|name| (name, &None));
        let nested = self.lists.iter().flat_map(|list| list.nested().iter().map(|name| (name, &list.span)));
        let scoped = self.scopes().flat_map(|(scope, span)| scope.lists().map(move |name| (name, span)));
        match top.chain(nested).chain(scoped).find(|(name, _)| !known.contains(name)) {
            Some((name, span)) => Err(Problem::new(span.clone(), self.no_such_list(name))),
            None => Ok(()),
        }
    }

    pub fn has_list(&self, name: &str) -> bool {
        self.lists.iter().any(|list| list.name == name)
    }

    pub fn no_such_list(&self, name: &str) -> String {
        let hint = nearest(name, self.lists.iter().map(|list| list.name.as_str()));
        let hint = hint.map_or("define it under a [[list]] line".into(), |hint| format!("did you mean @{hint}?"));
        format!("there is no list named @{name}; {hint}")
    }

    /// Gives the names of the lists that rules and services refer to.
    pub fn classified_lists(&self) -> BTreeSet<String> {
        self.scopes().flat_map(|(scope, _)| scope.lists()).cloned().collect()
    }
}
