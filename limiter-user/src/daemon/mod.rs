//! The daemon: it holds the running configuration, and makes each change in the kernel whole or not at all.
//!
//! This file has its state, `change` the way to change what is in force, and [`service`] the loop that drives it.

mod bans;
mod bulk;
mod change;
mod checks;
mod circuits;
mod control;
mod dispatch;
mod events;
mod fleet;
mod health;
mod inputs;
mod interfaces;
mod last_good;
mod list_state;
mod lists;
mod memory;
mod rates;
mod request;
mod rows;
pub mod rules;
mod save;
mod scrapes;
pub mod service;
mod watch;
mod why;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use limiter_ebpf::base::time::Nanos;

use self::{
    bans::BanManager,
    bulk::Bulk,
    change::{NewCaps, Next},
    circuits::Circuits,
    events::Events,
    fleet::Member,
    health::LoadMonitor,
    inputs::{Channels, Inputs},
    interfaces::Bindings,
    last_good::LastGood,
    list_state::ListState,
    rates::Rates,
    rules::Running,
    save::Save,
    scrapes::MetricsServer,
    watch::Watchers,
};
use crate::{
    api::{
        protocol::Done,
        status::{FailedList, ListStatus, Status},
    },
    config::{Config, edit::Keys},
    linux::{
        bpf::Kernel,
        host::{self, Mode, sshd::Sshd},
        instance::Instance,
    },
    lists::{
        configured::ConfiguredLists,
        entries::Kind,
        protected::{Protected, Role},
    },
    types::text::{bare, quoted, seconds},
};

pub use self::rules::Origin;

/// How often idle state is brought up to date.
const SWEEP: Duration = Duration::from_secs(3600);

pub struct Daemon {
    instance: Instance,
    mode: Option<Mode>,
    running: Running,
    sources: Arc<ConfiguredLists>,
    /// How many times a file and its lists have come into force.
    reloads: u64,
    failed_lists: Vec<FailedList>,
    sshd: Sshd,
    swept: Instant,
    list_state: ListState,
    ban_manager: BanManager,
    /// Not looked for while nothing can block or ban.
    protected: Option<Protected>,
    bindings: Bindings,
    /// What has been logged of the devices that would lose answers.
    answer_warnings: Vec<String>,
    bulk: Bulk,
    /// Set while [`Self::catch_up`] has work left.
    unfinished: Option<NewCaps>,
    inputs: Inputs,
    kernel: Kernel,
    samples: Rates,
    events: Events,
    watchers: Watchers,
    endpoint: MetricsServer,
    circuits: Circuits,
    monitor: LoadMonitor,
    fleet: Option<Member>,
}

impl Daemon {
    /// Puts a configuration in force, in place of whatever the instance had left there.
    fn start(
        instance: &Instance,
        running: Running,
        mode: Option<Mode>,
        endpoint: MetricsServer,
        channels: Channels,
    ) -> Result<Self> {
        let mut kernel = Kernel::open(&instance.pins())?;
        memory::release();
        if !kernel.attachments().is_empty() {
            log::info!("taking over the limits that were left in force");
        }
        let mut daemon = Self {
            instance: instance.clone(),
            mode,
            running: running.clone(),
            sources: Arc::default(),
            reloads: 0,
            failed_lists: Vec::new(),
            sshd: Sshd::default(),
            swept: Instant::now(),
            list_state: ListState::open(&instance.store(), kernel.now().coarse)?,
            ban_manager: BanManager::new(),
            protected: None,
            bindings: Bindings::awaiting(&running.config.interfaces)?,
            answer_warnings: Vec::new(),
            bulk: Bulk::default(),
            unfinished: None,
            inputs: Inputs::new(channels, &kernel)?,
            samples: Rates::new(kernel.totals()?),
            events: Events::new(),
            watchers: Watchers::new(),
            endpoint,
            circuits: Circuits::new(kernel.gates()),
            monitor: LoadMonitor::default(),
            fleet: None,
            kernel,
        };
        daemon.kernel.sweep()?;
        let (sources, failed) = LastGood::new(&instance.store()).read(&running, &daemon.list_state)?;
        for list in &failed {
            log::error!("{list}");
            daemon.events.publish_unlogged("list-failed", &list.file, list);
        }
        daemon.failed_lists = failed;
        daemon.apply_file(running, sources)?.iter().for_each(|warning| log::warn!("{warning}"));
        Ok(daemon)
    }

    fn now(&self) -> Nanos {
        self.kernel.now().coarse
    }

    /// The addresses that blocks and bans spare.
    fn discover_protected(&self, config: &Config) -> Result<Protected> {
        let store = self.fleet.iter().flat_map(Member::store_addresses).map(|&address| (address, Role::FleetStore));
        Ok(host::protected::discover(config)?.with(store))
    }

