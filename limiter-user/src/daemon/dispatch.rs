//! Hands each request to the code that carries it out, and sends the answer.

use anyhow::Result;

use super::{
    Daemon,
    control::{Call, Caller},
    fleet::Member,
    lists::{Rows, describe},
    watch,
    why::Explainer,
};
use crate::linux::allocator;
use crate::{
    api::protocol::{Done, Request},
    linux::bpf::Datapath,
    lists::entries::Kind,
    types::addresses::AddressRange,
};

impl Request {
    /// Says whether it must wait while a change is being built: it makes one, or would show one that may yet fail.
    pub(super) fn waits_for_changes(&self) -> bool {
        !matches!(
            self,
            Self::Status
                | Self::Config
                | Self::Attacks
                | Self::Compare { .. }
                | Self::Why(_)
                | Self::Denied { .. }
                | Self::Events { .. }
                | Self::Breaker { .. }
                | Self::Report { .. }
                | Self::Degrade { .. }
        )
    }
}

impl<K: Datapath> Daemon<K> {
    pub(super) fn answer(&mut self, Call { request, caller }: Call) {
        let (kind, subject, done) = match request {
            Request::Detach => unreachable!("it ends the daemon's loop"),
            Request::Status => return send(caller, self.status()),
            Request::Config => return send(caller, self.core.running.printed()),
            Request::List { all, from } => return send(caller, Ok(self.rows().list(all, from))),
            Request::Denied { most } => return send(caller, Ok(self.rows().denied(most))),
            Request::Why(question) => return send(caller, self.explainer().why(&question)),
            Request::Events { recent } => return self.core.events.follow(caller, recent),
            Request::Attacks => return send(caller, Ok(self.protector.attacks(&self.core.running.config))),
            Request::Samples(frames) => {
                let feed = self.watchers.subscribe(frames);
                return watch::stream(caller, feed.and_then(|feed| self.follow_watchers().map(|()| feed)));
            }
            Request::Breaker { name, state, duration } => {
                return send(caller, self.health.command_breaker(&mut self.core, &name, state, duration));
            }
            Request::Report { name, calls } => return send(caller, self.health.report(&mut self.core, &name, calls)),
            Request::Degrade { level, duration } => (
                "degrade",
                level.map_or("auto".into(), |level| level.to_string()),
                self.health.degrade(&mut self.core, level, duration),
            ),
            Request::Roster => return send_later(caller, self.roster()),
            Request::Publish { text } => return send_later(caller, self.publish(text)),
            Request::Forget { hosts } => return send_later(caller, self.forget(hosts)),
            Request::Reload => return send(caller, self.reload_with_event()),
            Request::Set { name, keys, duration } => ("rule", name.clone(), self.edit(&name, Some(&keys), duration)),
            Request::Unset { name, duration } => ("rule", name.clone(), self.edit(&name, None, duration)),
            Request::Compare { texts } => return send(caller, self.core.running.compared(texts)),
            Request::AddEntries(addition) => {
                (addition.kind.name(), subject(&addition.ranges, &addition.lists), self.add(addition))
            }
            Request::RemoveEntries { kind, ranges, lists, owner } => (
                if kind == Kind::Block { "unblock" } else { "disallow" },
                subject(&ranges, &lists),
                self.remove(kind, ranges, &lists, owner),
            ),
        };
        send(caller, self.with_event(kind, &subject, done));
    }

    fn rows(&self) -> Rows<'_, Option<Member>> {
        Rows { lists: &self.lists, dry_run: &self.bans.dry_run, origins: &self.fleet, now: self.core.now() }
    }

    fn explainer(&self) -> Explainer<'_, K> {
        Explainer { core: &self.core, lists: &self.lists, health: &self.health }
    }

    pub(super) fn reload_with_event(&mut self) -> Result<Done> {
        let done = self.reload();
        if let Err(error) = &done {
            self.core.events.publish_unlogged(
                "reload-failed",
                "configuration",
                format_args!("not reloaded: {error:#}"),
            );
        }
        self.with_event("reload", "configuration", done)
    }

    fn with_event(&mut self, kind: &str, subject: &str, done: Result<Done>) -> Result<Done> {
        done.inspect(|done| {
            self.core.events.publish(kind, subject, &done.message);
            done.warnings.iter().for_each(|warning| log::warn!("{warning}"));
        })
    }
}

fn subject(ranges: &[AddressRange], lists: &[String]) -> String {
    lists.first().map_or_else(|| describe(ranges), |name| format!("@{name}"))
}

/// Answers in the background.
fn send<T: serde::Serialize + 'static>(caller: Caller, result: Result<T>) {
    let sent = caller.answer(result);
    tokio::spawn(async {
        sent.await;
        allocator::release();
    });
}

/// Answers in the background, once the work is done.
fn send_later<T: serde::Serialize + Send + 'static>(
    caller: Caller,
    work: Result<impl Future<Output = Result<T>> + Send + 'static>,
) {
    tokio::spawn(async { caller.answer(async { work?.await }.await).await });
}
