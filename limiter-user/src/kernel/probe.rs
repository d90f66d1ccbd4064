//! The policy in force as a [`Env`] on the host. It reads the kernel's maps, and writes only to copies.

use std::cell::OnceCell;

use anyhow::{Context, Result};
use bytemuck::Zeroable;
use limiter_ebpf::{
    Env,
    abi::{
        counters::{Page, RuleId},
        gate::Gate,
        settings::Settings,
    },
    base::{
        time::{Moment, Nanos},
        word::{CacheLine, Word},
    },
    collections::arena::Arena,
    env::Shared,
    stages::{
        bans::{Ban, Offence},
        limits::limit::Rule,
        services::MAX_SERVICES,
    },
};

use super::{BanTable, Kernel, maps::Mapped};

/// More lines than a packet can touch: under 32 for each of its 16 rules.
const COPIES: usize = 512;

pub struct Live<'a> {
    settings: &'a Settings,
    policy: Mapped<Word>,
    list: Mapped<Word>,
    rules: Vec<Rule>,
    arena: Mapped<CacheLine>,
    shared: Mapped<CacheLine>,
    bans: Option<&'a BanTable>,
    kernel: &'a Kernel,
}

/// One moment of the live state. Each line is copied when it is first touched.
pub struct Probe<'a> {
    live: &'a Live<'a>,
    now: Moment,
    copies: Vec<OnceCell<(u32, CacheLine)>>,
    shared: Shared,
    gates: [OnceCell<Gate>; MAX_SERVICES as usize],
}

impl Kernel {
    pub fn live(&self) -> Result<Live<'_>> {
        let loaded = self.loaded.as_ref().context("no policy is in force")?;
        let rules: Vec<_> = Mapped::<Word>::new(&loaded.banks.rules)?.iter().map(Word::get).collect();
        Ok(Live {
            settings: &loaded.settings,
            policy: Mapped::new(&loaded.banks.policy)?,
            list: Mapped::new(&self.list)?,
            rules: bytemuck::cast_slice(&rules).to_vec(),
            arena: Mapped::new(&self.state.arena)?,
            shared: Mapped::new(&self.state.shared)?,
            bans: self.bans.as_ref(),
            kernel: self,
        })
    }
}

impl Live<'_> {
    pub fn probe(&self) -> Probe<'_> {
        // SAFETY: both are eight words and nothing else.
        let shared = unsafe { std::mem::transmute::<CacheLine, Shared>(copy(&self.shared[0])) };
        Probe {
            live: self,
            now: self.kernel.now(),
            copies: (0..COPIES).map(|_| OnceCell::new()).collect(),
            shared,
            gates: Default::default(),
        }
    }
}

fn copy(line: &CacheLine) -> CacheLine {
    let copy = CacheLine::default();
    copy.0.iter().zip(&line.0).for_each(|(to, from)| to.set(from.get()));
    copy
}

impl Arena for Probe<'_> {
    fn line(&self, index: u32) -> Option<&CacheLine> {
        let live = self.live.arena.get(index as usize)?;
        let mut copies = self.copies.iter().map(|cell| cell.get_or_init(|| (index, copy(live))));
        copies.find(|(number, _)| *number == index).map(|(_, line)| line)
    }
}

impl Env for Probe<'_> {
    fn settings(&self) -> &Settings {
        self.live.settings
    }

    fn coarse_now(&self) -> Nanos {
        self.now.coarse
    }

    fn fine_now(&self) -> Nanos {
        self.now.fine
    }

    fn policy(&self, index: u32) -> Option<u64> {
        self.live.policy.get(index as usize).map(Word::get)
    }

    fn list(&self, index: u32) -> Option<u64> {
        self.live.list.get(index as usize).map(Word::get)
    }

    fn rule(&self, id: RuleId) -> Option<&Rule> {
        self.live.rules.get(id.0 as usize)
    }

    fn shared(&self) -> Option<&Shared> {
        Some(&self.shared)
    }

    fn counters<R>(&self, _: u32, change: impl FnOnce(&mut Page) -> R) -> Option<R> {
        Some(change(&mut Page::zeroed()))
    }

    fn gate(&self, index: u32) -> Option<&Gate> {
        let (live, mut copies) = (self.live.kernel.gates.1.get(index as usize)?, self.gates.iter());
        let copy = copies.find(|cell| cell.get().is_none())?.get_or_init(Gate::default);
        for (to, from) in [
            (&copy.guarded_until, &live.guarded_until),
            (&copy.probes, &live.probes),
            (&copy.shed_until, &live.shed_until),
        ] {
            to.set(from.get());
        }
        Some(copy)
    }

    fn ban_filter(&self, _: u32) -> Option<u64> {
        Some(u64::MAX)
    }

    fn ban(&self, key: u64) -> Option<Ban> {
        self.live.bans?.get(key)
    }

    fn report(&self, _: &Offence) -> bool {
        true
    }
}
