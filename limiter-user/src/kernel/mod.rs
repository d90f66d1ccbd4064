//! A compiled policy to maps and links, and counters and reports back. Only this module touches aya.
//!
//! A policy is never edited in the kernel. Each change loads a new program beside the old one, over the same state,
//! and one update of each link puts it in force.

mod bans;
mod links;
mod maps;
mod program;
mod state;
mod sys;

use std::{
    fs,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    rc::Rc,
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{MapData, RingBuf},
    programs::Xdp,
};
use aya_log::EbpfLogger;
use bytemuck::Zeroable;
use limiter_ebpf::{
    bans::Offence,
    clock::{Moment, Nanos},
    counters::RuleId,
    machine::Shared,
    settings::Settings,
    word::Line,
};

pub use self::{bans::BanTable, links::Attachment, program::Clocks};
use self::{links::Links, maps::Mapped, program::Loader, state::State};
use crate::{
    compile::{Compiled, Layout, Target, Words},
    host::{Framing, Interface, Mode},
    instance::private_folder,
    totals::Totals,
};

pub struct Kernel {
    pins: PathBuf,
    loader: Loader,
    clocks: Clocks,
    links: Links,
    state: State,
    list: Rc<MapData>,
    rings: [(&'static str, MapData); 2],
    offences: RingBuf<MapData>,
    logger: EbpfLogger<&'static dyn log::Log>,
    /// Made when the first policy needs it.
    bans: Option<BanTable>,
    /// What this daemon last put in force.
    object: Option<Ebpf>,
}

/// A policy that the kernel has accepted, and that no packet meets yet.
pub struct Prepared {
    object: Ebpf,
    compiled: Compiled,
    state: State,
    list: Rc<MapData>,
    folder: PathBuf,
}

impl Kernel {
    /// Takes over whatever is pinned in `pins`. The caller holds the instance's lock.
    pub fn open(pins: &Path) -> Result<Self> {
        private_folder(pins)?;
        let (links, program) = Links::adopt(pins)?;
        let inherited = program.and_then(|program| {
            let state = State::open(&state::folder(pins, program));
            state
                .inspect_err(|error| {
                    log::warn!("starting with fresh state, as the pinned state is not of this version: {error:#}")
                })
                .ok()
        });

        let mut loader = Loader::new(pins.join("next"));
        let mut object =
            loader.load(&Settings { tick: Clocks::tick().as_nanos() as u64, ..Zeroable::zeroed() }, &[])?;
        let ring = |name| anyhow::Ok((name, MapData::from_pin(loader.stage().join(name))?));
        Ok(Self {
            pins: pins.into(),
            clocks: Clocks::read(&mut object)?,
            links,
            state: inherited.map_or_else(State::new, Ok)?,
            list: maps::array::<u64>("limiter_list", 1)?.into(),
            rings: [ring("OFFENCES")?, ring("AYA_LOGS")?],
            offences: object.take_map("OFFENCES").context("the BPF object is out of date")?.try_into()?,
            logger: EbpfLogger::init(&mut object)?,
            loader,
            bans: None,
            object: None,
        })
    }

    pub fn target(&self, interfaces: &[Interface]) -> Target {
        let bare = interfaces.iter().filter(|interface| interface.framing == Framing::Bare);
        Target {
            tick: self.clocks.tick,
            cpus: aya::util::nr_cpus().map_or(1, |cpus| cpus as u32),
            bare_interfaces: bare.map(|interface| interface.index).collect(),
            manual_clock: false,
        }
    }

    pub fn layout(&self) -> &Layout {
        &self.state.manifest.layout
    }

    pub fn now(&self) -> Moment {
        self.clocks.now()
    }

    /// The links whose interfaces still exist.
    pub fn attachments(&mut self) -> &[Attachment] {
        self.links.prune();
        &self.links.attached
    }

    /// Loads a policy that was compiled to follow [`Self::layout`]. `list` replaces the bulk list.
    pub fn prepare(&mut self, mut compiled: Compiled, list: Option<Words>) -> Result<Prepared> {
        let totals = self.totals()?;
        for (_, place) in compiled.layout.rules.iter_mut().filter(|(name, _)| !self.layout().rules.contains_key(*name))
        {
            place.baseline = totals.rule(place.id);
        }
        let mut state = self.state.clone();
        state.manifest.layout = compiled.layout.clone();
        state.manifest.pages = state.manifest.pages.max(RuleId(compiled.rules.len() as u32 - 1).page() + 1);
        if compiled.moves.new_arena {
            state.arena = maps::array::<Line>("limiter_arena", compiled.layout.lines as usize)?.into();
        }
        let list = list.map_or(Ok(self.list.clone()), |list| maps::filled("limiter_list", &list.0).map(Rc::new))?;
        let policy = maps::filled("limiter_policy", &std::mem::take(&mut compiled.policy).0)?;
        let rules = maps::filled("limiter_rules", &compiled.rules)?;
        if compiled.settings.bans.counts != [0; 2] {
            self.bans()?;
        }

        let mut maps = vec![("POLICY", &policy), ("RULES", &rules), ("LIST", &list)];
        maps.extend(state.maps().chain(self.rings.iter().map(|(name, map)| (*name, map))));
        maps.extend(self.bans.iter().flat_map(|bans| [("BANS", &bans.map), ("BAN_FILTER", &bans.filter_map)]));
        let mut object = self.loader.load(&compiled.settings, &maps)?;
        let folder = state::folder(&self.pins, program::verify(&mut object, "limiter")?.info()?.id());
        state.publish(self.loader.stage(), &folder)?;
        Ok(Prepared { object, compiled, state, list, folder })
    }

    /// Puts a policy in force on just these interfaces. After a failure the old one still is.
    pub fn commit(&mut self, prepared: Prepared, interfaces: &[Interface], mode: Option<Mode>) -> Result<()> {
        let Prepared { object, compiled, state, list, folder } = prepared;
        // As late as can be: what the old program admits after this copy, the new one does not know of.
        if compiled.moves.rules.iter().any(|(_, keeps_state)| *keeps_state || !compiled.moves.new_arena) {
            let now = if compiled.settings.manual_clock.on() { self.manual_time()? } else { self.now() };
            compiled.carry(self.layout(), &Mapped::new(&self.state.arena)?, &Mapped::new(&state.arena)?, now);
        }
        let previous = self.object.as_ref().map(|object| anyhow::Ok(entry(object)?.fd()?.as_fd())).transpose()?;
        // The commit point, for each interface.
        self.links.switch(entry(&object)?.fd()?.as_fd(), previous, interfaces, mode)?;
        (self.state, self.list, self.object) = (state, list, Some(object));

        // Earlier states, those of other versions, and any that was prepared in vain.
        for entry in fs::read_dir(&self.pins)?.flatten().filter(|entry| entry.path().is_dir() && entry.path() != folder)
        {
            _ = fs::remove_dir_all(entry.path());
        }
        Ok(())
    }

    pub fn totals(&self) -> Result<Totals> {
        self.state.totals().context("cannot read the counters")
    }

    pub fn bans(&mut self) -> Result<&mut BanTable> {
        Ok(match &mut self.bans {
            Some(bans) => bans,
            none => none.insert(BanTable::new()?),
        })
    }

    /// Descriptors that are readable while there are offences, and while there are messages for the log.
    pub fn signals(&self) -> Result<[OwnedFd; 2]> {
        let [offences, log] = self.rings.each_ref().map(|(_, map)| map.fd().as_fd().try_clone_to_owned());
        Ok([offences?, log?])
    }

    pub fn next_offence(&mut self) -> Option<Offence> {
        self.offences.next().map(|bytes| bytemuck::pod_read_unaligned(&bytes))
    }

    pub fn flush_log(&mut self) {
        self.logger.flush();
    }

    /// The program in force, for test runs.
    pub fn program(&self) -> Result<&Xdp> {
        entry(self.object.as_ref().context("no policy is in force")?)
    }

    /// Sets both clocks of a policy that was compiled with [`Target::manual_clock`].
    pub fn set_time(&self, time: Nanos) -> Result<()> {
        Mapped::<Shared>::new(&self.state.shared).map(|shared| shared[0].time.set(time.0))
    }

    fn manual_time(&self) -> Result<Moment> {
        let time = Nanos(Mapped::<Shared>::new(&self.state.shared)?[0].time.get());
        Ok(Moment { coarse: time, fine: time })
    }
}

fn entry(object: &Ebpf) -> Result<&Xdp> {
    Ok(object.program("limiter").context("the BPF object is out of date")?.try_into()?)
}

/// On how many interfaces the instance with these pins is in force.
pub fn in_force(pins: &Path) -> Result<usize> {
    Ok(links::pinned(pins)?.iter().filter(|(_, link)| link.attachment().is_ok_and(|live| live.is_some())).count())
}

/// Removes an instance from the kernel, whichever version left it there. The caller holds its lock.
pub fn detach(pins: &Path) -> Result<()> {
    for (pin, link) in links::pinned(pins)? {
        link.detach().with_context(|| format!("cannot detach {}", pin.display()))?;
    }
    if pins.exists() {
        fs::remove_dir_all(pins).with_context(|| format!("cannot remove {}", pins.display()))?;
    }
    Ok(())
}
