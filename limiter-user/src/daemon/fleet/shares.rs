//! Claims this host's shares of the fleet's limits, and takes up the leases.

use std::collections::HashMap;

use anyhow::Result;

use super::Member;
use crate::{
    api::status::{FleetStatus, Status},
    fleet::{
        Label,
        copy::Identity,
        holder::StateReading,
        lease::Report,
        session::{Outgoing, Update},
    },
    linux::bpf::Datapath,
    state::totals::Totals,
};

impl Member {
    pub(super) fn exchange_shares(
        &mut self,
        kernel: &impl Datapath,
        update: &Update,
        outgoing: &mut Outgoing,
    ) -> Result<()> {
        let Some(memory) = &self.memory else { return Ok(()) };
        let reading = StateReading { memory, totals: &kernel.totals()?, now: kernel.now() };
        let mut identity = self.copy.identity.clone();
        if let Some(grant) = update.grant.as_ref().filter(|grant| self.holder.accept(grant, reading)) {
            (identity.membership, identity.left) = (Some(grant.membership), false);
        }
        if update.has_twin {
            log::warn!("another host has this one's id in the fleet, as after cloning a disk; this one takes a new id");
            identity.id = Identity::draw_id();
            outgoing.new_id = Some(identity.id.clone());
        }
        if update.complete || update.has_twin {
            self.holder.give_up();
        }
        let number = fastrand::u64(..);
        outgoing.report = self.holder.claim(number, self.copy.hosts(), reading).map(|claims| Report {
            number,
            time: update.now(),
            host: identity.host.clone(),
            membership: identity.membership.filter(|_| !identity.left),
            version: self.version(),
            problem: self.refused.as_ref().map(|(_, why)| Label::new(&why.message)),
            claims,
        });
        self.copy.identify(identity)
    }

    /// Runs once a second.
    pub fn tick(&mut self, kernel: &impl Datapath) -> Result<()> {
        if let Some(memory) = &self.memory {
            let reading = StateReading { memory, totals: &kernel.totals()?, now: kernel.now() };
            self.holder.tick(self.copy.hosts(), reading);
        }
        self.copy.tick().and(self.connect())
    }

    pub fn describe(&self, kernel: &impl Datapath, totals: &Totals, status: &mut Status) {
        status.fleet = Some(FleetStatus {
            name: self.access.fleet.clone(),
            store: self.access.url.address(),
            connected: self.outage.is_none(),
            error: self.outage.clone(),
            size: self.copy.hosts(),
            version: self.version(),
            problem: self.refused.as_ref().map(|(_, why)| why.to_string()),
        });
        let Some(memory) = &self.memory else { return };
        let shares: HashMap<_, _> = self.holder.shares(StateReading { memory, totals, now: kernel.now() }).collect();
        for rule in &mut status.rules {
            let place = kernel.layout().rules.get(&rule.name);
            rule.share = place.and_then(|place| shares.get(&place.id)).map(|share| share.fraction());
        }
    }
}
