//! The packet path on the host: the source that XDP runs, over vectors and a clock that the caller sets.

use std::{
    cell::{Cell, RefCell},
    mem::MaybeUninit,
    time::Duration,
};

use bytemuck::Zeroable;
use limiter_ebpf::{
    abi::{
        bans::{Ban, Offence},
        counters::CounterPage,
        policy::{Policy, PolicyWords},
        rule::CompiledRule,
        settings::Settings,
        state::GlobalState,
        verdict::{RuleId, Verdict},
    },
    algorithms::{fragments::Fragments, tracker::Tracker, window::Rings},
    base::{
        time::{Moment, Nanos},
        word::CacheLine,
    },
    collections::table::{Memory, SlotHandle, Table},
    env::{Context, Env},
    net::{
        frame::{self, Frame, Header},
        packet::{FlowState, Packet},
    },
    pipeline::{self, InliningEnv},
};
use rustc_hash::FxHashMap;

use crate::{
    compile::{Compiled, Words},
    state::totals::Totals,
    types::random,
};

/// A frame in memory.
#[derive(Debug)]
pub struct HostFrame<'a> {
    /// The bytes that are at hand. After a rejection, the reset.
    pub bytes: &'a mut [u8],
    /// Its length on the wire.
    pub length: usize,
    /// It starts at the IP header.
    pub bare: bool,
}

impl<'a> HostFrame<'a> {
    pub fn ethernet(bytes: &'a mut [u8]) -> Self {
        Self { length: bytes.len(), bytes, bare: false }
    }
}

impl Frame for HostFrame<'_> {
    fn linear<T: Header>(&self, offset: usize) -> Option<&T> {
        frame::within(self.bytes, offset)
    }

    fn has_linear(&self, length: usize) -> bool {
        length <= self.length
    }

    fn length(&self) -> usize {
        self.length
    }

    fn is_bare(&self) -> bool {
        self.bare
    }

    fn write<const N: usize>(&mut self, offset: usize, bytes: &[u8; N]) -> Option<()> {
        *self.bytes.get_mut(offset..)?.first_chunk_mut()? = *bytes;
        Some(())
    }

    fn truncate(&mut self, length: usize) -> Option<()> {
        self.length = length;
        Some(())
    }
}

impl Context for HostFrame<'_> {}

pub struct Simulator {
    compiled: Compiled,
    list: Words,
    policy: Policy,
    memory: Vec<CacheLine>,
    /// The state before a change that has needed a new one, until that change is finished.
    previous: Option<Vec<CacheLine>>,
    shared: GlobalState,
    pages: RefCell<Vec<CounterPage>>,
    now: Cell<Nanos>,
    bans: FxHashMap<u64, Ban>,
    offences: RefCell<Vec<Offence>>,
    tracker: Box<Tracker>,
    fragments: Box<Fragments>,
    /// While this is set, every packet is taken to have this state.
    pub assumed_state: Cell<Option<FlowState>>,
}

impl Simulator {
    /// `list` holds the words of the bulk list that `compiled` was given, if any.
    pub fn new(compiled: Compiled, list: Words) -> Self {
        let tracker = bytemuck::zeroed_box::<Tracker>();
        tracker.initialise(random::secret());
        let fragments = bytemuck::zeroed_box::<Fragments>();
        fragments.initialise(random::secret());
        Self {
            tracker,
            fragments,
            policy: Policy::new(compiled.bank, 0),
            previous: None,
            assumed_state: Cell::new(None),
            memory: memory(&compiled),
            compiled,
            list,
            shared: GlobalState::default(),
            pages: RefCell::new(vec![CounterPage::zeroed(); CounterPage::COUNT as usize]),
            now: Cell::default(),
            bans: FxHashMap::default(),
            offences: RefCell::default(),
        }
    }

    pub fn compiled(&self) -> &Compiled {
        &self.compiled
    }

    /// Goes over to a policy that was compiled to follow the present one. `list` replaces the bulk list.
    pub fn change(&mut self, next: Compiled, list: Option<Words>) {
        self.switch(next, list);
        self.finish_migration();
    }

