//! The simulator, as the cases drive it.

use limiter_ebpf::algorithms::tracker::Tracker;
use limiter_ebpf::{
    base::{time::Nanos, word::CacheLine},
    env::Env,
};
use std::{rc::Rc, time::Duration};

use limiter::{
    compile::{self, Compiled, Target, Words},
    config::Config,
    sim::simulator::{HostFrame, Simulator},
    state::{layout::Layout, totals::Totals},
};
use limiter_ebpf::abi::{
    bans::{Ban, Offence},
    policy::Bank,
    verdict::Action,
};

use crate::cases::rig::Fate;

pub struct Engine {
    simulator: Simulator,
    layout: Layout,
    time: Duration,
}

impl Engine {
    pub fn new() -> Self {
        let empty = compile::alone(&Config::parse("memory = '1MB'").unwrap(), &Target::default()).unwrap();
        Self { simulator: Simulator::new(empty, Words::default()), layout: Layout::default(), time: Duration::ZERO }
    }

    pub fn apply(&mut self, compile: impl Fn(&Layout, Bank) -> Compiled, list: Option<Words>) {
        self.simulator.change(compile(&self.layout, Bank::FIRST), list);
        self.layout = self.simulator.compiled().layout.clone();
    }

    pub fn set_time(&mut self, time: Duration) {
        self.time = time;
        self.simulator.set_time(Nanos(0).after(time));
    }

    pub fn judge(&self, frame: &[u8]) -> Fate {
        let mut bytes = frame.to_vec();
        let bare = self.simulator.compiled().settings.bare_interfaces.iter().next().is_some();
        let mut frame = HostFrame { bare, ..HostFrame::ethernet(&mut bytes) };
        match self.simulator.judge(self.time, &mut frame).action {
            Action::Pass => Fate::Pass,
            Action::Drop => Fate::Drop,
            Action::Answer => Fate::Answer(frame.bytes[..frame.length].to_vec()),
        }
    }

    pub fn tracker(&self) -> &Tracker {
        self.simulator.tracker()
    }

    #[expect(clippy::redundant_allocation, reason = "the kernel's is behind two pointers")]
    pub fn memory(&self) -> Rc<&[CacheLine]> {
        self.simulator.memory().into()
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn totals(&self) -> Totals {
        self.simulator.totals()
    }

    pub fn offences(&mut self) -> Vec<Offence> {
        self.simulator.offences()
    }

    pub fn set_ban(&mut self, key: u64, ban: Option<Ban>) {
        self.simulator.set_ban(key, ban);
    }
}
