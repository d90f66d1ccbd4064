//! Follows the configured interfaces as they are renamed, deleted and made again.

use anyhow::{Result, ensure};

use super::{Daemon, change::Next};
use crate::{
    api::status::{InterfaceMode, InterfaceStatus},
    linux::{
        bpf::Attachment,
        host::{Interface, Mode, advice::Severity, answers, device::Device},
    },
    types::{error::Hinted, text::quoted},
};

const GONE: &str = "it is missing or runs another XDP program, and is limited as soon as that changes";

#[derive(Clone, Debug)]
struct Binding {
    /// As it is configured.
    name: String,
    /// What that stands for now.
    interface: Option<Interface>,
    /// Why the interface that now has the name cannot be limited.
    refusal: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Bindings {
    all: Vec<Binding>,
    /// The index of an interface that has come back, for the one change that attaches to it. Any other change leaves
    /// it alone, and so cannot fail for its sake.
    invited: Option<u32>,
}

fn is_attached(attached: &[Attachment], index: u32) -> bool {
    attached.iter().any(|link| link.index == index)
}

impl Bindings {
    /// For the start of a daemon, when those of these interfaces that are missing may still be on their way.
    pub fn awaiting(names: &[String]) -> Result<Self> {
        let mut all = Vec::new();
        for name in names {
            if Interface::by_name(name)?.is_none() {
                let others = Interface::names()?;
                log::warn!(
                    "there is no interface named {} yet, only {others}; it is limited when it comes",
                    quoted(name)
                );
                all.push(Binding { name: name.clone(), interface: None, refusal: None });
            }
        }
        Ok(Self { all, invited: None })
    }

    /// A name that is new must exist. One that was bound before stays with its interface through a rename, and may be
    /// missing for now.
    pub fn rebind(&self, names: &[String], attached: &[Attachment]) -> Result<Self> {
        ensure!(
            !names.is_empty(),
            Hinted::new("no interface is named")
                .fix("limiter run eth0 …")
                .fix("interfaces = [\"eth0\"] at the top of the file")
        );
        // A link outlasts a move to another namespace, and its index may then be another interface's.
        let is_ours = |found: &Interface| found.program.is_some() && is_attached(attached, found.index);
        let bind = |name: &String| {
            let Some(before) = self.all.iter().find(|binding| binding.name == *name) else {
                return Ok(Binding { name: name.clone(), interface: Some(Interface::require(name)?), refusal: None });
            };
            let named = Interface::by_name(name)?;
            let refusal = before.refusal.clone().filter(|_| named.is_some());
            let mut interface = named.filter(|found| is_ours(found) || self.invited == Some(found.index));
            if let (None, Some(renamed)) = (&interface, &before.interface) {
                interface = Interface::by_index(renamed.index)?.filter(is_ours);
            }
            Ok(Binding { name: name.clone(), refusal: refusal.filter(|_| interface.is_none()), interface })
        };
        Ok(Self { all: names.iter().map(bind).collect::<Result<_>>()?, invited: None })
    }

    /// Goes over to `next`, and says whether an interface has gone.
    pub fn replace(&mut self, next: Self) -> bool {
        let before = std::mem::replace(self, next);
        let was_there = |name: &String| before.all.iter().any(|old| old.name == *name && old.interface.is_some());
        let gone = self.all.iter().filter(|now| now.interface.is_none() && was_there(&now.name));
        gone.inspect(|now| log::warn!("{} is gone; it will be limited again when it is back", now.name)).count() > 0
    }

    pub fn present(&self) -> Vec<Interface> {
        self.all.iter().filter_map(|binding| binding.interface.clone()).collect()
    }

    pub fn status(&self, attached: &[Attachment]) -> Vec<InterfaceStatus> {
        let one = |Binding { name, interface, refusal }: &Binding| {
            let link =
                interface.as_ref().and_then(|interface| attached.iter().find(|link| link.index == interface.index));
            let (mode, note) = match link {
                Some(link) => (
                    if link.mode == Mode::Native { InterfaceMode::Native } else { InterfaceMode::Generic },
                    link.note.clone(),
                ),
                None => (InterfaceMode::Detached, Some(refusal.as_deref().unwrap_or(GONE).into())),
            };
            InterfaceStatus { name: interface.as_ref().map_or(name, |interface| &interface.name).clone(), mode, note }
        };
        self.all.iter().map(one).collect()
    }
}

impl Daemon {
    /// Catches up with a change to the host's interfaces, addresses, gateways or resolvers, and says whether it mattered.
    pub(super) fn follow_host(&mut self) -> Result<bool> {
        let mut changed = self.follow_interfaces()?;
        if self.is_guarded() && self.protected != Some(self.discover_protected(&self.running.config)?) {
            self.apply(Next::default())?;
            changed = true;
        }
        self.follow_routes().and_then(|()| self.check_answers()).map(|()| changed)
    }

    /// Logs, once, each setting of a device that would lose the answers which the policy in force sends.
    pub(super) fn check_answers(&mut self) -> Result<()> {
        let all = if self.kernel.sends_answers() { Interface::all()? } else { Vec::new() };
        let findings = self.kernel.attachments().iter().filter_map(|link| {
            let interface = all.iter().find(|interface| interface.index == link.index)?;
            Some(answers::examine(interface, &Device::read(&interface.name), &all, link.mode))
        });
        let told = findings.filter(|finding| finding.level != Severity::Ok || finding.unverified);
        let before =
            std::mem::replace(&mut self.answer_warnings, told.map(|finding| finding.hinted().to_string()).collect());
        self.answer_warnings.iter().filter(|text| !before.contains(text)).for_each(|text| log::warn!("{text}"));
        Ok(())
    }

    /// Lets go of the interfaces that have left, takes up those that are back, and says whether there were any.
    pub(super) fn follow_interfaces(&mut self) -> Result<bool> {
        let attached = self.kernel.attachments();
        let bindings = self.bindings.rebind(&self.running.config.interfaces, attached)?;
        let present = bindings.present();
        let mut changed = self.bindings.replace(bindings);
        if attached.iter().any(|link| present.iter().all(|interface| interface.index != link.index)) {
            self.apply(Next::default())?;
        }

        for number in 0..self.bindings.all.len() {
            // One that comes back with someone else's program is left to that.
            let found = Interface::by_name(&self.bindings.all[number].name)?;
            let Some(arrival) = found.filter(|found| found.program.is_none()) else { continue };
            self.bindings.invited = Some(arrival.index);
            let refusal = self.apply(Next::default()).err().map(|error| Hinted::of(&error));
            self.bindings.invited = None;
            changed |= refusal.is_none();
            let summary = refusal.as_ref().map(|why| why.message.clone());
            if std::mem::replace(&mut self.bindings.all[number].refusal, summary.clone()) != summary {
                refusal.inspect(|why| log::error!("{} has come, but is not limited: {why}", arrival.name));
            }
        }
        Ok(changed)
    }
}
