//! `fleet status`, `fleet apply` and `fleet forget`. Each is answered when the store has been, without holding up the
//! loop.

use anyhow::{Context, Result, anyhow, ensure};
use tokio::sync::oneshot;

use super::Member;
use crate::{
    api::protocol::{Done, FleetHost, Roster},
    config::fleet::published,
    daemon::Daemon,
    fleet::{RulesVersion, StoreTime, lease::Subject, plan::FleetState, session::Session},
    linux::bpf::Datapath,
    types::{error::Hinted, text::counted},
};

/// Another host's round can get in first, five times a second.
const TRIES: usize = 8;

impl Member {
    fn ask<T: Send + 'static, W: FnOnce(&mut Session) -> Result<T> + Send + 'static>(
        &self,
        work: W,
    ) -> impl Future<Output = Result<T>> + use<T, W> {
        let (done, outcome) = oneshot::channel();
        if let Some((link, _)) = &self.link {
            link.ask(work, |result| _ = done.send(result));
        }
        async { outcome.await.context("the fleet's settings changed meanwhile")? }
    }
}

fn until_done<T>(mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    (0..TRIES).find_map(|_| attempt().transpose()).context("other hosts kept getting in first; try again")?
}

impl<K: Datapath> Daemon<K> {
    fn member(&self) -> Result<&Member> {
        self.fleet.as_ref().ok_or_else(|| {
            anyhow!(Hinted::new("this host is in no fleet").fix("add a [fleet] section to its file, and reload"))
        })
    }

    /// Without the store, it shows this host alone.
    pub(in crate::daemon) fn roster(&mut self) -> Result<impl Future<Output = Result<Roster>> + use<K>> {
        let status = self.status()?;
        let member = self.member()?;
        let id = member.copy.identity.id.clone();
        let mut fleet = status.fleet.context("there is no fleet")?;
        let shares = status.rules.into_iter().filter_map(|rule| Some((rule.name, rule.share?))).collect();
        let (name, version, problem) = (member.copy.identity.host.to_string(), fleet.version, fleet.problem.clone());
        let alone = FleetHost { name, this: true, version, problem, shares, ..FleetHost::default() };
        let state = member.ask(move |session| until_done(|| session.revise(|state, now| hosts(state, &id, now))));
        Ok(async move {
            let outcome = state.await;
            (fleet.connected, fleet.error) = (outcome.is_ok(), outcome.as_ref().err().map(ToString::to_string));
            let (hosts, missing) = outcome.unwrap_or((vec![alone], 0));
            Ok(Roster { fleet, hosts, missing })
        })
    }

    /// The rules are tried beside this host's own first, and are in force here when it is answered.
    pub(in crate::daemon) fn publish(&self, text: String) -> Result<impl Future<Output = Result<Done>> + use<K>> {
        let member = self.member()?;
        let rules = published(&text).map_err(|problem| problem.in_file("the file", &text))?;
        let what = counted(rules.len(), "rule");
        self.fitted(&self.core.running, rules).context("they do not fit beside this host's own rules")?;
        let (known, fleet) = (member.latest().map(|known| (known.time, known.version)), member.access.fleet.clone());
        let next = move |stored: Option<RulesVersion>, now: StoreTime| {
            if stored.as_ref().is_some_and(|stored| stored.text == text && Some((stored.time, stored.version)) >= known)
            {
                return (stored, false);
            }
            let latest = stored.map(|stored| (stored.time, stored.version)).max(known);
            let version = latest.map_or(1, |(_, version)| version.saturating_add(1));
            (
                Some(RulesVersion { time: now.following(latest.map(|(time, _)| time)), version, text: text.clone() }),
                true,
            )
        };
        let outcome = member.ask(move |session| {
            let mut is_new = false;
            let mut publish = |stored, now| {
                let rules_version;
                (rules_version, is_new) = next(stored, now);
                rules_version
            };
            until_done(|| session.publish(&mut publish)).map(|published| (published.version, is_new))
        });
        Ok(async move {
            let (version, is_new) =
                outcome.await.map_err(|why| Hinted::of(&why).fix("apply the file again when it is back"))?;
            let verb = if is_new { "published" } else { "had already published" };
            Ok(Done::new(format!("{verb} {what} to fleet {fleet}, as version {version}"), is_new))
        })
    }

    pub(in crate::daemon) fn forget(&self, names: Vec<String>) -> Result<impl Future<Output = Result<Done>> + use<K>> {
        let named = !names.is_empty();
        let forget = move |state: &mut FleetState, now| state.forget(&names, now);
        let count = self.member()?.ask(move |session| until_done(|| session.revise(&forget)));
        Ok(async move {
            let count = count.await?;
            ensure!(count > 0 || !named, Hinted::new("no host of that name is silent").fix("look at `fleet status`"));
            Ok(Done::new(format!("forgot {}", counted(count, "silent host")), count > 0))
        })
    }
}

/// Gives every host by name, and how many more are awaited.
fn hosts(state: &FleetState, own: &str, now: StoreTime) -> (Vec<FleetHost>, usize) {
    let hosts = state.members.iter().map(|(id, member)| {
        let (report, silent) = (&member.report, member.is_silent(now));
        let totals = report.claims.iter().filter_map(|claim| match &claim.subject {
            Subject::Total(name) => {
                Some((name.to_string(), if silent { claim.fallback } else { claim.held }.fraction()))
            }
            Subject::Key(_) => None,
        });
        FleetHost {
            name: report.host.to_string(),
            this: id == own,
            silent,
            last_seen: now.since(report.time).as_secs_f64(),
            version: report.version,
            problem: report.problem.as_ref().map(ToString::to_string),
            heavy_keys: report.claims.len() - totals.clone().count(),
            shares: totals.collect(),
        }
    });
    let mut hosts: Vec<_> = hosts.collect();
    hosts.sort_by(|a, b| a.name.cmp(&b.name));
    (hosts, state.missing())
}
