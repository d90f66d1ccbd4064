//! Makes the specialised program for the policy in force, and puts it in front of the general one.
//!
//! That takes some tens of milliseconds, on a thread of its own. The general program judges the packets meanwhile, and
//! for good if the kernel refuses the other.

use std::{
    collections::HashSet,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::Instant,
};

use anyhow::{Context, Result, anyhow, ensure};
use aya::maps::{MapData, MapType};
use aya_obj::Object;
use limiter_ebpf::abi::{
    classifier::Step,
    direct_maps::{POLICY, RULES, SPECIALISATION},
    policy::Policy,
    rule::CompiledRule,
    verdict::RuleId,
};

use super::{btf, program, relocations, sys};
use crate::{
    compile::Compiled,
    linux::allocator,
    specialise::{ConstantMemory, Constants, Program, specialise},
};

const TEMPLATE: &str = "limiter_fast";
/// Lists with this many rules in all get code of their own.
const MOST_RULES: usize = 24;
/// These are tried in turn, until the verifier takes one: the most rules, and whether values are concealed from it.
const ATTEMPTS: [(usize, bool); 4] = [(MOST_RULES, false), (MOST_RULES, true), (6, true), (0, true)];
/// Half the length of the shortest program that the verifier has refused with nothing concealed. It takes a second to
/// refuse one, so a longer one is not tried.
static TOO_LONG: AtomicUsize = AtomicUsize::new(usize::MAX);
/// No map has this descriptor.
const NO_MAP: i32 = i32::MAX;

/// The maps of a general program, by their names in the object.
pub type Maps = Arc<[(String, MapData)]>;

/// The entry program's slot for a specialised program.
#[derive(Clone)]
pub struct Slot {
    map: Arc<MapData>,
    turns: Arc<Mutex<Turns>>,
}

/// These count the policies, so that a program that is ready too late stays out.
#[derive(Default)]
struct Turns {
    in_force: u64,
    specialised: Option<u64>,
}

impl Slot {
    pub fn new(map: MapData) -> Self {
        Self { map: map.into(), turns: Arc::default() }
    }

    fn turns(&self) -> MutexGuard<'_, Turns> {
        self.turns.lock().expect("no holder panics")
    }

    pub fn is_current(&self) -> bool {
        let turns = self.turns();
        turns.specialised == Some(turns.in_force)
    }

    /// Empties it, for a new general program with other maps.
    pub fn clear(&self) {
        self.next_turn();
        // It fails if it is empty already.
        _ = sys::put_program(self.map.fd().as_fd(), None);
    }

    fn next_turn(&self) -> u64 {
        let mut turns = self.turns();
        turns.in_force += 1;
        turns.in_force
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    Usual,
    /// The verifier would take code of their own for only some of the rules.
    Reduced,
}

#[derive(Clone)]
pub struct Job {
    slot: Slot,
    turn: u64,
    compiled: Arc<Compiled>,
    /// The numbers of the rules that get most packets, the busiest first.
    busy: Vec<u32>,
    policy: Policy,
    maps: Maps,
}

impl Job {
    /// Makes the job for a policy that is now in force. The program for the last one has stopped judging by itself.
    pub fn new(slot: &Slot, compiled: Compiled, policy: Policy, maps: Maps, before: Option<Self>) -> Self {
        let busy = before.map(|before| before.busy).unwrap_or_default();
        Self { slot: slot.clone(), turn: slot.next_turn(), compiled: compiled.into(), busy, policy, maps }
    }

    /// Takes note of the rules that are busy now, and says whether that gives any list code that it has not had.
    pub fn favour(&mut self, busy: Vec<u32>) -> bool {
        let [old, new] = [&self.busy, &busy].map(|busy| self.compiled.steps.chosen(MOST_RULES, busy));
        let is_busy = |step: &&Step| step.rule().is_some_and(|id| busy.contains(&id.number()));
        let has_changed = new.iter().filter(is_busy).any(|step| !old.contains(step));
        if has_changed {
            (self.busy, self.turn) = (busy, self.slot.next_turn());
        }
        has_changed
    }

    pub fn run(&self) -> Result<Coverage> {
        let (template, types) = self.template()?;
        let (mut loaded, mut coverage) = (Err(anyhow!("nothing was tried")), Coverage::Usual);
        for (most_rules, are_concealed) in ATTEMPTS {
            coverage = if most_rules == MOST_RULES { Coverage::Usual } else { Coverage::Reduced };
            loaded = self.load(&template, &types, most_rules, are_concealed);
            let Err(error) = &loaded else { break };
            log::debug!("cannot specialise {most_rules} rules: {error:#}");
        }
        let (program, mut turns) = (loaded?, self.slot.turns());
        if turns.in_force == self.turn {
            sys::put_program(self.slot.map.fd().as_fd(), Some(program.as_fd()))?;
            turns.specialised = Some(self.turn);
        }
        Ok(coverage)
    }

