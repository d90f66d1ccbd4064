//! The daemon: it holds the running configuration, and makes each change in the kernel whole or not at all.
//!
//! Each component owns its state, and is handed the [`Core`] and whatever else it needs. [`Daemon`] only puts them
//! together: `change` changes what is in force, `commands` and `follow` say when, and [`service`] is the loop.

mod answers;
mod bans;
mod change;
mod commands;
mod control;
mod core;
mod dispatch;
mod events;
#[cfg(test)]
mod fake;
mod fleet;
mod follow;
mod health;
mod inputs;
mod interfaces;
mod lists;
mod protect;
mod rates;
mod refresh;
mod request;
pub mod rules;
mod save;
mod scrapes;
pub mod service;
mod tables;
#[cfg(test)]
mod tests;
mod watch;
mod why;

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::Result;

use self::{
    answers::AnswerMonitor,
    bans::BanManager,
    core::Core,
    events::Events,
    fleet::Member,
    health::HealthMonitor,
    inputs::{Channels, Inputs},
    interfaces::Bindings,
    lists::Lists,
    protect::Protector,
    rates::Rates,
    rules::Running,
    scrapes::MetricsServer,
    tables::TableMonitor,
    watch::Watchers,
};
use crate::linux::host::forwards::Forwards;
use crate::{
    api::status::{ListStatus, Status},
    compile::Cap,
    linux::{
        bpf::Datapath,
        host::{Mode, sshd::Sshd},
        instance::Instance,
    },
};
use limiter_ebpf::abi::features::Features;

pub use self::rules::Origin;

/// Idle state is brought up to date this often.
const SWEEP: Duration = Duration::from_secs(3600);

/// What `run` has decided, and what stays so for the daemon's life.
struct Setup {
    instance: Instance,
    /// The folder that it keeps its state in.
    store: PathBuf,
    mode: Option<Mode>,
}

struct Daemon<K> {
    setup: Setup,
    core: Core<K>,
    lists: Lists,
    bans: BanManager,
    answers: AnswerMonitor,
    forwards: Forwards,
    health: HealthMonitor,
    fleet: Option<Member>,
    watchers: Watchers,
    protector: Protector,
    metrics: MetricsServer,
    rates: Rates,
    tables: TableMonitor,
    inputs: Inputs,
    sshd: Sshd,
    swept: Instant,
    /// This is set while [`Self::catch_up`] has work left.
    unfinished: Option<Vec<Cap>>,
}

impl<K: Datapath> Daemon<K> {
    /// Puts a configuration in force, in place of whatever the instance had left there.
    fn start(
        setup: Setup,
        mut kernel: K,
        running: Running,
        metrics: MetricsServer,
        channels: Channels,
    ) -> Result<Self> {
        if !kernel.attachments().is_empty() {
            log::info!("taking over the limits that were left in force");
        }
        let mut daemon = Self {
            lists: Lists::open(&setup.store, kernel.now().coarse)?,
            bans: BanManager::new(),
            answers: AnswerMonitor::default(),
            forwards: Forwards::default(),
            health: HealthMonitor::new(kernel.gates()),
            fleet: None,
            watchers: Watchers::new(),
            protector: Protector::open(&setup.store),
            metrics,
            rates: Rates::new(kernel.totals()?),
            tables: TableMonitor::new(),
            inputs: Inputs::new(channels, kernel.signals()?)?,
            sshd: Sshd::default(),
            swept: Instant::now(),
            unfinished: None,
            core: Core {
                bindings: Bindings::awaiting(&running.config.interfaces)?,
                running: running.clone(),
                events: Events::new(),
                kernel,
            },
            setup,
        };
        daemon.sweep()?;
        let running = daemon.protector.resume(&daemon.core).unwrap_or(running);
        let configured = daemon.lists.read_at_start(&running, &mut daemon.core.events)?;
        daemon.apply_file(running, configured)?.iter().for_each(|warning| log::warn!("{warning}"));
        Ok(daemon)
    }

    /// Says whether the first policy is in force.
    fn has_started(&self) -> bool {
        self.lists.reloads > 0
    }

    fn sweep(&mut self) -> Result<()> {
        self.swept = Instant::now();
        let kernel = &self.core.kernel;
        kernel.memory().map(|memory| kernel.layout().sweep(&memory, || kernel.now()))
    }

    /// Runs once a second, between changes. Each part goes on, whatever becomes of the others.
    fn tick(&mut self) -> Result<()> {
        self.metrics.retry();
        self.core.kernel.favour(self.rates.busy(self.core.kernel.layout()));
        let outcomes = [
            if self.swept.elapsed() >= SWEEP { self.sweep() } else { Ok(()) },
            self.catch_up(),
            self.fleet.iter_mut().try_for_each(|member| member.tick(&self.core.kernel)),
            self.enforce_lists(),
            self.review_tables(),
            self.refresh_feeds(),
            self.lists.tick(self.core.now()),
            health::restore_hooks(&mut self.core.kernel),
            self.answers.tick(&self.core.kernel),
            self.follow_forwards(),
            self.follow_sshd(),
            self.follow_protect(),
        ];
        outcomes.into_iter().collect()
    }

    /// Only cookies, the states of flows and caps ask for a socket.
    fn follow_forwards(&mut self) -> Result<()> {
        let asks = [Features::CHALLENGE, Features::STATE].into_iter().any(|feature| self.core.kernel.has(feature));
        if asks { self.forwards.look(self.core.kernel.tracker()) } else { Ok(()) }
    }

    fn status(&mut self) -> Result<Status> {
        let (interfaces, core) = (self.core.interfaces(), &self.core);
        let totals = core.kernel.totals()?;
        let mut status = Status::new(&core.running.config, core.kernel.layout(), self.rates.reading(&totals));
        for rule in &mut status.rules {
            let left = |until: Instant| until.saturating_duration_since(Instant::now()).as_secs_f64();
            rule.expires_in = core.running.expiry(&rule.name).map(left);
        }
        (status.interfaces, status.specialised) = (interfaces, core.kernel.is_specialised());
        self.protector.describe(&core.running.config, &mut status);
        status.lists = ListStatus { bans_refused: self.bans.refused, ..self.lists.status(core.now()) };
        let Running { config, .. } = &core.running;
        status.named_lists = self.lists.feeds.status(config, core.running.folder(), &self.lists.configured, core.now());
        status.failed_lists.clone_from(&self.lists.failed);
        self.health.describe(core, &totals, &mut status);
        self.fleet.iter().for_each(|member| member.describe(&core.kernel, &totals, &mut status));
        Ok(status)
    }
}
