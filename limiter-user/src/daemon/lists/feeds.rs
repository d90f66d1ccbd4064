//! Fetches each feed when it is due, on a thread of its own.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use limiter_ebpf::base::time::Nanos;

use crate::{
    api::status::{FailedList, NamedListStatus},
    config::{Config, ListSource, ListTerms},
    lists::{
        configured::{ConfiguredLists, ListRequest},
        feed::{Download, FeedCopies, RetryAfter, Schedule, Validators, download},
        file::List,
    },
    types::error::Hinted,
};

/// Each may hold a large download in memory.
const MAX_FETCHES: usize = 4;

/// What a fetch has brought, which has passed a list's checks.
pub struct Fetched {
    pub terms: ListTerms,
    /// This is `None` if the list in force is still current.
    pub list: Option<Arc<List>>,
    body: Option<Vec<u8>>,
    validators: Validators,
}

struct Feed {
    terms: ListTerms,
    schedule: Schedule,
    validators: Validators,
    error: Option<String>,
    fetch: Option<JoinHandle<Result<Fetched>>>,
}

pub struct Feeds {
    pub copies: FeedCopies,
    all: BTreeMap<String, Feed>,
}

impl Fetched {
    pub fn keep(self, copies: &FeedCopies) -> Result<()> {
        copies.keep(&self.terms, self.body.as_deref(), self.validators)
    }
}

impl Feeds {
    pub fn new(store: &Path) -> Self {
        Self { copies: FeedCopies::new(store), all: BTreeMap::new() }
    }

    /// Takes up a file that has come into force. After a reload, every URL is asked at once whether it has changed.
    pub fn follow(
        &mut self,
        config: &Config,
        folder: &Path,
        lists: &ConfiguredLists,
        failed: &[FailedList],
        is_reload: bool,
        now: Nanos,
    ) -> Result<()> {
        let mut before = std::mem::take(&mut self.all);
        for (terms, refresh) in config.lists.iter().filter_map(|terms| Some((terms, terms.refresh?))) {
            let terms = ListTerms { span: None, ..terms.clone() };
            let has_failed = failed.iter().any(|list| Path::new(&list.file) == terms.path(folder));
            let is_current = lists.named.loaded.contains_key(&terms.name) && !has_failed;
            let record = self.copies.find(&terms).map(|(_, record)| record).filter(|record| record.is_of(&terms));
            let (age, validators) = match (&terms.source, record) {
                (ListSource::File(_), _) if is_current => (Some(Duration::ZERO), Validators::default()),
                (_, Some(record)) if is_current => (record.age(), record.validators),
                _ => Default::default(),
            };
            let mut schedule = Schedule::new(refresh, age, now);
            if is_reload && matches!(terms.source, ListSource::Url { .. }) {
                schedule.due = now;
            }
            let same = before
                .remove(&terms.name)
                .filter(|feed| feed.terms == terms && !matches!(terms.source, ListSource::File(_)));
            let (error, fetch) = same.map(|feed| (feed.error, feed.fetch)).unwrap_or_default();
            self.all.insert(terms.name.clone(), Feed { terms, schedule, validators, error, fetch });
        }
        self.start(config, folder, lists, now).and(self.copies.retain(&config.lists))
    }

    /// Starts the fetches that are due.
    pub fn start(&mut self, config: &Config, folder: &Path, lists: &ConfiguredLists, now: Nanos) -> Result<()> {
        let room = MAX_FETCHES.saturating_sub(self.all.values().filter(|feed| feed.fetch.is_some()).count());
        let mut due: Vec<_> =
            self.all.values_mut().filter(|feed| feed.fetch.is_none() && feed.schedule.due <= now).collect();
        due.sort_by_key(|feed| feed.schedule.due);
        for feed in due.into_iter().take(room) {
            let (terms, known, folder, max_coverage) =
                (feed.terms.clone(), feed.validators.clone(), folder.to_owned(), config.max_coverage);
            let checksum = lists.named.loaded.get(&terms.name).map(|list| list.checksum);
            let work = move || fetch(terms, &folder, known, checksum, max_coverage);
            feed.fetch = Some(thread::Builder::new().name("feed".into()).spawn(work).context("cannot start a thread")?);
        }
        Ok(())
    }

    /// Gives the outcomes of the fetches that have ended. Each is to be settled.
    pub fn ended(&mut self) -> Vec<(String, Result<Fetched>)> {
        let ended = |(name, feed): (&String, &mut Feed)| {
            let outcome = feed.fetch.take_if(|fetch| fetch.is_finished())?.join();
            Some((name.clone(), outcome.unwrap_or_else(|_| Err(anyhow!("the thread that fetches it has failed")))))
        };
        self.all.iter_mut().filter_map(ended).collect()
    }

    pub fn succeed(&mut self, fetched: &Fetched, now: Nanos) {
        if let Some(feed) = self.all.get_mut(&fetched.terms.name) {
            feed.schedule.succeed(now);
            (feed.validators, feed.error) = (fetched.validators.clone(), None);
        }
    }

    /// Says whether the error is another than last time.
    pub fn fail(&mut self, name: &str, error: &anyhow::Error, now: Nanos) -> bool {
        let Some(feed) = self.all.get_mut(name) else { return false };
        feed.schedule.fail(error.downcast_ref::<RetryAfter>().and_then(|refusal| refusal.delay), fastrand::f64(), now);
        let message = Some(Hinted::of(error).message);
        std::mem::replace(&mut feed.error, message) != feed.error
    }

    pub fn status(&self, config: &Config, folder: &Path, lists: &ConfiguredLists, now: Nanos) -> Vec<NamedListStatus> {
        let status = |terms: &ListTerms| {
            let (parts, feed) = (lists.named.parts(std::slice::from_ref(&terms.name)), self.all.get(&terms.name));
            let path = terms.path(folder);
            NamedListStatus {
                name: terms.name.clone(),
                source: (path != Path::new("")).then(|| path.display().to_string()),
                entries: parts.entries(),
                loaded: !parts.is_incomplete,
                age: feed.and_then(|feed| feed.schedule.age(now)).map(|age| age.as_secs_f64()),
                stale: feed.is_some_and(|feed| feed.schedule.is_stale(now)),
                error: feed.and_then(|feed| feed.error.clone()),
            }
        };
        config.lists.iter().map(status).collect()
    }
}

/// `checksum` is that of the list in force.
fn fetch(
    terms: ListTerms,
    folder: &Path,
    known: Validators,
    checksum: Option<u32>,
    max_coverage: f64,
) -> Result<Fetched> {
    let path = terms.path(folder);
    let request = ListRequest::of(&terms, &path, max_coverage);
    let (list, body, validators) = match &terms.source {
        ListSource::Url { url, ca } => match download(url, ca.as_ref().map(|ca| folder.join(ca)).as_deref(), &known)? {
            Download::NotModified => (None, None, known),
            Download::Body(body, validators) => (Some(request.read_from(&body[..])?), Some(body), validators),
        },
        _ => (Some(request.read()?), None, known),
    };
    let list = list.filter(|list| Some(list.checksum) != checksum).map(Arc::new);
    Ok(Fetched { terms, body: body.filter(|_| list.is_some()), list, validators })
}
