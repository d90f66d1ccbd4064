//! The one way to change what is in force. A change has four phases:
//!
//! 1. **Build** the bulk list, on another thread.
//! 2. **Prepare** all else that can fail. To drop the result undoes it.
//! 3. **Commit**: save the change, and turn the packets to it.
//! 4. **Finish**: bring the daemon's own state up to date. The change is in force by then, so this cannot fail it.

use std::sync::Arc;

use anyhow::Result;
use limiter_ebpf::{abi::features::Features, algorithms::share::Share};
use tokio::net::TcpListener;

use super::{
    Daemon,
    core::Core,
    fleet::Member,
    health,
    interfaces::{self, Bindings},
    lists::{Bulk, BulkBuild},
    rules::Running,
    save::Save,
};
use crate::{
    api::status::InterfaceStatus,
    compile::{self, Cap, ListInput, Target},
    config::Config,
    fleet::holder::FleetRule,
    linux::{
        bpf::{Datapath, Staged, StateMemory},
        host,
    },
    lists::{
        configured::ConfiguredLists,
        entries::Kind,
        protected::{Protected, Role},
    },
    state::{growth::Needs, layout::Layout},
};

/// What a change brings. What it leaves out stays as it is, and is compiled again with the entries and bans of now.
#[derive(Default)]
pub struct Next<'a> {
    pub running: Option<Running>,
    pub configured: Option<Arc<ConfiguredLists>>,
    pub needs: Needs,
    pub save: Save<'a>,
}

struct Built {
    protected: Option<Protected>,
    bulk: Bulk,
}

/// What the daemon takes up once the kernel has committed.
struct Prepared {
    bindings: Bindings,
    metrics: Option<TcpListener>,
    /// The rules that a fleet shares, and their state.
    shared: Option<(Vec<FleetRule>, StateMemory)>,
    caps: Vec<Cap>,
}

impl<K: Datapath> Daemon<K> {
    /// Makes a change whole, or after an error not at all.
    pub(super) fn apply(&mut self, next: Next) -> Result<()> {
        let (mut built, list) = self.build(&next)?;
        let (staged, prepared) = self.prepare(&next, &mut built, list)?;
        let (before, interfaces) = (self.core.interfaces(), prepared.bindings.present());
        let commit = || self.core.kernel.commit(staged, &interfaces, self.setup.mode);
        next.save.and_commit(&mut self.lists.store, commit)?;
        self.finish(next, built, prepared, &before);
        Ok(())
    }

    /// Finds the addresses that blocks and bans spare.
    pub(super) fn discover_protected(&self, config: &Config) -> Result<Protected> {
        let store = self.fleet.iter().flat_map(Member::store_addresses).map(|&address| (address, Role::FleetStore));
        Ok(host::protected::discover(config)?.with(store))
    }

    fn build(&mut self, next: &Next) -> Result<(Built, Option<K::List>)> {
        let config = &next.running.as_ref().unwrap_or(&self.core.running).config;
        let configured = next.configured.as_ref().unwrap_or(&self.lists.configured);
        let blocks = configured.len(Kind::Block) + self.lists.entries.len(Kind::Block);
        let can_block = blocks > 0 || config.rules.iter().any(|rule| rule.ban.is_some());
        let protected = can_block.then(|| self.discover_protected(config)).transpose()?;
        let subnets = protected.as_ref().map(|protected| protected.subnets.clone()).unwrap_or_default();
        let (bulk, list) =
            match BulkBuild::needed(&self.lists, configured, config.classified_lists(), subnets, self.core.now()) {
                None => (self.lists.bulk.clone(), None),
                Some(build) => {
                    let fill = self.core.kernel.list_filler();
                    self.in_background(|| build.run(fill))??
                }
            };
        Ok((Built { protected, bulk }, list))
    }

