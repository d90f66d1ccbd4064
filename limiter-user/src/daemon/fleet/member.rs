//! What the daemon holds as a member of a fleet, and its end of the link's thread.

use std::{net::IpAddr, path::Path, sync::mpsc::Sender};

use anyhow::Result;
use limiter_ebpf::algorithms::share::Share;
use tokio::sync::mpsc;

use crate::{
    daemon::rules::Running,
    fleet::{
        Label, RulesVersion, StoreTime,
        access::Access,
        copy::{Identity, LocalCache},
        holder::{FleetRule, Holder},
        link::{Host, Link},
        session::{Outgoing, Update},
    },
    linux::{bpf::StateMemory, instance::Instance},
    types::error::Hinted,
};

pub enum Message {
    Exchange(Box<Update>, Sender<Outgoing>),
    Located(Vec<IpAddr>),
    Lost(String),
}

/// The thread's way to the daemon's loop.
struct Mailbox(mpsc::UnboundedSender<Message>);

impl Host for Mailbox {
    fn exchange(&mut self, update: Update) -> Option<Outgoing> {
        let (reply, answer) = std::sync::mpsc::channel();
        self.0.send(Message::Exchange(update.into(), reply)).ok()?;
        answer.recv().ok()
    }

    fn locate(&mut self, addresses: Vec<IpAddr>) {
        _ = self.0.send(Message::Located(addresses));
    }

    fn lose(&mut self, why: String) {
        _ = self.0.send(Message::Lost(why));
    }
}

pub struct Member {
    pub(super) access: Access,
    pub(super) copy: LocalCache,
    pub(super) holder: Holder,
    /// This is `None` until a policy is in force.
    pub(super) memory: Option<StateMemory>,
    pub(super) link: Option<(Link, mpsc::UnboundedReceiver<Message>)>,
    /// This is where the store was last found. A ban there would cut the hosts off from its own lift.
    pub(super) store_addresses: Vec<IpAddr>,
    /// This is why the store cannot be used.
    pub(super) outage: Option<String>,
    /// Newer rules that cannot be put in force here, and why.
    pub(super) refused: Option<(RulesVersion, Hinted)>,
    pub(super) swept: StoreTime,
}

impl Member {
    /// Says how to reach the fleet that a configuration names, and this host's name in it.
    pub(super) fn terms(running: &Running, instance: &Instance) -> Option<(Access, Label)> {
        let fleet = running.config.fleet.clone()?;
        let files = fleet.files.relative_to(running.folder());
        let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let host = fleet.host.unwrap_or(if instance.is_default() { machine } else { format!("{machine}/{instance}") });
        Some((Access { url: fleet.url, fleet: fleet.name, files }, Label::new(&host)))
    }

    pub(super) fn open((access, host): (Access, Label), folder: &Path, holder: Holder) -> Result<Self> {
        let copy = LocalCache::open(folder, &access.fleet, host)?;
        let outage = Some("not connected yet".into());
        Ok(Self {
            access,
            copy,
            holder,
            memory: None,
            link: None,
            store_addresses: Vec::new(),
            outage,
            refused: None,
            swept: StoreTime(0),
        })
    }

    /// Starts the thread that talks to the store, unless it runs.
    pub(super) fn connect(&mut self) -> Result<()> {
        if self.link.is_some() {
            return Ok(());
        }
        let (mailbox, messages) = mpsc::unbounded_channel();
        let link = Link::start(self.access.clone(), self.copy.identity.id.clone(), Mailbox(mailbox))?;
        self.link = Some((link, messages));
        Ok(())
    }

    pub fn store_addresses(&self) -> &[IpAddr] {
        &self.store_addresses
    }

    pub fn part(&self) -> Share {
        self.copy.part()
    }

    /// Takes up the policy that has just been put in force.
    pub fn follow(&mut self, rules: Vec<FleetRule>, memory: StateMemory) {
        self.holder.follow(rules);
        self.memory = Some(memory);
    }

    /// Gives its shares back to the others.
    pub fn leave(mut self) {
        // The mailbox goes first, or the thread could wait on it for an answer.
        let link = self.link.take().map(|(link, _)| link);
        if link.is_some_and(Link::leave) {
            _ = self.copy.identify(Identity { left: true, ..self.copy.identity.clone() });
        }
    }

    pub(super) fn version(&self) -> u32 {
        self.copy.rules_version.as_ref().map_or(0, |rules_version| rules_version.version)
    }

    /// Gives the latest version of the rules that this host has seen, in force or not.
    pub(super) fn latest(&self) -> Option<&RulesVersion> {
        self.refused.as_ref().map(|(rules_version, _)| rules_version).or(self.copy.rules_version.as_ref())
    }
}

/// Waits for the next message from the link's thread. Without a fleet there is never one.
pub async fn message(member: &mut Option<Member>) -> Option<Message> {
    member.as_mut()?.link.as_mut()?.1.recv().await
}
