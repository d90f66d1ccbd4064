//! The daemon: it holds the running configuration, and makes each change in the kernel whole or not at all.
//!
//! This file has the state and the one way to change what is in force. [`service`] is the loop that drives it.

mod bans;
mod checks;
mod circuits;
mod control;
mod events;
mod fleet;
mod health;
mod interfaces;
mod last_good;
mod ledger;
mod lists;
mod rates;
mod request;
mod rows;
pub mod rules;
mod scrapes;
pub mod service;
mod watch;
mod why;

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::Result;
use limiter_ebpf::{clock::Nanos, share::Share, trie::Trie};

pub use self::rules::Origin;
use self::{
    bans::Court, circuits::Circuits, events::Events, fleet::Member, health::Vitals, interfaces::Bindings,
    last_good::LastGood, ledger::Ledger, rates::Samples, rules::Running, scrapes::Endpoint, watch::Watchers,
};
use crate::{
    compile::{self, Layout, Screen, Target, lists::BulkList},
    config::{AddressRange, Config, edit::Keys},
    files,
    fleet::holder::Shared,
    guard::{
        entries::{Kind, MAX_RECENT},
        sources::Sources,
    },
    host::{
        Mode,
        protected::{Protected, Role},
        sshd::Sshd,
    },
    instance::Instance,
    kernel::Kernel,
    protocol::Done,
    status::{FailedList, ListStatus, Status},
    text::{bare, quoted, seconds},
};

/// How often idle state is brought up to date.
const SWEEP: Duration = Duration::from_secs(3600);

pub struct Daemon {
    instance: Instance,
    mode: Option<Mode>,
    running: Running,
    sources: Sources,
    /// How many times a file and its lists have come into force.
    reloads: u64,
    failed_lists: Vec<FailedList>,
    /// The connected subnets that the list files cover, and are loaded without.
    spared: BTreeSet<AddressRange>,
    sshd: Sshd,
    swept: Instant,
    ledger: Ledger,
    court: Court,
    /// Not looked for while nothing can block or ban.
    protected: Option<Protected>,
    bindings: Bindings,
    /// What has been logged of the devices that would lose answers.
    answer_warnings: Vec<String>,
    /// The trie of the bulk list in force.
    bulk: Trie,
    kernel: Kernel,
    samples: Samples,
    events: Events,
    watchers: Watchers,
    endpoint: Endpoint,
    circuits: Circuits,
    vitals: Vitals,
    fleet: Option<Member>,
}

/// What a change brings. What it leaves out stays as it is, and is compiled again with the ledger as it stands.
#[derive(Default)]
struct Next {
    running: Option<Running>,
    sources: Option<Sources>,
    /// The bulk list must be built again.
    new_bulk: bool,
}

impl Daemon {
    /// Puts a configuration in force, in place of whatever the instance had left there.
    fn start(instance: &Instance, running: Running, mode: Option<Mode>, endpoint: Endpoint) -> Result<Self> {
        let mut kernel = Kernel::open(&instance.pins())?;
        service::release_memory();
        if !kernel.attachments().is_empty() {
            log::info!("taking over the limits that were left in force");
        }
        let mut daemon = Self {
            instance: instance.clone(),
            mode,
            running: running.clone(),
            sources: Sources::default(),
            reloads: 0,
            failed_lists: Vec::new(),
            spared: BTreeSet::new(),
            sshd: Sshd::default(),
            swept: Instant::now(),
            ledger: Ledger::open(&instance.store(), kernel.now().coarse)?,
            court: Court::new(),
            protected: None,
            bindings: Bindings::awaiting(&running.config.interfaces)?,
            answer_warnings: Vec::new(),
            bulk: Trie::default(),
            samples: Samples::new(kernel.totals()?),
            events: Events::new(),
            watchers: Watchers::new(),
            endpoint,
            circuits: Circuits::new(kernel.gates()),
            vitals: Vitals::default(),
            fleet: None,
            kernel,
        };
        daemon.kernel.sweep()?;
        let (sources, failed) = LastGood::new(&instance.store()).read(&running, &daemon.ledger)?;
        for list in &failed {
            log::error!("{list}");
            daemon.events.publish_unlogged("list-failed", &list.file, list);
        }
        daemon.failed_lists = failed;
        daemon.enforce_file(running, sources)?.iter().for_each(|warning| log::warn!("{warning}"));
        Ok(daemon)
    }

    fn now(&self) -> Nanos {
        self.kernel.now().coarse
    }

