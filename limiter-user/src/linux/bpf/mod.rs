//! A compiled policy to maps and links, and counters and reports back. Only this module touches aya.
//!
//! A policy in force is never edited. The next one is written to the spare bank, and one store puts it in force. If it
//! needs other settings or larger maps, a new program is loaded over the same state, and one update of the entry
//! program's slot does. The drivers notice neither.

mod banks;
mod bans;
mod btf;
mod calls;
mod counters;
mod datapath;
mod entry;
mod flows;
mod hooks;
mod links;
mod maps;
mod pins;
mod policy;
mod probe;
mod program;
mod queues;
mod relocations;
mod samples;
mod specialised;
mod sys;

use std::{
    fs,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    rc::Rc,
    sync::{Arc, mpsc},
};

use anyhow::{Context, Result};
use aya::{
    maps::{MapData, RingBuf},
    programs::Xdp,
};
use aya_log::EbpfLogger;
use limiter_ebpf::{
    abi::{
        features::Features,
        gate::{GATES, Gate},
        settings::Settings,
        state::GlobalState,
    },
    algorithms::{fragments::Fragments, tracker::Tracker},
    base::time::{Moment, Nanos},
};

use self::{
    bans::BanMap, calls::CallMaps, entry::EntryProgram, flows::FlowMap, links::Links, maps::Mapped, pins::PinnedState,
    policy::Loaded, program::Loader, queues::Queues, specialised::Job,
};
use super::{
    host::{Framing, Interface, requirements},
    instance::has_pins_folder,
};
use crate::{
    compile::Target,
    files::private_folder,
    sim::{example::Example, why::Trial},
    state::{layout::Layout, totals::Totals},
    types::random,
};

pub use self::{
    datapath::{Attachment, BanTable, CallHooks, Datapath, Gates, PolicyLoader, Sampler, Staged, StateMemory},
    program::{Clocks, program_name},
    specialised::Coverage,
};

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
    /// This is made when the first policy needs it.
    bans: Option<BanMap>,
    gates: (MapData, Gates),
    calls: CallMaps,
    flows: FlowMap,
    queues: Queues,
    fragments: MapData,
    shared: Mapped<GlobalState>,
    /// This is what this daemon last put in force.
    loaded: Option<Loaded>,
    /// The making of its specialised program, and the thread that does that.
    job: Option<Job>,
    specialiser: mpsc::Sender<Job>,
}

impl Kernel {
    /// Takes over whatever is pinned in `pins`. The caller holds the instance's lock.
    pub fn open(pins: &Path) -> Result<Self> {
        private_folder(pins.parent().context("the pins are in a folder")?)?;
        has_pins_folder(pins)?;
        private_folder(pins)?;
        let loader = Loader::new(pins.join("next"));
        let mut object =
            loader.load(program::XDP, &Settings { tick: Clocks::tick().as_nanos() as u64, ..Settings::EMPTY }, &[])?;
        let entry = EntryProgram::open_or_load(pins, &mut object)?;
        let (links, program) = Links::adopt(pins, &entry)?;
        let clocks = Clocks::read(&mut object)?;
        let inherited = program.and_then(|program| {
            let state = PinnedState::open(&pins::folder(pins, program), || clocks.now());
            state
                .inspect_err(|error| {
                    log::warn!("starting with fresh state, as the pinned state is not of this version: {error:#}")
                })
                .ok()
        });

        let state = inherited.map_or_else(PinnedState::new, Ok)?;
        let fragments = maps::direct::<Fragments>("limiter_frags", 1)?;
        Mapped::<Fragments>::new(&fragments)?[0].initialise(random::secret());

        let gate_map = maps::array::<Gate>("limiter_gates", GATES as usize)?;
        let gates = Arc::new(Mapped::new(&gate_map)?);
        let ring = |name| anyhow::Ok((name, MapData::from_pin(loader.stage().join(name))?));
        Ok(Self {
            pins: pins.into(),
            clocks,
            entry,
            links,
            shared: Mapped::new(&state.shared)?,
            state,
            fragments,
            list: maps::array::<u64>("limiter_list", 1)?.into(),
            rings: [ring("OFFENCES")?, ring("AYA_LOGS")?],
            offences: object.take_map("OFFENCES").context("the BPF object is out of date")?.try_into()?,
            logger: EbpfLogger::init(&mut object)?,
            loader,
            bans: None,
            gates: (gate_map, gates),
            calls: CallMaps::default(),
            flows: FlowMap::open(pins)?,
            queues: Queues::new(pins),
            loaded: None,
            job: None,
            specialiser: specialised::spawn()?,
        })
    }

