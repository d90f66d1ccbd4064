//! The last good copy of each URL, which is what a host starts with.

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Validators;
use crate::{
    config::{ListSource, ListTerms},
    files::{self, private_folder},
};

/// A copy is named for its list, and has its [`CopyRecord`] beside it.
#[derive(Clone, Debug)]
pub struct FeedCopies(PathBuf);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CopyRecord {
    /// The checksum of the URL, which may hold a token.
    url: u32,
    pub validators: Validators,
    /// The seconds from 1970 until the server last gave it, or confirmed it.
    fetched: u64,
}

fn checksum(terms: &ListTerms) -> Option<u32> {
    let ListSource::Url { url, .. } = &terms.source else { return None };
    Some(crc32fast::hash(url.0.as_str().as_bytes()))
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

impl CopyRecord {
    pub fn is_of(&self, terms: &ListTerms) -> bool {
        checksum(terms) == Some(self.url)
    }

    /// Gives `None` if the clock has been set back.
    pub fn age(&self) -> Option<Duration> {
        now().checked_sub(self.fetched).map(Duration::from_secs)
    }
}

impl FeedCopies {
    /// `store` is the folder of an instance's state.
    pub fn new(store: &Path) -> Self {
        Self(store.join("feeds"))
    }

    fn paths(&self, terms: &ListTerms) -> [PathBuf; 2] {
        ["list", "json"].map(|extension| self.0.join(format!("{}.{extension}", terms.name)))
    }

    /// Gives the path and the record of a URL's copy, if it has one that can be read.
    pub fn find(&self, terms: &ListTerms) -> Option<(PathBuf, CopyRecord)> {
        let [copy, record] = self.paths(terms);
        let record = || serde_json::from_slice(&fs::read(record).ok()?).ok();
        (checksum(terms).is_some() && copy.exists()).then(|| (copy, record().unwrap_or_default()))
    }

    /// Notes that a URL has just been fetched, with what it gave if that is new. A file needs no such copy.
    pub fn keep(&self, terms: &ListTerms, body: Option<&[u8]>, validators: Validators) -> Result<()> {
        let Some(url) = checksum(terms) else { return Ok(()) };
        let [copy, record] = self.paths(terms);
        private_folder(&self.0)?;
        body.map(|body| files::replace(&copy, body)).transpose()?;
        files::replace(&record, &serde_json::to_vec(&CopyRecord { url, validators, fetched: now() })?)
    }

    /// Removes the copies of all other lists.
    pub fn retain(&self, lists: &[ListTerms]) -> Result<()> {
        let kept: Vec<_> =
            lists.iter().filter(|terms| checksum(terms).is_some()).flat_map(|terms| self.paths(terms)).collect();
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten().map(|entry| entry.path());
        Ok(entries.filter(|path| !kept.contains(path)).try_for_each(fs::remove_file)?)
    }
}