    fn descriptor(&self, name: &str) -> Result<i32> {
        let (_, map) = self.maps.iter().find(|(own, _)| own == name).context("the BPF object is out of date")?;
        Ok(map.fd().as_fd().as_raw_fd())
    }

    /// Links the template with the general program's maps, and has the kernel load the types of its functions.
    fn template(&self) -> Result<(Program, OwnedFd)> {
        let mut object = Object::parse(program::XDP)?;
        let types = object.fixup_and_sanitize_btf(|| Some(|_| true))?.context("the BPF object has no BTF")?.to_bytes();
        let declared = std::mem::take(&mut object.maps);
        let maps = declared.iter().map(|(name, map)| Ok((name.as_str(), self.descriptor(name)?, map)));
        let sections: HashSet<_> = object.functions.keys().map(|&(section, _)| section).collect();
        object.programs.retain(|name, _| name == TEMPLATE);
        object.relocate_maps(maps.collect::<Result<Vec<_>>>()?.into_iter(), &sections)?;
        object.relocate_calls(&sections)?;

        let linked = &object.functions[&object.programs.get(TEMPLATE).context("it has no template")?.function_key()];
        let mut code = Vec::from_iter(linked.instructions.iter().map(sys::instruction_word));
        let maps = Vec::from_iter(self.maps.iter().map(|(name, map)| (name.as_str(), map)));
        relocations::fill(&mut code, &self.compiled.settings, &maps, &[(SPECIALISATION, NO_MAP)])?;
        let parameters = btf::parameter_counts(&types);
        let functions = linked.func_info.func_info.iter();
        let functions = functions.map(|it| (it.insn_off as usize, it.type_id, parameters[&it.type_id]));
        Ok((Program::new(&code, &Vec::from_iter(functions)), sys::load_types(&types)?))
    }

    fn load(&self, template: &Program, types: &OwnedFd, most_rules: usize, are_concealed: bool) -> Result<OwnedFd> {
        let (started, Compiled { settings, bank, policy, rules, steps, .. }) = (Instant::now(), &*self.compiled);
        let specialisation = steps.specialisation(self.policy, settings, steps.chosen(most_rules, &self.busy));
        let mut constants = Constants { are_concealed, ..Constants::default() };
        let mut add = |descriptor, offset, bytes| constants.memory.push(ConstantMemory { descriptor, offset, bytes });
        add(NO_MAP, 0, bytemuck::bytes_of(&specialisation));
        add(self.descriptor(program::SETTINGS)?, 0, bytemuck::bytes_of(settings));
        add(self.descriptor(POLICY.name)?, bank.start as usize * size_of::<u64>(), bytemuck::cast_slice(&policy.words));
        for (number, rule) in (0..).zip(rules) {
            let offset = RuleId::new(number, bank.number).0 as usize * size_of::<CompiledRule>();
            add(self.descriptor(RULES.name)?, offset, bytemuck::bytes_of(rule));
        }
        for (_, map) in self.maps.iter() {
            let is_array = matches!(map.info()?.map_type()?, MapType::Array | MapType::PerCpuArray);
            constants.arrays.extend(is_array.then(|| map.fd().as_fd().as_raw_fd()));
        }
        let (code, functions) = specialise(template, &constants)?.link();
        log::debug!("specialised the program to {} instructions in {:.1?}", code.len(), started.elapsed());
        ensure!(are_concealed || code.len() < TOO_LONG.load(Relaxed), "the verifier has refused one like it");
        let (started, loaded) = (Instant::now(), sys::load_xdp(c"limiter_fast", &code, types.as_fd(), &functions));
        if loaded.is_err() && !are_concealed {
            TOO_LONG.fetch_min(code.len() / 2, Relaxed);
        }
        let loaded = loaded.map_err(program::refused)?;
        log::debug!("the verifier took {:.1?} for it", started.elapsed());
        Ok(loaded)
    }
}

/// Starts the thread that runs jobs. Of several that wait it takes the last, and it rests for as long as it has worked.
pub fn spawn() -> Result<mpsc::Sender<Job>> {
    let (sender, jobs) = mpsc::channel::<Job>();
    thread::Builder::new().name("specialise".into()).spawn(move || {
        while let Ok(first) = jobs.recv() {
            let started = Instant::now();
            if let Err(error) = jobs.try_iter().fold(first, |_, later| later).run() {
                log::warn!("this policy runs in the general program, which is slower: {error:#}");
            }
            allocator::release();
            thread::sleep(started.elapsed());
        }
    })?;
    Ok(sender)
}