    /// Makes a change. `save` runs once the kernel has accepted it, and may still call it off.
    fn enforce(&mut self, next: Next, save: impl FnOnce(&mut Ledger) -> Result<()>) -> Result<()> {
        let now = self.now();
        let (running, sources) =
            (next.running.as_ref().unwrap_or(&self.running), next.sources.as_ref().unwrap_or(&self.sources));
        let (config, entries) = (&running.config, &self.ledger.entries);
        let bindings = self.bindings.rebind(&config.interfaces, self.kernel.attachments())?;
        let interfaces = bindings.present();

        let blocks = sources.len(Kind::Block) + entries.len(Kind::Block) + self.ledger.bans.serving();
        let guarded = blocks > 0 || config.rules.iter().any(|rule| rule.ban.is_some());
        let protected = guarded.then(|| self.discover_protected(config)).transpose()?;
        let subnets = protected.as_ref().map(|protected| &protected.subnets);
        let unchanged = next.sources.is_none() && subnets == self.protected.as_ref().map(|before| &before.subnets);
        let spared =
            if unchanged { self.spared.clone() } else { subnets.map(|all| sources.covered(all)).unwrap_or_default() };
        // Small lists join the recent entries, which saves each packet a lookup and each reload a new program.
        let small = Kind::BOTH.map(|kind| sources.len(kind)).iter().sum::<usize>() <= MAX_RECENT;
        let listed = |wanted: bool| sources.listed(&spared, now).take(if wanted { usize::MAX } else { 0 });
        let bulk = (next.new_bulk || spared != self.spared)
            .then(|| BulkList::new(listed(!small).chain(entries.bulk(now)).collect()));
        let bulk = bulk.filter(|bulk| bulk.trie.depth + self.bulk.depth != 0);
        let screen = Screen {
            bulk: bulk.as_ref().map_or(self.bulk, |bulk| bulk.trie),
            recent: listed(small).chain(entries.recent(now)).collect(),
            protected: protected.as_ref().map(Protected::ranges).unwrap_or_default(),
            ban_lengths: self.ledger.bans.lengths(),
            ban_secret: self.court.secret,
        };

        let fleet_share = self.fleet.as_ref().map_or(Share::WHOLE, Member::part);
        let target = Target { sampling: self.watchers.count() > 0, fleet_share, ..self.kernel.target(&interfaces) };
        let (metrics, listener) = (config.metrics, self.endpoint.bind(config.metrics)?);
        // What is set for a while must be able to undo itself.
        if let Some(lasting) = running.without_overrides() {
            compile::alone(&lasting?, &target)?;
        }
        let compile = |old: &Layout, bank| {
            compile::compile(config, &screen, &target, old, bank).map_err(|problem| running.explain(&problem))
        };
        let prepared = self.kernel.prepare(compile, bulk.map(|bulk| bulk.words))?;
        if self.court.is_unseated() {
            self.court.seat(config, &Layout::default(), &self.ledger.bans, &mut self.kernel)?;
        }
        let (new_caps, shared) = (prepared.compiled().new_caps(), Shared::all(config, prepared.compiled()));
        // Only a file brings dependencies. A hook that cannot follow the routes holds up no other change.
        if next.sources.is_some() {
            match health::exits(config, &interfaces).and_then(|exits| self.kernel.hook(&exits)) {
                // The limits do not need the hooks, and each change to the host's links tries again.
                Err(error) if self.reloads == 0 => log::error!("{error:#}"),
                hooked => _ = hooked?,
            }
        }
        save(&mut self.ledger)?;
        let before = self.bindings.status(self.kernel.attachments());
        self.kernel.commit(prepared, &interfaces, self.mode)?;

        self.endpoint.serve(metrics, listener);
        if let Some(member) = &mut self.fleet {
            member.follow(shared, self.kernel.arena()?);
        }
        self.bindings.replace(bindings);
        (self.protected, self.spared, self.bulk) = (protected, spared, screen.bulk);
        if let Some(running) = next.running {
            self.running = running;
        }
        if let Some(sources) = next.sources {
            (self.sources, self.reloads) = (sources, self.reloads + 1);
        }
        for interface in
            self.bindings.status(self.kernel.attachments()).iter().filter(|interface| !before.contains(interface))
        {
            match &interface.note {
                None => log::info!("limiting {} in {} mode", interface.name, interface.mode),
                Some(why) if interface.mode == "generic" => {
                    log::warn!("{} fell back to generic mode, which is slower: {why}", interface.name)
                }
                Some(_) => {}
            }
        }
        _ = self.check_answers().inspect_err(|error| log::warn!("{error:#}"));
        let layout = self.kernel.layout().clone();
        self.court.seat(&self.running.config, &layout, &self.ledger.bans, &mut self.kernel)?;
        self.follow_health(&new_caps)
    }

    fn enforce_unsaved(&mut self, next: Next) -> Result<()> {
        self.enforce(next, |_| Ok(()))
    }

    /// The addresses that blocks and bans spare.
    fn discover_protected(&self, config: &Config) -> Result<Protected> {
        let store = self.fleet.iter().flat_map(Member::store_addresses).map(|&address| (address, Role::FleetStore));
        Ok(Protected::discover(config)?.with(store))
    }

