//! A compiled policy to maps and links, and counters and reports back. Only this module touches aya.
//!
//! A policy in force is never edited. The next one is written to the spare bank, and one store puts it in force. If it
//! needs other settings or larger maps, a new program is loaded over the same state, and one update of the entry
//! program's slot does. The drivers notice neither.

mod banks;
mod bans;
mod calls;
mod counters;
mod entry;
mod hooks;
mod links;
mod maps;
mod memory;
mod pins;
mod probe;
mod program;
mod relocations;
mod samples;
mod sys;

use std::{
    fs,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    rc::Rc,
    sync::Arc,
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{MapData, RingBuf},
    programs::Xdp,
};
use aya_log::EbpfLogger;
use limiter_ebpf::{
    abi::{
        bans::Offence,
        counters::CounterPage,
        features::Features,
        gate::{GATES, Gate},
        policy::Bank,
        settings::Settings,
        state::GlobalState,
    },
    base::{
        time::{Moment, Nanos},
        word::CacheLine,
    },
};

use self::{
    banks::Banks,
    calls::CallMaps,
    entry::EntryProgram,
    links::Links,
    maps::Mapped,
    pins::{Folder, Manifest, PinnedState},
    program::Loader,
    samples::Queue,
};
use super::{
    host::{Framing, Interface, Mode},
    instance::has_pins_folder,
};
use crate::{
    compile::{Compiled, Target, Words},
    files::private_folder,
    state::{delta::MigrationDelta, layout::Layout, totals::Totals},
};

pub use self::{bans::BanTable, links::Attachment, memory::StateMemory, probe::Live, program::Clocks};

/// The gate of each breaker. They belong to one daemon: the next starts with all closed.
pub type Gates = Arc<Mapped<Gate>>;

