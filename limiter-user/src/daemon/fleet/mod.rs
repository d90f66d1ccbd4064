//! The daemon's part in a fleet. This file handles each exchange with the thread that talks to the store.

mod commands;
mod entries;
mod member;
mod rules;

use std::collections::HashMap;

use anyhow::{Context, Result};

pub use self::{
    entries::Note,
    member::{Member, Message, message},
};
use super::{Daemon, change::Next};
use crate::{
    api::status::{FleetStatus, Status},
    fleet::{
        Label, RulesVersion,
        copy::Identity,
        holder::StateReading,
        lease::Report,
        session::{Outgoing, Update},
    },
    state::totals::Totals,
    types::text::{counted, quoted},
};

impl Daemon {
    pub(super) fn handle_fleet(&mut self, message: Message) -> Result<()> {
        let member = self.fleet.as_mut().context("there is no fleet")?;
        let name = quoted(&member.access.fleet);
        match message {
            Message::Located(addresses) if addresses.is_empty() || addresses == member.store_addresses => Ok(()),
            Message::Located(addresses) => {
                member.store_addresses = addresses;
                self.follow_host().map(drop)
            }
            Message::Lost(why) => {
                if member.outage.replace(why.clone()).as_ref() != Some(&why) {
                    let message = format!("{why}; this host goes on limiting, and keeps trying");
                    log::warn!("{message}");
                    self.events.publish_unlogged("fleet-lost", &member.access.fleet, message);
                }
                Ok(())
            }
            Message::Exchange(mut update, reply) => {
                if member.outage.take().is_some() {
                    let message = format!("joined fleet {name} at {}", member.access.url.address());
                    self.events.publish("fleet-joined", &member.access.fleet, message);
                }
                if update.refused > 0 {
                    let records = counted(update.refused, "record");
                    log::warn!("ignored {records} in fleet {name}, as invalid or from a later limiter");
                }
                let is_new = |rules_version: &mut RulesVersion| {
                    member.latest().is_none_or(|known| known.time < rules_version.time)
                };
                if let Some(rules_version) = update.rules_version.take_if(is_new) {
                    self.adopt_rules(rules_version);
                }
                // Each part goes on, whatever has become of the others.
                let mut outgoing = Outgoing::default();
                let outcomes =
                    [self.exchange_entries(&mut update, &mut outgoing), self.exchange_shares(&update, &mut outgoing)];
                let own = self.fleet.as_ref().and_then(|member| member.copy.rules_version.as_ref());
                outgoing.rules_version = own.filter(|own| own.time > update.rules_time).cloned();
                _ = reply.send(outgoing);
                outcomes.into_iter().collect()
            }
        }
    }

    fn exchange_shares(&mut self, update: &Update, outgoing: &mut Outgoing) -> Result<()> {
        let Some(member) = &mut self.fleet else { return Ok(()) };
        let Some(memory) = &member.memory else { return Ok(()) };
        let reading = StateReading { memory, totals: &self.kernel.totals()?, now: self.kernel.now() };
        let mut identity = member.copy.identity.clone();
        if let Some(grant) = update.grant.as_ref().filter(|grant| member.holder.accept(grant, reading)) {
            (identity.membership, identity.left) = (Some(grant.membership), false);
        }
        if update.has_twin {
            log::warn!("another host has this one's id in the fleet, as after cloning a disk; this one takes a new id");
            identity.id = Identity::draw_id();
            outgoing.new_id = Some(identity.id.clone());
        }
        if update.complete || update.has_twin {
            member.holder.give_up();
        }
        let number = fastrand::u64(..);
        outgoing.report = member.holder.claim(number, member.copy.hosts(), reading).map(|claims| Report {
            number,
            time: update.now(),
            host: identity.host.clone(),
            membership: identity.membership.filter(|_| !identity.left),
            version: member.version(),
            problem: member.refused.as_ref().map(|(_, why)| Label::new(&why.message)),
            claims,
        });
        member.copy.identify(identity)
    }

    /// Once a second.
    pub(super) fn tick_fleet(&mut self) -> Result<()> {
        let Some(member) = &mut self.fleet else { return Ok(()) };
        if let Some(memory) = &member.memory {
            let reading = StateReading { memory, totals: &self.kernel.totals()?, now: self.kernel.now() };
            member.holder.tick(member.copy.hosts(), reading);
        }
        let ticked = member.copy.tick().and(member.connect());
        if member.behind { self.apply(Next::default()) } else { Ok(()) }.and(ticked)
    }

    pub(super) fn fleet_status(&self, status: &mut Status, totals: &Totals) {
        let Some(member) = &self.fleet else { return };
        status.fleet = Some(FleetStatus {
            name: member.access.fleet.clone(),
            store: member.access.url.address(),
            connected: member.outage.is_none(),
            error: member.outage.clone(),
            size: member.copy.hosts(),
            version: member.version(),
            problem: member.refused.as_ref().map(|(_, why)| why.to_string()),
        });
        let Some(memory) = &member.memory else { return };
        let shares: HashMap<_, _> =
            member.holder.shares(StateReading { memory, totals, now: self.kernel.now() }).collect();
        for rule in &mut status.rules {
            let place = self.kernel.layout().rules.get(&rule.name);
            rule.share = place.and_then(|place| shares.get(&place.id)).map(|share| share.fraction());
        }
    }
}
