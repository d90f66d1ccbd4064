//! The changes that follow from the host: its interfaces, its addresses and routes, and where sshd listens.

use anyhow::Result;
use limiter_ebpf::abi::features::Features;

use super::{Daemon, change::Next};
use crate::{
    linux::{bpf::Datapath, host::Interface},
    types::error::Hinted,
};

impl<K: Datapath> Daemon<K> {
    /// Catches up with the host's interfaces, addresses, gateways and resolvers, and says whether that mattered.
    pub(super) fn follow_host(&mut self) -> Result<bool> {
        let mut changed = self.follow_interfaces()?;
        if let Some(protected) = &self.lists.protected
            && *protected != self.discover_protected(&self.core.running.config)?
        {
            self.apply(Next::default())?;
            changed = true;
        }
        self.health.follow_routes(&mut self.core)?;
        self.answers.examine(&mut self.core.kernel).map(|()| changed)
    }

    /// Lets go of the interfaces that have left, takes up those that are back, and says whether there were any.
    pub(super) fn follow_interfaces(&mut self) -> Result<bool> {
        let attached = self.core.kernel.attachments();
        let bindings = self.core.bindings.rebind(&self.core.running.config.interfaces, &attached)?;
        let present = bindings.present();
        let mut changed = self.core.bindings.replace(bindings);
        if attached.iter().any(|link| present.iter().all(|interface| interface.index != link.index)) {
            self.apply(Next::default())?;
        }

        for name in self.core.bindings.names() {
            let is_new = |found: &Interface| !super::interfaces::is_attached(&attached, found);
            let Some(arrival) = Interface::by_name(&name)?.filter(is_new) else { continue };
            self.core.bindings.invite(&arrival);
            let refusal = self.apply(Next::default()).err().map(|error| Hinted::of(&error));
            changed |= refusal.is_none();
            self.core.bindings.note_arrival(&name, refusal);
        }
        Ok(changed)
    }

    /// Follows sshd, as long as there are bans, services or attacks for its ports to be spared from.
    pub(super) fn follow_sshd(&mut self) -> Result<()> {
        let running = &self.core.running;
        if !(self.lists.protected.is_some()
            || self.health.is_active(&running.config)
            || running.config.protect.is_some())
            || !running.config.finds_management
        {
            return Ok(());
        }
        let Some(running) = running.with_ssh_ports(self.sshd.ports())? else { return Ok(()) };
        self.apply(Next { running: Some(running), ..Next::default() })?;
        let ports: Vec<_> = self.core.running.config.management.iter().map(ToString::to_string).collect();
        log::info!("the management ports are now {}", ports.join(", "));
        Ok(())
    }

    /// Renews the request for samples, and loads a program with or without sampling if that has changed.
    pub(super) fn follow_watchers(&mut self) -> Result<()> {
        self.watchers.request(&self.core.kernel, self.core.now())?;
        let is_wanted = self.watchers.count() > 0 || self.core.running.config.protect.is_some();
        if is_wanted == self.core.kernel.has(Features::SAMPLING) { Ok(()) } else { self.apply(Next::default()) }
    }
}
