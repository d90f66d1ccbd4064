//! The daemon's part in a fleet: joining, each trade with the link's thread, and the published rules.

mod commands;
mod sanctions;

use std::{path::Path, sync::mpsc::Sender};

use anyhow::{Context, Result};
use limiter_ebpf::share::Share;
use tokio::sync::mpsc;

use super::{Daemon, Next, Running};
use crate::{
    config::{Rule, fleet::published},
    fleet::{
        Edition, Label, StoreTime,
        copy::{Copy, Identity, Line},
        holder::{Holder, Reading, Shared},
        lease::Report,
        link::{Host, Link},
        session::{Access, News, Outgoing},
    },
    guard::sources::Sources,
    instance::Instance,
    kernel::Arena,
    status::{FleetStatus, Status},
    text::{counted, quoted},
};

/// The most records that are sent in one beat.
const BATCH: usize = 4096;

pub enum Message {
    Trade(Box<News>, Sender<Outgoing>),
    Lost(String),
}

/// The thread's way to the daemon's loop.
struct Mailbox(mpsc::UnboundedSender<Message>);

impl Host for Mailbox {
    fn trade(&mut self, news: News) -> Option<Outgoing> {
        let (reply, answer) = std::sync::mpsc::channel();
        self.0.send(Message::Trade(news.into(), reply)).ok()?;
        answer.recv().ok()
    }

    fn lose(&mut self, why: String) {
        _ = self.0.send(Message::Lost(why));
    }
}

pub struct Member {
    access: Access,
    copy: Copy,
    holder: Holder,
    /// None until a policy is in force.
    arena: Option<Arena>,
    link: Option<(Link, mpsc::UnboundedReceiver<Message>)>,
    /// Why the store cannot be used.
    outage: Option<String>,
    /// Newer rules that cannot be put in force here, and why.
    refused: Option<(Edition, String)>,
    /// Blocks or bans have arrived that the policy in force lacks.
    behind: bool,
    swept: StoreTime,
}

impl Member {
    /// How to reach the fleet that a configuration names, and this host's name in it.
    fn terms(running: &Running, instance: &Instance) -> Option<(Access, Label)> {
        let fleet = running.config.fleet.clone()?;
        let [password_file, ca_file] =
            [fleet.password_file, fleet.ca_file].map(|path| path.map(|path| running.folder().join(path)));
        let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let host = fleet.host.unwrap_or(if instance.is_default() { machine } else { format!("{machine}/{instance}") });
        Some((Access { url: fleet.url, fleet: fleet.name, password_file, ca_file }, Label::new(&host)))
    }

    fn open((access, host): (Access, Label), folder: &Path, holder: Holder) -> Result<Self> {
        access.client()?;
        let copy = Copy::open(folder, &access.fleet, host)?;
        let outage = Some("not connected yet".into());
        Ok(Self {
            access,
            copy,
            holder,
            arena: None,
            link: None,
            outage,
            refused: None,
            behind: false,
            swept: StoreTime(0),
        })
    }

    pub fn part(&self) -> Share {
        self.copy.part()
    }

    /// Takes up the policy that has just been put in force.
    pub fn follow(&mut self, rules: Vec<Shared>, arena: Arena) {
        self.holder.follow(rules);
        (self.arena, self.behind) = (Some(arena), false);
    }

    /// Gives its shares back to the others.
    pub fn leave(mut self) {
        if self.link.take().is_some_and(|(link, mailbox)| (drop(mailbox), link.leave()).1) {
            _ = self.copy.identify(Identity { left: true, ..self.copy.identity.clone() });
        }
    }

    fn version(&self) -> u32 {
        self.copy.edition.as_ref().map_or(0, |edition| edition.version)
    }

    /// The latest edition that this host has seen, in force or not.
    fn latest(&self) -> Option<&Edition> {
        self.refused.as_ref().map(|(edition, _)| edition).or(self.copy.edition.as_ref())
    }
}

