//! Loads a compiled policy, and turns the packets to it.

use std::{os::fd::AsFd, rc::Rc};

use anyhow::{Context, Result, ensure};
use aya::{
    Ebpf,
    maps::{Map, MapData, ProgramArray},
    programs::{ProgramFd, Xdp},
};
use limiter_ebpf::{
    abi::{counters::CounterPage, features::Features, policy::Bank, settings::Settings},
    base::word::CacheLine,
};

use super::{
    Kernel, ManualClock,
    banks::{Banks, InForce},
    datapath::{Datapath, PolicyLoader, Staged, StateMemory},
    entry::EntryProgram,
    hooks,
    maps::{self, Mapped},
    pins::{self, Folder, Manifest, PinnedState},
    program,
    queues::Wanted,
    samples::SampleQueue,
    specialised::{Job, Maps},
};
use crate::{
    compile::{Compiled, Words},
    linux::host::{Interface, Mode},
    state::layout::Layout,
};

const GENERAL: &str = "limiter_full";
const NOTICES: [&str; 2] = ["limiter_damaged", "limiter_deep"];

/// A general program, with the maps that only it uses.
pub struct Loaded {
    object: Ebpf,
    /// These are all its maps, for the specialised programs.
    maps: Maps,
    /// The same pipeline for the traffic-control hook, if some interface needs it.
    tc: Option<ProgramFd>,
    pub settings: Settings,
    pub banks: Banks,
    pub samples: Option<Rc<SampleQueue>>,
    folder: Folder,
    /// It was loaded with the state map before its own, and keeps that in memory.
    pub holds_old_state: bool,
}

impl Loaded {
    pub fn program(&self) -> Result<&Xdp> {
        Ok(self.object.program(GENERAL).context("the BPF object is out of date")?.try_into()?)
    }

    fn put_in(&self, entry: &mut EntryProgram) -> Result<()> {
        entry.set(self.program()?.fd()?.as_fd(), self.tc.as_ref().map(AsFd::as_fd))
    }
}

pub struct StagedPolicy {
    /// This is `None` if the policy is in the spare bank of the program in force.
    loaded: Option<Loaded>,
    compiled: Compiled,
    state: PinnedState,
    list: Rc<MapData>,
    queues: Wanted,
}

impl Staged for StagedPolicy {
    fn compiled(&self) -> &Compiled {
        &self.compiled
    }

    fn memory(&self) -> Result<StateMemory> {
        Ok(Rc::new(Mapped::new(&self.state.memory)?))
    }
}

pub struct ListMap(MapData);

impl PolicyLoader for Kernel {
    type List = ListMap;
    type Staged = StagedPolicy;

    fn list_filler(&self) -> impl FnOnce(&Words) -> Result<ListMap> + Send + 'static {
        |list| maps::filled("limiter_list", &list.words).map(ListMap)
    }

    fn prepare(
        &mut self,
        compile: impl Fn(&Layout, Bank) -> Result<Compiled>,
        list: Option<ListMap>,
    ) -> Result<StagedPolicy> {
        let banks = self.loaded.as_ref().map(|loaded| &loaded.banks);
        let mut compiled = compile(self.layout(), banks.map_or(Bank::FIRST, Banks::spare))?;
        if compiled.bank != Bank::FIRST && banks.is_some_and(|banks| !banks.has_words_for(&compiled)) {
            compiled = compile(self.layout(), Bank::FIRST)?;
        }
        if let Some(loaded) = &mut self.loaded {
            loaded.banks.drain();
        }

        let queues = self.queues.prepare(&mut compiled)?;
        compiled.layout.start_counting(self.layout(), &self.totals()?);
        let pages = self.state.manifest.pages.max((compiled.rules.len() as u32).div_ceil(CounterPage::RULES));
        let manifest = Manifest { layout: compiled.layout.clone(), pages, vacated: compiled.vacated.clone() };
        let mut state = PinnedState { manifest, ..self.state.clone() };
        if compiled.moves.new_map {
            state.memory = maps::direct::<CacheLine>("limiter_state", compiled.layout.lines as usize)?.into();
        }
        let new_counters = state.counters.grow(pages)?;
        let same_maps = list.is_none() && !compiled.moves.new_map && !new_counters;
        let list = list.map_or_else(|| self.list.clone(), |ListMap(map)| map.into());

        if let Some(loaded) = &mut self.loaded
            && same_maps
            && !loaded.holds_old_state
            && bytemuck::bytes_of(&loaded.settings) == bytemuck::bytes_of(&compiled.settings)
            && loaded.banks.stage(&compiled)?
        {
            state.describe(&loaded.folder.path, compiled.bank)?;
            return Ok(StagedPolicy { loaded: None, compiled, state, list, queues });
        }
        Ok(StagedPolicy { loaded: Some(self.load(&compiled, &state, &list)?), compiled, state, list, queues })
    }

    fn commit(&mut self, staged: StagedPolicy, interfaces: &[Interface], mode: Option<Mode>) -> Result<()> {
        let StagedPolicy { loaded, compiled, state, list, queues } = staged;
        for interface in interfaces.iter().filter(|found| compiled.settings.hooked().any(|index| index == found.index))
        {
            let is_hooked = hooks::is_attached(&self.pins, interface.index);
            ensure!(is_hooked, "{} needs the traffic-control hook, and the log says why it has none", interface.name);
        }
        let manual_clock = (compiled.settings.manual_clock != 0).then(|| self.manual_clock()).transpose()?;
        let clocks = self.clocks;
        let now = || manual_clock.as_ref().map_or_else(|| clocks.now(), ManualClock::now);
        let moves = compiled.moves.rules.iter().any(|(_, keeps_state)| *keeps_state || !compiled.moves.new_map);
        let memories =
            moves.then(|| anyhow::Ok([Mapped::new(&self.state.memory)?, Mapped::new(&state.memory)?])).transpose()?;
        let [from, to] = memories.as_ref().map_or([&[][..]; 2], |[from, to]| [from, to]);
        if moves {
            compiled.prepare_state([from, to], now());
        }
        let in_force =
            InForce::new(&loaded.as_ref().or(self.loaded.as_ref()).context("no program is loaded")?.banks.policy)?;

        // A pipeline that no packet can reach yet goes in first, so that the first link finds it.
        if let Some(new) = loaded.as_ref().filter(|_| self.loaded.is_none() && !self.links.any_runs(&self.entry)) {
            new.put_in(&mut self.entry)?;
        }
        // This is the commit point, for all interfaces at once.
        self.links.switch(&mut self.entry, interfaces, mode, &compiled.settings.tc_interfaces, |entry| {
            match (&loaded, &mut self.loaded) {
                (Some(new), _) => new.put_in(entry),
                (None, current) => current.as_mut().context("no program is loaded")?.banks.flip(),
            }
        })?;
        self.queues.commit(queues);
        self.loaded = loaded.or(self.loaded.take());
        in_force.finish_migration(|| compiled.layout.finish(&compiled.vacated, [from, to], now));
        (self.state, self.list) = (state, list);
        if let Some(loaded) = &mut self.loaded {
            loaded.folder.keep();
            let (slot, maps) = (&self.entry.specialised, loaded.maps.clone());
            self.job = Some(Job::new(slot, compiled, in_force.policy(), maps, self.job.take()));
        }
        Ok(())
    }

    fn is_specialised(&self) -> bool {
        self.entry.specialised.is_current()
    }

    fn specialise(&self) {
        self.job.clone().map(|job| self.specialiser.send(job));
    }

    fn favour(&mut self, busy: Vec<u32>) {
        if self.job.as_mut().is_some_and(|job| job.favour(busy)) {
            self.specialise();
        }
    }
}