pub struct Kernel {
    pins: PathBuf,
    loader: Loader,
    clocks: Clocks,
    entry: EntryProgram,
    links: Links,
    state: PinnedState,
    list: Rc<MapData>,
    rings: [(&'static str, MapData); 2],
    offences: RingBuf<MapData>,
    logger: EbpfLogger<&'static dyn log::Log>,
    /// Made when the first policy needs it.
    bans: Option<BanTable>,
    gates: (MapData, Gates),
    calls: Option<CallMaps>,
    /// What this daemon last put in force.
    loaded: Option<Loaded>,
}

struct Loaded {
    object: Ebpf,
    settings: Settings,
    banks: Banks,
    samples: Option<Rc<Queue>>,
    folder: Folder,
}

/// A policy that the kernel has accepted, and that no packet meets yet.
pub struct Prepared {
    /// None if the policy is in the spare bank of the program in force.
    loaded: Option<Loaded>,
    compiled: Compiled,
    state: PinnedState,
    list: Rc<MapData>,
}

impl Prepared {
    pub fn compiled(&self) -> &Compiled {
        &self.compiled
    }

    pub fn memory(&self) -> Result<StateMemory> {
        Mapped::new(&self.state.memory)
    }
}

/// A bulk list in the kernel's memory. A large one is slow to fill, so any thread may make it.
pub struct ListMap(MapData);

impl ListMap {
    pub fn new(list: &Words) -> Result<Self> {
        maps::filled("limiter_list", &list.words).map(Self)
    }
}

impl Kernel {
    /// Takes over whatever is pinned in `pins`. The caller holds the instance's lock.
    pub fn open(pins: &Path) -> Result<Self> {
        private_folder(pins.parent().context("the pins are in a folder")?)?;
        has_pins_folder(pins)?;
        private_folder(pins)?;
        let mut loader = Loader::new(pins.join("next"));
        let mut object = loader.load(&Settings { tick: Clocks::tick().as_nanos() as u64, ..Settings::EMPTY }, &[])?;
        let entry = EntryProgram::open_or_load(pins, &mut object)?;
        let (links, program) = Links::adopt(pins, &entry)?;
        let inherited = program.and_then(|program| {
            let state = PinnedState::open(&pins::folder(pins, program));
            state
                .inspect_err(|error| {
                    log::warn!("starting with fresh state, as the pinned state is not of this version: {error:#}")
                })
                .ok()
        });

        hooks::remove_all(pins)?;
        let gate_map = maps::array::<Gate>("limiter_gates", GATES as usize)?;
        let gates = Arc::new(Mapped::new(&gate_map)?);
        let ring = |name| anyhow::Ok((name, MapData::from_pin(loader.stage().join(name))?));
        Ok(Self {
            pins: pins.into(),
            clocks: Clocks::read(&mut object)?,
            entry,
            links,
            state: inherited.map_or_else(PinnedState::new, Ok)?,
            list: maps::array::<u64>("limiter_list", 1)?.into(),
            rings: [ring("OFFENCES")?, ring("AYA_LOGS")?],
            offences: object.take_map("OFFENCES").context("the BPF object is out of date")?.try_into()?,
            logger: EbpfLogger::init(&mut object)?,
            loader,
            bans: None,
            gates: (gate_map, gates),
            calls: None,
            loaded: None,
        })
    }

    pub fn target(&self, interfaces: &[Interface]) -> Target {
        let bare = interfaces.iter().filter(|interface| interface.framing == Framing::Bare);
        Target {
            tick: self.clocks.tick,
            cpus: aya::util::nr_cpus().map_or(1, |cpus| cpus as u32),
            bare_interfaces: bare.map(|interface| interface.index).collect(),
            diagnostics: log::log_enabled!(log::Level::Trace),
            ..Target::default()
        }
    }

    pub fn layout(&self) -> &Layout {
        &self.state.manifest.layout
    }

    pub fn gates(&self) -> Gates {
        self.gates.1.clone()
    }

    pub fn now(&self) -> Moment {
        self.clocks.now()
    }

    /// Whether the policy in force may answer a packet.
    pub fn sends_answers(&self) -> bool {
        self.loaded.as_ref().is_some_and(|loaded| loaded.settings.features.contains(Features::RESET))
    }

    /// The links whose interfaces still exist.
    pub fn attachments(&mut self) -> &[Attachment] {
        self.links.prune();
        &self.links.attached
    }

    /// Readies the policy that `compile` makes to follow a layout, in a bank. `list` replaces the bulk list.
    pub fn prepare(
        &mut self,
        compile: impl Fn(&Layout, Bank) -> Result<Compiled>,
        list: Option<ListMap>,
    ) -> Result<Prepared> {
        let banks = self.loaded.as_ref().map(|loaded| &loaded.banks);
        let mut compiled = compile(self.layout(), banks.map_or(Bank::FIRST, Banks::spare))?;
        if compiled.bank != Bank::FIRST && banks.is_some_and(|banks| !banks.has_words_for(&compiled)) {
            compiled = compile(self.layout(), Bank::FIRST)?;
        }
        if let Some(loaded) = &mut self.loaded {
            loaded.banks.drain();
        }

        compiled.layout.start_counting(self.layout(), &self.totals()?);
        let pages = self.state.manifest.pages.max((compiled.rules.len() as u32).div_ceil(CounterPage::RULES));
        let mut state =
            PinnedState { manifest: Manifest { layout: compiled.layout.clone(), pages }, ..self.state.clone() };
        if compiled.moves.new_map {
            state.memory = maps::direct::<CacheLine>("limiter_state", compiled.layout.lines as usize)?.into();
        }
        let new_counters = state.counters.grow(pages)?;
        let same_maps = list.is_none() && !compiled.moves.new_map && !new_counters;
        let list = list.map_or_else(|| self.list.clone(), |ListMap(map)| map.into());

        if let Some(loaded) = &mut self.loaded
            && same_maps
            && bytemuck::bytes_of(&loaded.settings) == bytemuck::bytes_of(&compiled.settings)
            && loaded.banks.stage(&compiled)?
        {
            state.describe(&loaded.folder.path, compiled.bank)?;
            return Ok(Prepared { loaded: None, compiled, state, list });
        }
        Ok(Prepared { loaded: Some(self.load(&compiled, &state, &list)?), compiled, state, list })
    }

    fn load(&mut self, compiled: &Compiled, state: &PinnedState, list: &MapData) -> Result<Loaded> {
        let banks = Banks::new(compiled)?;
        if compiled.settings.features.contains(Features::BANS) {
            self.bans()?;
        }
        let queue = self.loaded.as_ref().and_then(|loaded| loaded.samples.clone());
        let samples = compiled
            .settings
            .features
            .contains(Features::SAMPLING)
            .then(|| queue.map_or_else(|| Queue::new().map(Rc::new), Ok))
            .transpose()?;
        let mut maps =
            vec![("POLICY", &banks.policy), ("RULES", &banks.rules), ("LIST", list), ("GATES", &self.gates.0)];
        maps.extend(samples.iter().map(|queue| ("SAMPLES", &queue.map)));
        let pinned: Vec<_> = state.maps().collect();
        maps.extend(pinned.iter().map(|(name, map)| (name.as_str(), *map)));
        maps.extend(self.rings.iter().map(|(name, map)| (*name, map)));
        maps.extend(self.bans.iter().flat_map(|bans| [("BANS", &bans.map), ("BAN_FILTER", &bans.filter_map)]));
        let mut object = self.loader.load(&compiled.settings, &maps)?;
        let folder =
            pins::folder(&self.pins, program::verify(&mut object, compiled.settings.features.program())?.info()?.id());
        let folder = state.publish(self.loader.stage(), folder, compiled.bank)?;
        Ok(Loaded { object, settings: compiled.settings, banks, samples, folder })
    }

    /// Puts a policy in force on just these interfaces. After a failure the old one still is.
    pub fn commit(&mut self, prepared: Prepared, interfaces: &[Interface], mode: Option<Mode>) -> Result<()> {
        let Prepared { loaded, compiled, state, list } = prepared;
        let manual_clock = (compiled.settings.manual_clock != 0).then(|| self.manual_clock()).transpose()?;
        let clocks = self.clocks;
        let now = || manual_clock.as_ref().map_or_else(|| clocks.now(), ManualClock::now);
        let moves = compiled.moves.rules.iter().any(|(_, keeps_state)| *keeps_state || !compiled.moves.new_map);
        let memories =
            moves.then(|| anyhow::Ok([Mapped::new(&self.state.memory)?, Mapped::new(&state.memory)?])).transpose()?;
        let [from, to] = memories.as_ref().map_or([&[][..]; 2], |[from, to]| [from, to]);
        let mut delta =
            if moves { compiled.migration(self.layout()).run(from, to, now()) } else { MigrationDelta::default() };
        delta.reconcile(from, to, now);

        // A pipeline that no packet can reach yet goes in first, so that the first link finds it.
        if let Some(new) = loaded.as_ref().filter(|_| self.loaded.is_none() && !self.links.any_runs(&self.entry)) {
            self.entry.set(new.program()?.fd()?)?;
        }
        // This is the commit point, for all interfaces at once.
        self.links.switch(&mut self.entry, interfaces, mode, |entry| match (&loaded, &mut self.loaded) {
            (Some(new), _) => entry.set(new.program()?.fd()?),
            (None, current) => current.as_mut().context("no program is loaded")?.banks.flip(),
        })?;
        self.loaded = loaded.or(self.loaded.take());
        if !delta.is_empty() {
            // At once, since a source can have its tokens twice until then, and again for the last of the old packets.
            delta.reconcile(from, to, now);
            sys::await_packets();
            delta.reconcile(from, to, now);
        }
        (self.state, self.list) = (state, list);
        self.loaded.iter_mut().for_each(|loaded| loaded.folder.keep());
        Ok(())
    }

    pub fn totals(&self) -> Result<Totals> {
        self.state.counters.totals(self.state.manifest.pages).context("cannot read the counters")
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
        self.loaded.as_ref().context("no policy is in force")?.program()
    }

    pub fn manual_clock(&self) -> Result<ManualClock> {
        Mapped::new(&self.state.shared).map(ManualClock)
    }
}

/// Both clocks of a policy that was compiled with [`Target::manual_clock`].
pub struct ManualClock(Mapped<GlobalState>);

impl ManualClock {
    pub fn set(&self, time: Nanos) {
        self.0[0].time.set(time.0);
    }

    fn now(&self) -> Moment {
        let time = Nanos(self.0[0].time.get());
        Moment { coarse: time, fine: time }
    }
}

impl Loaded {
    fn program(&self) -> Result<&Xdp> {
        Ok(self
            .object
            .program(self.settings.features.program())
            .context("the BPF object is out of date")?
            .try_into()?)
    }
}

/// On how many interfaces the instance with these pins is in force.
pub fn in_force(pins: &Path) -> Result<usize> {
    Ok(links::pinned(pins, links::PREFIX)?
        .iter()
        .filter(|(_, link)| link.attachment().is_ok_and(|live| live.is_some()))
        .count())
}

/// Removes an instance from the kernel, whichever version left it there. The caller holds its lock.
pub fn detach(pins: &Path) -> Result<()> {
    if !has_pins_folder(pins)? {
        return Ok(());
    }
    for (pin, link) in links::pinned(pins, links::PREFIX)? {
        link.detach().with_context(|| format!("cannot detach {}", pin.display()))?;
    }
    hooks::remove_all(pins)?;
    if pins.exists() {
        fs::remove_dir_all(pins).with_context(|| format!("cannot remove {}", pins.display()))?;
    }
    Ok(())
}
