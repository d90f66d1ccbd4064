//! The policy in force as an [`Env`] on the host. It reads the kernel's maps, and writes only to copies.

use std::cell::OnceCell;

use anyhow::{Context, Result};
use bytemuck::Zeroable;
use limiter_ebpf::{
    abi::{
        bans::{Ban, Offence},
        counters::CounterPage,
        gate::Gate,
        policy::{MAX_SERVICES_MATCHED, PolicyWords},
        rule::CompiledRule,
        settings::Settings,
        state::GlobalState,
        verdict::RuleId,
    },
    algorithms::{fragments::Fragments, tracker::Tracker, window::Rings},
    base::{
        time::{Moment, Nanos},
        word::{CacheLine, Word},
    },
    collections::table::Memory,
    env::Env,
    net::packet::{FlowState, Packet},
    pipeline::InliningEnv,
};

use super::{Kernel, bans::BanMap, datapath::Datapath, maps::Mapped};

/// This is more lines than a packet can touch: under 32 for each of its 16 rules.
const COPIES: usize = 512;

pub struct Live<'a> {
    settings: &'a Settings,
    policy: Mapped<Word>,
    list: Mapped<Word>,
    rules: Vec<CompiledRule>,
    memory: Mapped<CacheLine>,
    bans: Option<&'a BanMap>,
    kernel: &'a Kernel,
}

/// One moment of the live state. Each line is copied when it is first touched.
pub struct Probe<'a> {
    live: &'a Live<'a>,
    now: Moment,
    state: FlowState,
    copies: Vec<OnceCell<(u32, CacheLine)>>,
    shared: GlobalState,
    gates: [OnceCell<Gate>; MAX_SERVICES_MATCHED as usize],
}

impl<'a> Live<'a> {
    pub fn new(kernel: &'a Kernel) -> Result<Self> {
        let loaded = kernel.loaded.as_ref().context("no policy is in force")?;
        let rules: Vec<_> = Mapped::<Word>::new(&loaded.banks.rules)?.iter().map(Word::get).collect();
        Ok(Live {
            settings: &loaded.settings,
            policy: Mapped::new(&loaded.banks.policy)?,
            list: Mapped::new(&kernel.list)?,
            rules: bytemuck::cast_slice(&rules).to_vec(),
            memory: Mapped::new(&kernel.state.memory)?,
            bans: kernel.bans.as_ref(),
            kernel,
        })
    }

    pub fn probe(&self, state: FlowState) -> Probe<'_> {
        Probe {
            live: self,
            state,
            now: self.kernel.now(),
            copies: (0..COPIES).map(|_| OnceCell::new()).collect(),
            shared: self.kernel.shared().clone(),
            gates: Default::default(),
        }
    }
}

impl Rings for Probe<'_> {}

impl InliningEnv for Probe<'_> {}

impl Memory for Probe<'_> {
    fn line(&self, index: u32) -> Option<&CacheLine> {
        let live = self.live.memory.get(index as usize)?;
        let mut copies = self.copies.iter().map(|cell| cell.get_or_init(|| (index, live.clone())));
        copies.find(|(number, _)| *number == index).map(|(_, line)| line)
    }
}

impl PolicyWords for Probe<'_> {
    fn policy(&self, index: u32) -> Option<u64> {
        self.live.policy.get(index as usize).map(Word::get)
    }
}

impl Env for Probe<'_> {
    /// No migration is under way between two changes.
    type Previous = [CacheLine];

    fn previous(&self) -> &[CacheLine] {
        &[]
    }

    fn fragments(&self) -> Option<&Fragments> {
        None
    }

    fn settings(&self) -> &Settings {
        self.live.settings
    }

    fn coarse_now(&self) -> Nanos {
        self.now.coarse
    }

    fn fine_now(&self) -> Nanos {
        self.now.fine
    }

    fn bulk_list(&self, index: u32) -> Option<u64> {
        self.live.list.get(index as usize).map(Word::get)
    }

    fn rule(&self, id: RuleId) -> Option<&CompiledRule> {
        self.live.rules.get(id.0 as usize)
    }

    fn shared(&self) -> &GlobalState {
        &self.shared
    }

    fn tracker(&self) -> &Tracker {
        self.live.kernel.flows.tracker()
    }

    fn assumed_state(&self, _: &Packet) -> Option<FlowState> {
        Some(self.state)
    }

    fn strike_flow(&self, _: &Packet, _: u64) {}

    fn counters<R>(&self, _: u32, change: impl FnOnce(&mut CounterPage) -> R) -> Option<R> {
        Some(change(&mut CounterPage::zeroed()))
    }

    fn gate(&self, index: u32) -> Option<&Gate> {
        let live = self.live.kernel.gates.1.get(index as usize)?;
        Some(self.gates.iter().find(|cell| cell.get().is_none())?.get_or_init(|| live.clone()))
    }

    fn ban(&self, key: u64) -> Option<Ban> {
        self.live.bans?.get(key)
    }

    fn report(&self, _: &Offence) -> bool {
        true
    }
}
