//! Puts in force what the feeds have brought.

use std::path::Path;

use anyhow::Result;

use super::{Daemon, change::Next, lists::Fetched};
use crate::{linux::bpf::Datapath, types::text::grouped};

impl<K: Datapath> Daemon<K> {
    /// Runs once a second. A feed that fails keeps its last good copy.
    pub(super) fn refresh_feeds(&mut self) -> Result<()> {
        let mut arrived = Vec::new();
        for (name, outcome) in self.lists.feeds.ended() {
            let check = |fetched: Fetched| {
                fetched.list.iter().try_for_each(|list| self.lists.check_list(list)).map(|()| fetched)
            };
            match outcome.and_then(check) {
                Ok(fetched) => arrived.push(fetched),
                Err(error) => self.note_failure(&name, &error),
            }
        }
        // One change for all is the quickest. If that is refused, each is tried alone.
        if arrived.len() < 2 || self.apply_feeds(&arrived).is_err() {
            arrived.retain(|fetched| {
                let applied = self.apply_feeds(std::slice::from_ref(fetched));
                applied.inspect_err(|error| self.note_failure(&fetched.terms.name, error)).is_ok()
            });
        }
        arrived.iter().for_each(|fetched| self.note_success(fetched));

        let (now, running) = (self.core.now(), &self.core.running);
        self.lists.feeds.start(&running.config, running.folder(), &self.lists.configured, now)?;
        if arrived.is_empty() {
            return Ok(());
        }
        let review = arrived.iter().any(|fetched| fetched.list.is_some()).then(|| self.lists.review());
        let copies = self.lists.feeds.copies.clone();
        self.in_background(move || {
            review.into_iter().flat_map(|review| review()).for_each(|warning| log::warn!("{warning}"));
            arrived.into_iter().map(|fetched| fetched.keep(&copies)).fold(Ok(()), Result::and)
        })?
    }

    fn apply_feeds(&mut self, arrived: &[Fetched]) -> Result<()> {
        let new = |fetched: &Fetched| Some((fetched.terms.name.clone(), fetched.list.clone()?));
        let lists: Vec<_> = arrived.iter().filter_map(new).collect();
        if lists.is_empty() {
            return Ok(());
        }
        let configured = self.lists.configured.with(&self.core.running.config, lists)?;
        self.apply(Next { configured: Some(configured.into()), ..Next::default() })
    }

    fn note_success(&mut self, fetched: &Fetched) {
        let (name, path) = (&fetched.terms.name, fetched.terms.path(self.core.running.folder()));
        self.lists.feeds.succeed(fetched, self.core.now());
        self.lists.failed.retain(|list| Path::new(&list.file) != path);
        if let Some(entries) = fetched.list.as_ref().map(|list| grouped(list.len() as u64)) {
            self.core.events.publish("list", name, format_args!("list {name} now has {entries} entries"));
        }
    }

    fn note_failure(&mut self, name: &str, error: &anyhow::Error) {
        if self.lists.feeds.fail(name, error, self.core.now()) {
            let has_copy = self.lists.configured.named.loaded.contains_key(name);
            let outcome = if has_copy { "its last good copy is in force" } else { "it is left out" };
            let message = format!("list {name} failed to refresh, so {outcome}: {error:#}");
            log::error!("{message}");
            self.core.events.publish_unlogged("list-failed", name, message);
        }
    }
}
