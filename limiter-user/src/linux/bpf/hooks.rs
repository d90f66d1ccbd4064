//! Keeps a pair of programs first in line at the traffic-control hooks of some interfaces.
//!
//! They are pinned tcx links where the kernel has those, since tcx programs run before every filter and may end the
//! hook. Before Linux 6.6 they are filters of a `clsact` qdisc. Either kind stays until it is detached, and the
//! next daemon swaps its program with no gap. Each passes the packet on to whatever comes next.

use std::{
    fs, io,
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::MapData,
    programs::{
        SchedClassifier, TcAttachType,
        tc::{NlOptions, SchedClassifierLink, TcAttach, TcHandle, qdisc_add_clsact},
    },
};

use super::{
    links,
    program::{self, classifier},
    sys::{BpfLink, tcx_programs},
};
use crate::{
    linux::host::{Interface, filters},
    types::error::Hinted,
};

const PROGRAMS: [(&str, TcAttachType); 2] =
    [("limiter_ingress", TcAttachType::Ingress), ("limiter_egress", TcAttachType::Egress)];
const PREFIX: &str = "hook-";
/// A pin that says that there may be filters to remove.
const MARKER: &str = "hooks";
/// First, since a filter before these could end the search.
const PRIORITY: u16 = 1;

pub struct Hooks {
    object: Ebpf,
    pins: PathBuf,
    interfaces: Vec<u32>,
}

impl Hooks {
    /// Loads the programs of `object`. `marker` is any map that outlives the daemon.
    pub fn load(mut object: Ebpf, pins: &Path, interfaces: Vec<u32>, marker: &MapData) -> Result<Self> {
        for (name, _) in PROGRAMS {
            program::verify_any(&mut object, name)?;
        }
        // The programs keep those that they use.
        let maps: Vec<_> = object.maps().map(|(name, _)| name.to_owned()).collect();
        maps.iter().for_each(|name| drop(object.take_map(name)));
        if !pins.join(MARKER).exists() {
            marker.pin(pins.join(MARKER))?;
        }
        Ok(Self { object, pins: pins.into(), interfaces })
    }

    /// Attaches them in place of any that this instance has there.
    pub fn take_over(&mut self) -> Result<()> {
        self.attach(true).map(drop)
    }

    /// Attaches each program wherever it is missing or has been overtaken, and gives the names of those interfaces.
    pub fn restore(&mut self) -> Result<Vec<String>> {
        self.attach(false)
    }

    fn attach(&mut self, replaces: bool) -> Result<Vec<String>> {
        let mut changed = Vec::new();
        for &index in &self.interfaces {
            for (name, side) in PROGRAMS {
                let program = classifier(&mut self.object, name)?;
                if replaces && let Ok(link) = BpfLink::open(&pin(&self.pins, index, side)) {
                    // If its interface has gone, the next step makes a new link.
                    _ = link.update(program.fd()?.as_fd());
                }
                let attached = match tcx_programs(index, side) {
                    Ok(running) => attach_link(program, &self.pins, index, side, &running),
                    Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                        attach_filter(program, &self.pins, index, side, replaces)
                    }
                    Err(error) => Err(error.into()),
                };
                // One that has just been deleted needs no hook.
                if !matches!(attached, Ok(false))
                    && let Some(Interface { name, .. }) = Interface::by_index(index)?
                {
                    attached.with_context(|| format!("cannot attach to the traffic-control hooks of {name}"))?;
                    changed.push(name);
                }
            }
        }
        changed.dedup();
        Ok(changed)
    }
}

pub fn were_attached(pins: &Path) -> bool {
    pins.join(MARKER).exists()
}

fn pin(pins: &Path, index: u32, side: TcAttachType) -> PathBuf {
    pins.join(format!("{PREFIX}{index}-{side:?}").to_lowercase())
}

/// Says whether the ingress hook is on an interface.
pub fn is_attached(pins: &Path, index: u32) -> bool {
    let side = TcAttachType::Ingress;
    let Ok(running) = tcx_programs(index, side) else {
        return filters::exists(index, false, PRIORITY, handle(pins)).unwrap_or(false);
    };
    let attachment = BpfLink::open(&pin(pins, index, side)).and_then(|link| link.attachment());
    matches!(attachment, Ok(Some((_, id))) if running.contains(&id))
}