/// The next message from the link's thread. Without a fleet there is never one.
pub async fn message(member: &mut Option<Member>) -> Option<Message> {
    member.as_mut()?.link.as_mut()?.1.recv().await
}

fn rules_of(edition: &Edition) -> Result<Vec<Rule>> {
    published(&edition.text)
        .map_err(|problem| problem.in_file(format_args!("version {}", edition.version), &edition.text))
}

impl Daemon {
    /// Puts a configuration file in force, and joins, changes or leaves a fleet as it says. Gives the warnings.
    pub(super) fn enforce_file(&mut self, running: Running, sources: Sources) -> Result<Vec<String>> {
        let terms = Member::terms(&running, &self.instance);
        if terms == self.fleet.as_ref().map(|member| (member.access.clone(), member.copy.identity.host.clone())) {
            let warnings = self.enforce_lists(running, sources)?;
            // The host's own rules may have made room.
            if let Some((edition, _)) = self.fleet.as_mut().and_then(|member| member.refused.take()) {
                self.adopt_edition(edition);
            }
            return Ok(warnings);
        }

        let open = |terms| Member::open(terms, &self.instance.store(), Holder::new(self.now()));
        let mut member = terms.map(open).transpose()?;
        let mut running = running.with_published(Vec::new())?;
        if let Some(member) = &mut member
            && let Some(edition) = member.copy.edition.take()
        {
            match rules_of(&edition).and_then(|rules| self.fitted(&running, rules)) {
                Ok(fitted) => (running, member.copy.edition) = (fitted, Some(edition)),
                Err(error) => {
                    log::error!("the fleet's rules are not in force: {error:#}");
                    member.refused = Some((edition, format!("{error:#}")));
                }
            }
        }
        let old = std::mem::replace(&mut self.fleet, member);
        let warnings = match self.enforce_lists(running, sources) {
            Ok(warnings) => warnings,
            Err(error) => {
                self.fleet = old;
                return Err(error);
            }
        };
        let id = self.fleet.as_ref().map(|member| member.copy.identity.id.clone());
        old.filter(|old| Some(&old.copy.identity.id) != id.as_ref()).into_iter().for_each(Member::leave);
        if let Some((member, id)) = self.fleet.as_mut().zip(id) {
            let (mailbox, messages) = mpsc::unbounded_channel();
            member.link = Some((Link::start(member.access.clone(), id, Mailbox(mailbox))?, messages));
        }
        Ok(warnings)
    }

    /// `running` with these published rules, if they compile together.
    fn fitted(&self, running: &Running, rules: Vec<Rule>) -> Result<Running> {
        let running = running.with_published(rules)?;
        crate::compile::alone(&running.config, &self.kernel.target(&[]))?;
        Ok(running)
    }

    /// Puts the fleet's rules in force whole, or keeps the ones that are.
    fn adopt_edition(&mut self, edition: Edition) {
        let outcome = rules_of(&edition).and_then(|rules| {
            let count = rules.len();
            let running = self.running.with_published(rules)?;
            self.enforce(Next { running: Some(running), ..Next::default() }, |_| Ok(())).map(|()| count)
        });
        let (Some(member), version) = (&mut self.fleet, edition.version) else { return };
        match outcome {
            Ok(count) => {
                let message = format!("version {version} of the fleet's rules is in force: {}", counted(count, "rule"));
                self.events.publish("fleet-rules", version, message);
                _ = member.copy.store.commit(&[Line::Rules(edition.clone())]).inspect_err(|why| log::error!("{why:#}"));
                (member.copy.edition, member.refused) = (Some(edition), None);
            }
            Err(error) => {
                let message =
                    format!("version {version} of the fleet's rules is refused, and changes nothing: {error:#}");
                log::error!("{message}");
                self.events.publish_unlogged("fleet-rules-failed", version, message);
                member.refused = Some((edition, format!("{error:#}")));
            }
        }
    }