    /// Makes a change that brings new lists, and gives the warnings about them.
    fn apply_lists(&mut self, running: Running, sources: ConfiguredLists) -> Result<Vec<String>> {
        let running = running.with_ssh_ports(self.sshd.ports())?.unwrap_or(running);
        let next = Next { running: Some(running), sources: Some(sources.into()), ..Next::default() };
        self.apply(next).inspect_err(|_| _ = self.follow_routes())?;
        self.failed_lists.retain(|_| self.reloads == 1);
        let noted = self.list_state.note_lists(&self.sources, &self.failed_lists);
        let (sources, protected, failed) = (self.sources.clone(), self.protected.clone(), self.failed_lists.clone());
        let copies = LastGood::new(&self.instance.store());
        let review = move || (protected.map(|protected| sources.lock_outs(&protected)), copies.keep(&sources, &failed));
        let (lock_outs, kept) = self.in_background(review).unwrap_or_else(|error| (None, Err(error)));
        let failures = [noted, kept].into_iter().filter_map(Result::err).map(|error| format!("{error:#}"));
        Ok(lock_outs.into_iter().flatten().chain(failures).collect())
    }

    fn reload(&mut self) -> Result<Done> {
        self.follow_interfaces()?;
        let running = self.running.reloaded()?;
        let (config, folder) = (running.config.clone(), running.folder().to_owned());
        let sources = self.in_background(move || ConfiguredLists::read(&config, &folder))??;
        sources.files.iter().try_for_each(|(_, list)| self.list_state.check_list(list))?;
        let warnings = self.apply_file(running, sources)?;
        Ok(Done { message: format!("reloaded: {}", self.sources.summary(&self.running.config)), warnings })
    }

    /// Follows sshd, as long as there are bans or services for its ports to be spared from.
    fn follow_sshd(&mut self) -> Result<()> {
        if !(self.is_guarded() || self.has_health()) || !self.running.config.finds_management {
            return Ok(());
        }
        let Some(running) = self.running.with_ssh_ports(self.sshd.ports())? else { return Ok(()) };
        self.apply(Next { running: Some(running), ..Next::default() })?;
        let ports: Vec<_> = self.running.config.management.iter().map(ToString::to_string).collect();
        log::info!("the management ports are now {}", ports.join(", "));
        Ok(())
    }

    /// `set`, or with no keys `unset`.
    fn edit(&mut self, name: &str, keys: Option<&Keys>, duration: Option<Duration>) -> Result<Done> {
        let (running, edit) = self.running.edited(name, keys, duration)?;
        let save = edit.as_ref().map_or(Save::Nothing, Save::File);
        self.apply(Next { running: Some(running), save, ..Next::default() })?;

        let rule = self.running.config.rules.iter().find(|rule| rule.name == bare(name));
        let what = rule.map_or("removed".into(), |rule| format!("{} at {}", rule.scope.summary(), rule.limit));
        let kept = match (duration, &edit) {
            (Some(duration), _) => format!("for {}", seconds(duration)),
            (None, Some(edit)) if !edit.changes_file() => format!("as {} already says", edit.path.display()),
            (None, Some(edit)) => format!("saved to {}", edit.path.display()),
            (None, None) => "not saved, as the daemon has no configuration file".into(),
        };
        Ok(Done::new(format!("rule {}: {what} ({kept})", quoted(name))))
    }

    /// Undoes each `--for` that has run out.
    fn expire_overrides(&mut self) -> Result<()> {
        let (running, names) = self.running.expired(Instant::now())?;
        self.apply(Next { running: Some(running), ..Next::default() })?;
        for name in names {
            self.events.publish("rule", &name, format_args!("the change to rule {} has expired", quoted(&name)));
        }
        Ok(())
    }

    /// Whether there are blocks or bans to protect addresses from.
    fn is_guarded(&self) -> bool {
        self.protected.is_some()
    }

    /// Once a second, between changes.
    fn tick(&mut self) -> Result<()> {
        if self.swept.elapsed() >= SWEEP {
            self.swept = Instant::now();
            self.kernel.sweep()?;
        }
        self.endpoint.retry();
        let outcomes = [
            self.catch_up(),
            self.tick_fleet(),
            self.list_state.tick(self.now()),
            self.restore_hooks(),
            self.follow_sshd(),
        ];
        outcomes.into_iter().collect()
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
        let [allows, blocks] = Kind::BOTH.map(|kind| self.sources.len(kind) + self.list_state.entries.count(kind, now));
        status.lists =
            ListStatus { allows, blocks, bans: self.list_state.bans.active(), bans_refused: self.ban_manager.refused };
        status.failed_lists.clone_from(&self.failed_lists);
        self.health_status(&mut status, &totals);
        self.fleet_status(&mut status, &totals);
        Ok(status)
    }
}