/// Says whether anything had to be done. `running` are the programs at the hook.
fn attach_link(
    program: &SchedClassifier,
    pins: &Path,
    index: u32,
    side: TcAttachType,
    running: &[u32],
) -> Result<bool> {
    let own = program.info()?.id();
    // Two instances would overtake each other for ever.
    let is_first = |place: usize| place == 0 || running[..place].iter().all(|&id| is_another_instance(pins, id));
    if running.iter().position(|&id| id == own).is_some_and(is_first) {
        return Ok(false);
    }
    let pin = pin(pins, index, side);
    if let Ok(old) = BpfLink::open(&pin) {
        old.detach()?;
        fs::remove_file(&pin)?;
    }
    // If its pin alone was removed, the kernel is still taking it off, and the next call succeeds.
    BpfLink::create_tcx(program.fd()?.as_fd(), index, side)?.pin(&pin)?;
    Ok(true)
}

fn is_another_instance(pins: &Path, program: u32) -> bool {
    let instances = pins.parent().and_then(|all| fs::read_dir(all).ok()).into_iter().flatten().flatten();
    let mut links = instances.flat_map(|instance| links::pinned(&instance.path(), PREFIX).unwrap_or_default());
    links.any(|(_, link)| matches!(link.attachment(), Ok(Some((_, id))) if id == program))
}

/// Tells one instance's filters from another's.
fn handle(pins: &Path) -> u32 {
    crc32fast::hash(pins.as_os_str().as_encoded_bytes()) | 1
}

fn filter(pins: &Path, index: u32, side: TcAttachType) -> io::Result<SchedClassifierLink> {
    SchedClassifierLink::attached(index, side.into(), PRIORITY, TcHandle::from(handle(pins)), None)
}

fn attach_filter(
    program: &mut SchedClassifier,
    pins: &Path,
    index: u32,
    side: TcAttachType,
    replaces: bool,
) -> Result<bool> {
    let exists = filters::exists(index, side == TcAttachType::Egress, PRIORITY, handle(pins))?;
    if exists && !replaces {
        return Ok(false);
    }
    let Interface { name, .. } = Interface::by_index(index)?.context("it is gone")?;
    // It may have one already. If it could not get one, the next step says so.
    _ = qdisc_add_clsact(index);
    let options = NlOptions { priority: PRIORITY, handle: handle(pins).into(), classid: None };
    let id = match exists {
        true => program.attach_to_link(filter(pins, index, side)?),
        false => program.attach(index, TcAttach::Netlink { parent: side.into(), options }),
    };
    let id = id.map_err(|error| {
        let needs = "it needs a clsact qdisc, not an ingress one, and no other kind of filter at priority 1";
        Hinted::new(error.to_string()).fix(format!("{needs} (tc qdisc show dev {name})"))
    })?;
    // The link holds only numbers, and to drop it would detach the filter.
    std::mem::forget(program.take_link(id)?);
    Ok(true)
}

/// Takes off an instance's links and filters from all but these interfaces, whichever daemon attached them.
pub fn remove_except(pins: &Path, kept: &[u32]) -> Result<()> {
    let is_kept =
        |path: &Path| kept.iter().any(|&index| PROGRAMS.iter().any(|&(_, side)| pin(pins, index, side) == path));
    for (pin, link) in links::pinned(pins, PREFIX)?.into_iter().filter(|(pin, _)| !is_kept(pin)) {
        link.detach().with_context(|| format!("cannot detach {}", pin.display()))?;
        fs::remove_file(pin)?;
    }
    if pins.join(MARKER).exists() {
        for interface in Interface::all()?.iter().filter(|interface| !kept.contains(&interface.index)) {
            // To drop a link is to detach it.
            PROGRAMS.iter().for_each(|&(_, side)| drop(filter(pins, interface.index, side)));
        }
        if kept.is_empty() {
            fs::remove_file(pins.join(MARKER))?;
        }
    }
    Ok(())
}