    pub(super) fn hear_fleet(&mut self, message: Message) -> Result<()> {
        let member = self.fleet.as_mut().context("there is no fleet")?;
        let name = quoted(&member.access.fleet);
        match message {
            Message::Lost(why) => {
                if member.outage.replace(why.clone()).as_ref() != Some(&why) {
                    let message = format!("{why}; this host goes on limiting, and keeps trying");
                    log::warn!("{message}");
                    self.events.publish_unlogged("fleet-lost", &member.access.fleet, message);
                }
                Ok(())
            }
            Message::Trade(mut news, reply) => {
                if member.outage.take().is_some() {
                    let message = format!("joined fleet {name} at {}", member.access.url.address());
                    self.events.publish("fleet-joined", &member.access.fleet, message);
                }
                if news.refused > 0 {
                    log::warn!("left out {} in fleet {name} that made no sense", counted(news.refused, "record"));
                }
                let is_new = |edition: &mut Edition| member.latest().is_none_or(|known| known.time < edition.time);
                if let Some(edition) = news.edition.take_if(is_new) {
                    self.adopt_edition(edition);
                }
                // Each part goes on, whatever has become of the others.
                let mut outgoing = Outgoing::default();
                let outcomes =
                    [self.trade_sanctions(&mut news, &mut outgoing), self.trade_shares(&news, &mut outgoing)];
                let own = self.fleet.as_ref().and_then(|member| member.copy.edition.as_ref());
                outgoing.edition = own.filter(|own| own.time > news.rules_time).cloned();
                _ = reply.send(outgoing);
                outcomes.into_iter().collect()
            }
        }
    }

    fn trade_shares(&mut self, news: &News, outgoing: &mut Outgoing) -> Result<()> {
        let Some(member) = &mut self.fleet else { return Ok(()) };
        let Some(arena) = &member.arena else { return Ok(()) };
        let reading = Reading { arena, totals: &self.kernel.totals()?, now: self.kernel.now() };
        let mut identity = member.copy.identity.clone();
        if let Some(grant) = news.grant.as_ref().filter(|grant| member.holder.accept(grant, reading)) {
            (identity.standing, identity.left) = (Some(grant.standing), false);
        }
        if news.complete {
            member.holder.give_up();
        }
        let number = fastrand::u64(..);
        outgoing.report = member.holder.claim(number, member.copy.hosts(), reading).map(|claims| Report {
            number,
            time: news.now(),
            host: identity.host.clone(),
            standing: identity.standing.filter(|_| !identity.left),
            version: member.version(),
            problem: member.refused.as_ref().map(|(_, why)| Label::new(why.lines().next().unwrap_or_default())),
            claims,
        });
        member.copy.identify(identity)
    }

    /// Once a second.
    pub(super) fn tend_fleet(&mut self) -> Result<()> {
        let Some(member) = &mut self.fleet else { return Ok(()) };
        if let Some(arena) = &member.arena {
            let reading = Reading { arena, totals: &self.kernel.totals()?, now: self.kernel.now() };
            member.holder.tend(member.copy.hosts(), reading);
        }
        let tended = member.copy.tend();
        if member.behind { self.enforce(Next { new_bulk: true, ..Next::default() }, |_| Ok(())) } else { Ok(()) }
            .and(tended)
    }

    pub(super) fn fleet_status(&self, status: &mut Status, totals: &crate::totals::Totals) {
        let Some(member) = &self.fleet else { return };
        status.fleet = Some(FleetStatus {
            name: member.access.fleet.clone(),
            store: member.access.url.address(),
            connected: member.outage.is_none(),
            error: member.outage.clone(),
            size: member.copy.hosts(),
            version: member.version(),
            problem: member.refused.as_ref().map(|(_, why)| why.clone()),
        });
        let Some(arena) = &member.arena else { return };
        let shares: std::collections::HashMap<_, _> =
            member.holder.shares(Reading { arena, totals, now: self.kernel.now() }).collect();
        for rule in &mut status.rules {
            let place = self.kernel.layout().rules.get(&rule.name);
            rule.share = place.and_then(|place| shares.get(&place.id)).map(|share| share.fraction());
        }
    }
}
