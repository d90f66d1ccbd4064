//! Follows the configured interfaces as they are renamed, deleted and made again.

use anyhow::{Result, ensure};

use crate::{
    api::status::{InterfaceMode, InterfaceStatus},
    linux::{
        bpf::Attachment,
        host::{Interface, Mode},
    },
    types::{error::Hinted, text::quoted},
};

const GONE: &str = "it is missing, and is limited as soon as it comes";

#[derive(Clone, Debug)]
struct Binding {
    /// The name as it is configured.
    name: String,
    /// What that stands for now.
    interface: Option<Interface>,
    /// This is why the interface that now has the name cannot be limited.
    refusal: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Bindings {
    all: Vec<Binding>,
    /// The index of an interface that has come back, for the one change that attaches to it. Any other change leaves
    /// it alone, and so cannot fail for its sake.
    invited: Option<u32>,
}

/// A link outlasts a move to another namespace, and its index may then be another interface's.
pub fn is_attached(attached: &[Attachment], found: &Interface) -> bool {
    attached.iter().any(|link| link.index == found.index && (link.mode == Mode::Tc || found.program.is_some()))
}

/// Gives the indexes of the interfaces to limit at the traffic-control hook, and those of the others.
pub fn by_hook(interfaces: &[Interface], attached: &[Attachment], wanted: Option<Mode>) -> (Vec<u32>, Vec<u32>) {
    let is_tc = |interface: &&Interface| {
        let mode = attached.iter().find(|link| link.index == interface.index).map(|link| link.mode);
        mode.or(wanted).map_or(interface.program.is_some(), |mode| mode == Mode::Tc)
    };
    let (tc, xdp): (Vec<_>, Vec<_>) = interfaces.iter().partition(is_tc);
    [tc, xdp].map(|all| all.iter().map(|interface| interface.index).collect()).into()
}

impl Bindings {
    /// Starts the bindings of a new daemon, whose missing interfaces may still be on their way.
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
        Ok(Self { all, ..Self::default() })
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
        let is_ours = |found: &Interface| is_attached(attached, found);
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
                Some(link) => (link.mode.into(), link.note.clone()),
                None => (InterfaceMode::Detached, Some(refusal.as_deref().unwrap_or(GONE).into())),
            };
            InterfaceStatus { name: interface.as_ref().map_or(name, |interface| &interface.name).clone(), mode, note }
        };
        self.all.iter().map(one).collect()
    }

    /// Gives the configured names, in order.
    pub fn names(&self) -> Vec<String> {
        self.all.iter().map(|binding| binding.name.clone()).collect()
    }

    /// Has the next change attach to an interface that has come.
    pub fn invite(&mut self, arrival: &Interface) {
        self.invited = Some(arrival.index);
    }

    /// Takes the outcome of that change. Each reason for a refusal is logged once.
    pub fn note_arrival(&mut self, name: &str, refusal: Option<Hinted>) {
        self.invited = None;
        let summary = refusal.as_ref().map(|why| why.message.clone());
        let Some(binding) = self.all.iter_mut().find(|binding| binding.name == name) else { return };
        if std::mem::replace(&mut binding.refusal, summary.clone()) != summary {
            refusal.inspect(|why| log::error!("{name} has come, but is not limited: {why}"));
        }
    }
}

impl From<Mode> for InterfaceMode {
    fn from(mode: Mode) -> Self {
        match mode {
            Mode::Native => Self::Native,
            Mode::Generic => Self::Generic,
            Mode::Tc => Self::Tc,
        }
    }
}

/// Logs each interface that a change has begun to limit.
pub fn log_changes(before: &[InterfaceStatus], now: &[InterfaceStatus]) {
    for InterfaceStatus { name, mode, note } in now.iter().filter(|interface| !before.contains(interface)) {
        match (mode, note) {
            (_, None) => log::info!("limiting {name} in {mode} mode"),
            (InterfaceMode::Generic | InterfaceMode::Tc, Some(why)) => {
                log::warn!("{name} fell back to {mode} mode, which is slower: {why}")
            }
            _ => {}
        }
    }
}