impl Kernel {
    fn load(&mut self, compiled: &Compiled, state: &PinnedState, list: &MapData) -> Result<Loaded> {
        let banks = Banks::new(compiled)?;
        if compiled.settings.features.contains(Features::BANS) {
            self.ban_map()?;
        }
        let queue = self.loaded.as_ref().and_then(|loaded| loaded.samples.clone());
        let samples = compiled
            .settings
            .features
            .contains(Features::SAMPLING)
            .then(|| queue.map_or_else(|| SampleQueue::new().map(Rc::new), Ok))
            .transpose()?;
        let holds_old_state = compiled.moves.new_map && !compiled.vacated.is_empty();
        let mut maps = vec![
            ("PREVIOUS", if holds_old_state { &*self.state.memory } else { &*state.memory }),
            ("FRAGMENTS", &self.fragments),
            ("POLICY", &banks.policy),
            ("RULES", &banks.rules),
            ("LIST", list),
            ("GATES", &self.gates.0),
            ("FLOWS", &self.flows.map),
        ];
        maps.extend(samples.iter().map(|queue| ("SAMPLES", &queue.map)));
        let pinned: Vec<_> = state.maps().collect();
        maps.extend(pinned.iter().map(|(name, map)| (name.as_str(), *map)));
        maps.extend(self.rings.iter().map(|(name, map)| (*name, map)));
        maps.extend(self.bans.iter().flat_map(|bans| [("BANS", &bans.map), ("BAN_FILTER", &bans.filter_map)]));
        let mut tc = None;
        if compiled.settings.hooked().next().is_some() {
            let mut object =
                self.loader.load(program::TC, &compiled.settings, &[&maps[..], &self.calls.raw()?].concat())?;
            tc = Some(program::verify_any(&mut object, "limiter_tc")?.fd()?.try_clone()?);
        }
        let mut object = self.loader.load(program::XDP, &compiled.settings, &maps)?;
        let has_notices = compiled.settings.features.contains(Features::DIAGNOSTICS);
        for (index, name) in (0..).zip(NOTICES).filter(|_| has_notices) {
            let program = program::verify(&mut object, name)?.fd()?.try_clone()?;
            let array = object.map_mut("NOTICES").context("the BPF object is out of date")?;
            ProgramArray::try_from(array)?.set(index, &program, 0)?;
        }
        let folder = pins::folder(&self.pins, program::verify(&mut object, GENERAL)?.info()?.id());
        let folder = state.publish(self.loader.stage(), folder, compiled.bank)?;

        maps.push(("PIPELINE", &self.entry.slot));
        for (name, map) in object.maps() {
            if let Map::Array(map)
            | Map::PerCpuArray(map)
            | Map::HashMap(map)
            | Map::ProgramArray(map)
            | Map::RingBuf(map) = map
                && maps.iter().all(|&(given, _)| given != name)
            {
                maps.push((name, map));
            }
        }
        let maps = maps.iter().map(|&(name, map)| Ok((name.into(), maps::duplicate(map)?))).collect::<Result<_>>()?;
        Ok(Loaded { object, maps, tc, settings: compiled.settings, banks, samples, folder, holds_old_state })
    }
}
