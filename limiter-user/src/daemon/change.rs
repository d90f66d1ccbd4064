//! The one way to change what is in force. A change has four phases:
//!
//! 1. **Build** the bulk list, on another thread.
//! 2. **Prepare** all else that can fail. To drop the result undoes it.
//! 3. **Commit**: save the change, and turn the packets to it.
//! 4. **Finish**: bring the daemon's own state up to date. The change is in force by then, so this cannot fail it.

use std::sync::Arc;

use anyhow::Result;
use limiter_ebpf::algorithms::{bulkhead::Bulkhead, share::Share};
use tokio::net::TcpListener;

use super::{
    Daemon,
    bulk::{self, Bulk},
    fleet::Member,
    health,
    interfaces::Bindings,
    rules::Running,
    save::Save,
};
use crate::{
    api::status::{InterfaceMode, InterfaceStatus},
    compile::{self, ListInput, Target},
    fleet::holder::FleetRule,
    linux::bpf::{self, ListMap, StateMemory},
    lists::{configured::ConfiguredLists, entries::Kind, protected::Protected},
    state::layout::Layout,
};

/// What a change brings. What it leaves out stays as it is, and is compiled again with the entries and bans of now.
#[derive(Default)]
pub struct Next<'a> {
    pub running: Option<Running>,
    pub sources: Option<Arc<ConfiguredLists>>,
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
    /// In a fleet, the rules that it shares and their state.
    shared: Option<(Vec<FleetRule>, StateMemory)>,
    new_caps: NewCaps,
}

/// The caps whose tables lack the connections that are already open.
pub type NewCaps = Vec<(String, Bulkhead)>;

impl Daemon {
    /// Makes a change whole, or after an error not at all.
    pub(super) fn apply(&mut self, next: Next) -> Result<()> {
        let (mut built, list) = self.build(&next)?;
        let (policy, prepared) = self.prepare(&next, &mut built, list)?;
        let (before, interfaces) = (self.bindings.status(self.kernel.attachments()), prepared.bindings.present());
        next.save.and_commit(&mut self.list_state.store, || self.kernel.commit(policy, &interfaces, self.mode))?;
        self.finish(next, built, prepared, &before);
        Ok(())
    }

    fn build(&mut self, next: &Next) -> Result<(Built, Option<ListMap>)> {
        let config = &next.running.as_ref().unwrap_or(&self.running).config;
        let sources = next.sources.as_ref().unwrap_or(&self.sources).clone();
        let blocks = sources.len(Kind::Block) + self.list_state.entries.len(Kind::Block);
        let can_block = blocks > 0 || config.rules.iter().any(|rule| rule.ban.is_some());
        let protected = can_block.then(|| self.discover_protected(config)).transpose()?;
        let subnets = protected.as_ref().map(|protected| protected.subnets.clone()).unwrap_or_default();
        let (bulk, list) = self.build_bulk(&sources, subnets)?;
        Ok((Built { protected, bulk }, list))
    }

    fn prepare(&mut self, next: &Next, built: &mut Built, list: Option<ListMap>) -> Result<(bpf::Prepared, Prepared)> {
        let (now, running) = (self.now(), next.running.as_ref().unwrap_or(&self.running));
        let (config, sources) = (&running.config, next.sources.as_ref().unwrap_or(&self.sources));
        let bindings = self.bindings.rebind(&config.interfaces, self.kernel.attachments())?;
        let interfaces = bindings.present();
        // Bans outlast their rules, and may have begun during the build.
        if built.protected.is_none() && self.list_state.bans.active() > 0 {
            built.protected = Some(self.discover_protected(config)?);
        }
        let small_files = bulk::is_small(sources).then(|| sources.listed(&built.bulk.spared, now));
        let lists = ListInput {
            bulk: built.bulk.trie,
            recent: small_files.into_iter().flatten().chain(self.list_state.entries.recent(now)).collect(),
            protected: built.protected.as_ref().map(Protected::ranges).unwrap_or_default(),
            ban_lengths: self.list_state.bans.lengths(),
            ban_secret: self.ban_manager.secret,
        };

        let fleet_share = self.fleet.as_ref().map_or(Share::WHOLE, Member::part);
        let target = Target { sampling: self.watchers.count() > 0, fleet_share, ..self.kernel.target(&interfaces) };
        let metrics = self.endpoint.bind(config.metrics)?;
        // What is set for a while must be able to undo itself.
        if let Some(permanent) = running.without_overrides() {
            compile::alone(&permanent?, &target)?;
        }
        let compile = |old: &Layout, bank| {
            compile::compile(config, &lists, &target, old, bank).map_err(|problem| running.explain(&problem))
        };
        let policy = self.kernel.prepare(compile, list)?;
        // The stored bans must be in the new program's table before it takes over.
        if self.reloads == 0 {
            self.ban_manager.configure(config, &Layout::default(), &self.list_state.bans, &mut self.kernel)?;
        }
        let memory = self.fleet.as_ref().map(|_| policy.memory()).transpose()?;
        let shared = memory.map(|memory| (FleetRule::all(config, policy.compiled()), memory));
        // Only a file brings dependencies. A hook that cannot follow the routes holds up no other change.
        if next.sources.is_some() {
            match health::exits(config, &interfaces).and_then(|exits| self.kernel.hook(&exits)) {
                // The limits do not need the hooks, and each change to the host's links tries again.
                Err(error) if self.reloads == 0 => log::error!("{error:#}"),
                hooked => _ = hooked?,
            }
        }
        let new_caps = policy.compiled().new_caps();
        Ok((policy, Prepared { bindings, metrics, shared, new_caps }))
    }

    fn finish(&mut self, next: Next, built: Built, prepared: Prepared, before: &[InterfaceStatus]) {
        if let Some(running) = next.running {
            self.running = running;
        }
        if let Some(sources) = next.sources {
            (self.sources, self.reloads) = (sources, self.reloads + 1);
        }
        (self.protected, self.bulk) = (built.protected, built.bulk);
        self.endpoint.serve(self.running.config.metrics, prepared.metrics);
        if let (Some(member), Some((rules, memory))) = (&mut self.fleet, prepared.shared) {
            member.follow(rules, memory);
        }
        self.bindings.replace(prepared.bindings);
        let now = self.bindings.status(self.kernel.attachments());
        for interface in now.iter().filter(|interface| !before.contains(interface)) {
            match &interface.note {
                None => log::info!("limiting {} in {} mode", interface.name, interface.mode),
                Some(why) if interface.mode == InterfaceMode::Generic => {
                    log::warn!("{} fell back to generic mode, which is slower: {why}", interface.name)
                }
                Some(_) => {}
            }
        }
        _ = self.check_answers().inspect_err(|error| log::warn!("{error:#}"));
        self.unfinished = Some(prepared.new_caps);
        let caught_up = self.catch_up();
        self.inputs.log(caught_up);
    }

    /// Brings the bans, breakers and caps into line with the last change. It is tried each second until it succeeds.
    pub(super) fn catch_up(&mut self) -> Result<()> {
        let Some(new_caps) = self.unfinished.take() else { return Ok(()) };
        let layout = self.kernel.layout().clone();
        let bans = self.ban_manager.configure(&self.running.config, &layout, &self.list_state.bans, &mut self.kernel);
        bans.and(self.follow_health(&new_caps)).inspect_err(|_| self.unfinished = Some(new_caps))
    }
}