    fn prepare(&mut self, next: &Next, built: &mut Built, list: Option<K::List>) -> Result<(K::Staged, Prepared)> {
        let (now, is_first) = (self.core.now(), !self.has_started());
        let running = next.running.as_ref().unwrap_or(&self.core.running);
        let config = &running.config;
        // Bans outlast their rules, and may have begun during the build.
        if built.protected.is_none() && self.lists.bans.active() > 0 {
            built.protected = Some(self.discover_protected(config)?);
        }
        let kernel = &mut self.core.kernel;
        let attachments = kernel.attachments();
        let bindings = self.core.bindings.rebind(&config.interfaces, &attachments)?;
        let interfaces = bindings.present();
        let configured = next.configured.as_ref().unwrap_or(&self.lists.configured);
        let lists = ListInput {
            protected: built.protected.as_ref().map(Protected::ranges).unwrap_or_default(),
            ban_secret: self.bans.secret,
            ..self.lists.input(configured, &built.bulk, now)
        };

        let fleet_share = self.fleet.as_ref().map_or(Share::WHOLE, Member::part);
        let (sampling, needs) = (self.watchers.count() > 0, next.needs.clone());
        let (tc_interfaces, xdp_interfaces) = interfaces::by_hook(&interfaces, &attachments, self.setup.mode);
        let target =
            Target { sampling, fleet_share, needs, tc_interfaces, xdp_interfaces, ..kernel.target(&interfaces) };
        let metrics = self.metrics.bind(config.metrics)?;
        // What is set for a while must be able to undo itself.
        if let Some(permanent) = running.without_overrides() {
            compile::alone(&permanent?, &target)?;
        }
        let compile = |old: &Layout, bank| {
            compile::compile(config, &lists, &target, old, bank).map_err(|problem| running.explain(&problem))
        };
        let staged = kernel.prepare(compile, list)?;
        // The stored bans must be in the new program's table before it takes over.
        if is_first {
            self.bans.configure(config, &Layout::default(), &self.lists.bans, kernel, now)?;
        }
        let memory = self.fleet.as_ref().map(|_| staged.memory()).transpose()?;
        let shared = memory.map(|memory| (FleetRule::all(config, staged.compiled()), memory));
        // The limits hold without the hooks, and each change to the host's links tries again. Only a file brings
        // dependencies, which do not work without them.
        let brings_dependencies = !is_first && next.configured.is_some() && !config.dependencies.is_empty();
        let tracks_flows = staged.compiled().settings.features.contains(Features::FLOWS);
        // No hook is taken off until the change is in force.
        let mut hook = |limited| match health::exits(config, limited, tracks_flows)? {
            exits if exits.is_empty() => Ok(()),
            exits => kernel.hook(&exits, config.peers()),
        };
        match hook(&[&interfaces[..], &self.core.bindings.present()].concat()) {
            Err(error) if !brings_dependencies || next.running.is_none() => log::error!("{error:#}"),
            hooked => hooked?,
        }
        let caps = staged.compiled().caps();
        Ok((staged, Prepared { bindings, metrics, shared, caps }))
    }

    fn finish(&mut self, next: Next, built: Built, prepared: Prepared, before: &[InterfaceStatus]) {
        if let Some(running) = next.running {
            self.core.running = running;
        }
        self.core.kernel.specialise();
        self.lists.follow(next.configured, built.bulk, built.protected);
        self.metrics.serve(self.core.running.config.metrics, prepared.metrics);
        if let (Some(member), Some((rules, memory))) = (&mut self.fleet, prepared.shared) {
            member.follow(rules, memory);
        }
        self.core.bindings.replace(prepared.bindings);
        interfaces::log_changes(before, &self.core.interfaces());
        _ = self.follow_forwards().inspect_err(|error| log::debug!("{error:#}"));
        _ = self.answers.examine(&mut self.core.kernel).inspect_err(|error| log::warn!("{error:#}"));
        _ = self.health.follow_routes(&mut self.core).inspect_err(|error| log::debug!("{error:#}"));
        self.unfinished = Some(prepared.caps);
        let caught_up = self.catch_up();
        self.inputs.log(caught_up);
    }

    /// Brings the bans, breakers and caps into line with the last change. It is tried each second until it succeeds.
    pub(super) fn catch_up(&mut self) -> Result<()> {
        let Some(caps) = self.unfinished.take() else { return Ok(()) };
        let (now, layout, Core { kernel, running, .. }) =
            (self.core.now(), self.core.kernel.layout().clone(), &mut self.core);
        let bans = self.bans.configure(&running.config, &layout, &self.lists.bans, kernel, now);
        bans.and(self.health.follow(&mut self.core, &self.lists.configured, &caps))
            .inspect_err(|_| self.unfinished = Some(caps))
    }

    /// Puts in force the blocks and bans that have come from the fleet, and ends the timeouts in named lists. It too is
    /// tried each second.
    pub(super) fn enforce_lists(&mut self) -> Result<()> {
        if self.lists.is_ahead() || self.lists.bulk.has_expired(self.core.now()) {
            self.apply(Next::default())
        } else {
            Ok(())
        }
    }
}