    /// Does what [`PolicyLoader::specialise`] does, and waits for it.
    pub fn specialise_now(&self) -> Result<Coverage> {
        self.job.as_ref().context("no policy is in force")?.run()
    }

    /// Gives the general program in force, for test runs.
    pub fn program(&self) -> Result<&Xdp> {
        self.loaded.as_ref().context("no policy is in force")?.program()
    }

    /// Gives the table of fragments a secret that is known, for tests that compare it with the host's.
    pub fn key_fragments(&self, secret: [u64; 2]) -> Result<()> {
        Mapped::<Fragments>::new(&self.fragments).map(|table| table[0].initialise(secret))
    }

    pub fn manual_clock(&self) -> Result<ManualClock> {
        Mapped::new(&self.state.shared).map(ManualClock)
    }
}

impl Datapath for Kernel {
    fn target(&self, interfaces: &[Interface]) -> Target {
        let bare = interfaces.iter().filter(|interface| interface.framing == Framing::Bare);
        Target {
            tick: self.clocks.tick,
            cpus: aya::util::nr_cpus().map_or(1, |cpus| cpus.get()),
            memory: requirements::memory(),
            bare_interfaces: bare.map(|interface| interface.index).collect(),
            mtu: interfaces.iter().map(|interface| interface.mtu).max().unwrap_or(0),
            diagnostics: log::log_enabled!(log::Level::Trace),
            ..Target::default()
        }
    }

    fn layout(&self) -> &Layout {
        &self.state.manifest.layout
    }

    fn gates(&self) -> Gates {
        self.gates.1.clone()
    }

    fn tracker(&self) -> &Tracker {
        self.flows.tracker()
    }

    fn now(&self) -> Moment {
        self.clocks.now()
    }

    fn has(&self, feature: Features) -> bool {
        self.loaded.as_ref().is_some_and(|loaded| loaded.settings.features.contains(feature))
    }

    fn holds_old_state(&self) -> bool {
        self.loaded.as_ref().is_some_and(|loaded| loaded.holds_old_state)
    }

    fn shared(&self) -> &GlobalState {
        &self.shared[0]
    }

    fn memory(&self) -> Result<StateMemory> {
        Ok(Rc::new(Mapped::new(&self.state.memory)?))
    }

    fn attachments(&mut self) -> Vec<Attachment> {
        self.links.attachments()
    }

    fn try_packets(&self, packets: &[Example]) -> Result<Vec<Trial>> {
        let live = probe::Live::new(self)?;
        let trial =
            |packet: &Example| Trial::new(&live.probe(packet.state()), &live.probe(packet.state()), &packet.bytes());
        Ok(packets.iter().map(trial).collect())
    }

    fn totals(&self) -> Result<Totals> {
        self.state.counters.totals(self.state.manifest.pages).context("cannot read the counters")
    }

    fn signals(&self) -> Result<[OwnedFd; 2]> {
        let [offences, log] = self.rings.each_ref().map(|(_, map)| map.fd().as_fd().try_clone_to_owned());
        Ok([offences?, log?])
    }

    fn flush_log(&mut self) {
        self.logger.flush();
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

/// Says on how many interfaces the instance with these pins is in force.
pub fn in_force(pins: &Path) -> Result<usize> {
    let links = links::pinned(pins, links::PREFIX)?;
    let live = links.iter().filter(|(_, link)| link.attachment().is_ok_and(|live| live.is_some()));
    Ok(live.count() + links::at_tc(pins).len())
}

/// Removes an instance from the kernel, whichever version left it there. The caller holds its lock.
pub fn detach(pins: &Path) -> Result<()> {
    if !has_pins_folder(pins)? {
        return Ok(());
    }
    for (pin, link) in links::pinned(pins, links::PREFIX)? {
        link.detach().with_context(|| format!("cannot detach {}", pin.display()))?;
    }
    hooks::remove_except(pins, &[])?;
    Queues::new(pins).sweep()?;
    if pins.exists() {
        fs::remove_dir_all(pins).with_context(|| format!("cannot remove {}", pins.display()))?;
    }
    Ok(())
}