    /// Does the part of [`Self::change`] up to the moment when packets meet the new policy.
    pub fn switch(&mut self, mut next: Compiled, list: Option<Words>) {
        next.layout.start_counting(&self.compiled.layout, &self.totals());
        if let Some(list) = list {
            self.list = list;
        }
        self.previous = next.moves.new_map.then(|| std::mem::replace(&mut self.memory, memory(&next)));
        next.prepare_state([self.previous(), &self.memory], self.now());
        self.policy = Policy::new(next.bank, random::secret()[0] as u32).migrating(next.is_migrating());
        self.compiled = next;
    }

    pub fn finish_migration(&mut self) {
        self.compiled.layout.finish(&self.compiled.vacated, [self.previous(), &self.memory], || self.now());
        (self.policy, self.previous) = (self.policy.migrating(false), None);
    }

    pub fn now(&self) -> Moment {
        Moment { coarse: self.coarse_now(), fine: self.fine_now() }
    }

    /// Decides on a frame that arrives at `time`.
    pub fn judge(&self, time: Duration, frame: &mut impl Context) -> Verdict {
        self.examine(time, frame).0
    }

    /// Does the same, and gives the packet as the stages have left it.
    pub fn examine(&self, time: Duration, frame: &mut impl Context) -> (Verdict, Packet) {
        self.set_time(Nanos(0).after(time));
        let mut packet = MaybeUninit::new(Packet::blank());
        // SAFETY: it was whole before, and the pipeline only overwrites it.
        (pipeline::run(self, frame, &mut packet), unsafe { packet.assume_init() })
    }

    pub fn set_time(&self, now: Nanos) {
        self.now.set(now);
    }

    pub fn memory(&self) -> &[CacheLine] {
        &self.memory
    }

    pub fn totals(&self) -> Totals {
        self.pages.borrow().iter().map(std::slice::from_ref).collect()
    }

    /// Gives the offences reported since the last call.
    pub fn offences(&self) -> Vec<Offence> {
        self.offences.take()
    }

    pub fn set_ban(&mut self, key: u64, ban: Option<Ban>) {
        match ban {
            Some(ban) => self.bans.insert(key, ban),
            None => self.bans.remove(&key),
        };
    }
}

fn memory(compiled: &Compiled) -> Vec<CacheLine> {
    (0..compiled.layout.lines).map(|_| CacheLine::default()).collect()
}

impl Rings for Simulator {}

impl InliningEnv for Simulator {}

impl Memory for Simulator {
    fn line(&self, index: u32) -> Option<&CacheLine> {
        self.memory.get(index as usize)
    }

    fn insert_or_evict(&self, table: &Table, key: u64, now: u64) -> SlotHandle {
        let handle = SlotHandle::from(table.insert_or_evict(self, key, now));
        self.shared.is_first_eviction(handle.outcome());
        handle
    }
}

impl PolicyWords for Simulator {
    fn policy(&self, index: u32) -> Option<u64> {
        if index == 0 { Some(self.policy.0) } else { self.compiled.policy.get(index) }
    }
}

impl Env for Simulator {
    type Previous = [CacheLine];

    fn previous(&self) -> &[CacheLine] {
        self.previous.as_ref().unwrap_or(&self.memory)
    }

    fn fragments(&self) -> Option<&Fragments> {
        Some(&self.fragments)
    }

    fn settings(&self) -> &Settings {
        &self.compiled.settings
    }

    fn coarse_now(&self) -> Nanos {
        let Nanos(now) = self.now.get();
        Nanos(now - now.checked_rem(self.settings().tick).unwrap_or(0))
    }

    fn fine_now(&self) -> Nanos {
        self.now.get()
    }

    fn bulk_list(&self, index: u32) -> Option<u64> {
        self.list.get(index)
    }

    fn rule(&self, id: RuleId) -> Option<&CompiledRule> {
        self.compiled.rules.get(id.number() as usize)
    }

    fn shared(&self) -> &GlobalState {
        &self.shared
    }

    fn tracker(&self) -> &Tracker {
        &self.tracker
    }

    fn assumed_state(&self, _: &Packet) -> Option<FlowState> {
        self.assumed_state.get()
    }

    fn counters<R>(&self, page: u32, change: impl FnOnce(&mut CounterPage) -> R) -> Option<R> {
        self.pages.borrow_mut().get_mut(page as usize).map(change)
    }

    fn ban(&self, key: u64) -> Option<Ban> {
        self.bans.get(&key).copied()
    }

    fn report(&self, offence: &Offence) -> bool {
        self.offences.borrow_mut().push(*offence);
        true
    }
}