    /// Makes a change that brings new lists, and gives the warnings about them.
    fn enforce_lists(&mut self, running: Running, sources: Sources) -> Result<Vec<String>> {
        let running = running.with_ssh_ports(self.sshd.ports())?.unwrap_or(running);
        let next = Next { running: Some(running), sources: Some(sources), new_bulk: true };
        self.enforce_unsaved(next).inspect_err(|_| _ = self.follow_routes())?;
        let mut warnings =
            self.protected.as_ref().map(|protected| self.sources.lock_outs(protected)).unwrap_or_default();
        self.failed_lists.retain(|_| self.reloads == 1);
        let noted = self.ledger.note_lists(&self.sources, &self.failed_lists);
        let kept = LastGood::new(&self.instance.store()).keep(&self.sources, &self.failed_lists);
        warnings.extend([noted, kept].into_iter().filter_map(Result::err).map(|error| format!("{error:#}")));
        Ok(warnings)
    }

    fn reload(&mut self) -> Result<Done> {
        self.follow_interfaces()?;
        let running = self.running.reloaded()?;
        let sources = Sources::read(&running.config, running.folder())?;
        sources.files.iter().try_for_each(|(_, list)| self.ledger.check_list(list))?;
        let warnings = self.enforce_file(running, sources)?;
        Ok(Done { message: format!("reloaded: {}", self.sources.summary(&self.running.config)), warnings })
    }

    /// Follows sshd, as long as there are bans or services for its ports to be spared from.
    fn follow_sshd(&mut self) -> Result<()> {
        if !(self.is_guarded() || self.has_health()) || !self.running.config.finds_management {
            return Ok(());
        }
        let Some(running) = self.running.with_ssh_ports(self.sshd.ports())? else { return Ok(()) };
        self.enforce_unsaved(Next { running: Some(running), ..Next::default() })?;
        let ports: Vec<_> = self.running.config.management.iter().map(ToString::to_string).collect();
        log::info!("the management ports are now {}", ports.join(", "));
        Ok(())
    }

    /// `set`, or with no keys `unset`.
    fn edit(&mut self, name: &str, keys: Option<&Keys>, lasting: Option<Duration>) -> Result<Done> {
        let (running, save) = self.running.edited(name, keys, lasting)?;
        let write = |_: &mut Ledger| {
            save.as_ref()
                .map_or(Ok(()), |save| save.bytes.as_ref().map_or(Ok(()), |bytes| files::replace(&save.path, bytes)))
        };
        self.enforce(Next { running: Some(running), ..Next::default() }, write)?;

        let rule = self.running.config.rules.iter().find(|rule| rule.name == bare(name));
        let what = rule.map_or("removed".into(), |rule| format!("{} at {}", rule.scope.summary(), rule.limit));
        let kept = match (lasting, &save) {
            (Some(lasting), _) => format!("for {}", seconds(lasting)),
            (None, Some(save)) if save.bytes.is_none() => format!("as {} already says", save.path.display()),
            (None, Some(save)) => format!("saved to {}", save.path.display()),
            (None, None) => "not saved, as the daemon has no configuration file".into(),
        };
        Ok(Done::new(format!("rule {}: {what} ({kept})", quoted(name))))
    }

    /// Undoes each `--for` that has run out.
    fn expire_overrides(&mut self) -> Result<()> {
        let (running, names) = self.running.expired(Instant::now())?;
        self.enforce_unsaved(Next { running: Some(running), ..Next::default() })?;
        for name in names {
            self.events.publish("rule", &name, format_args!("the change to rule {} has run out", quoted(&name)));
        }
        Ok(())
    }

    /// Whether there are blocks or bans to protect addresses from.
    fn is_guarded(&self) -> bool {
        self.protected.is_some()
    }

    /// Once a second.
    fn tick(&mut self) -> Result<()> {
        self.samples.push(self.kernel.totals()?);
        let now = self.now();
        self.court.tend(&mut self.ledger.bans, &mut self.kernel, &mut self.events, now)?;
        if self.swept.elapsed() >= SWEEP {
            self.swept = Instant::now();
            self.kernel.sweep()?;
        }
        self.endpoint.retry();
        self.tend_fleet().and(self.ledger.tend(now)).and(self.restore_hooks()).and(self.follow_sshd())
    }

    fn status(&mut self) -> Result<Status> {
        let (totals, now) = (self.kernel.totals()?, self.now());
        let mut status = Status::new(&self.running.config, self.kernel.layout(), self.samples.reading(&totals));
        for rule in &mut status.rules {
            rule.expires_in = self
                .running
                .expiry(&rule.name)
                .map(|until| until.saturating_duration_since(Instant::now()).as_secs_f64());
        }
        status.interfaces = self.bindings.status(self.kernel.attachments());
        let [allows, blocks] = Kind::BOTH.map(|kind| self.sources.len(kind) + self.ledger.entries.count(kind, now));
        status.lists =
            ListStatus { allows, blocks, bans: self.ledger.bans.serving(), bans_refused: self.court.refused };
        status.failed_lists.clone_from(&self.failed_lists);
        self.health_status(&mut status, &totals);
        self.fleet_status(&mut status, &totals);
        Ok(status)
    }
}
