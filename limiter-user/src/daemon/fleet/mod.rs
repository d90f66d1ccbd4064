//! The daemon's part in a fleet. This file handles each exchange with the thread that talks to the store.

mod commands;
mod entries;
mod member;
mod rules;
mod shares;

use anyhow::{Context, Result};

use self::entries::Local;
use super::Daemon;
use crate::{
    fleet::{RulesVersion, session::Outgoing},
    linux::bpf::Datapath,
    types::text::{counted, quoted},
};

pub use self::{
    entries::Note,
    member::{Member, Message, message},
};

impl<K: Datapath> Daemon<K> {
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
                    self.core.events.publish_unlogged("fleet-lost", &member.access.fleet, message);
                }
                Ok(())
            }
            Message::Exchange(mut update, reply) => {
                if member.outage.take().is_some() {
                    let message = format!("joined fleet {name} at {}", member.access.url.address());
                    self.core.events.publish("fleet-joined", &member.access.fleet, message);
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
                let member = self.fleet.as_mut().context("there is no fleet")?;
                let mut local = Local { lists: &mut self.lists, bans: &mut self.bans, core: &mut self.core };
                let entries = member.exchange_entries(&mut local, &mut update, &mut outgoing);
                let shares = member.exchange_shares(&self.core.kernel, &update, &mut outgoing);
                let own = member.copy.rules_version.as_ref();
                outgoing.rules_version = own.filter(|own| own.time > update.rules_time).cloned();
                outgoing.signatures =
                    self.protector.exchange_signatures(&member.copy.identity.host, &update.signatures);
                _ = reply.send(outgoing);
                self.enforce_lists().and(entries).and(shares)
            }
        }
    }
}
