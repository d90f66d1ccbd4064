//! A kernel for tests: the simulator behind the [`Datapath`] traits, which can be made to fail at any step.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    net::SocketAddr,
    os::fd::OwnedFd,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, ensure};
use limiter_ebpf::{
    abi::{
        bans::{Ban, Offence},
        dependency::Handshake,
        features::Features,
        gate::{GATES, Gate},
        policy::Bank,
        sample::SampleRequest,
        state::GlobalState,
        verdict::Reason,
    },
    algorithms::tracker::Tracker,
    base::{
        time::{Moment, Nanos},
        word::CacheLine,
    },
    env::Env,
};
use rustix::event::{EventfdFlags, eventfd};

use crate::{
    compile::{self, Compiled, Target, Words},
    config::{Config, Traffic},
    linux::{
        bpf::{Attachment, BanTable, CallHooks, Datapath, Gates, PolicyLoader, Sampler, Staged, StateMemory},
        host::{Interface, Mode},
    },
    sim::{example::Example, simulator::Simulator, why::Trial},
    state::{layout::Layout, totals::Totals},
};

pub struct Fake {
    pub simulator: Simulator,
    /// The time on both clocks, which only a test moves.
    pub time: Nanos,
    /// The reports that the program would have made.
    pub offences: VecDeque<Offence>,
    /// The step that fails comes after this many more have succeeded.
    pub fails_after: Cell<Option<usize>>,
    /// The name of the step that has failed.
    pub failed: RefCell<Option<&'static str>>,
    gates: Gates,
}

impl Fake {
    pub fn new() -> Self {
        let empty = compile::alone(&Config::parse("memory = '1MB'").unwrap(), &Target::default()).unwrap();
        Self {
            simulator: Simulator::new(empty, Words::default()),
            time: Nanos(1000 * Nanos::SECOND),
            offences: VecDeque::new(),
            fails_after: Cell::new(None),
            failed: RefCell::new(None),
            gates: Arc::new(vec![Gate::default(); GATES as usize]),
        }
    }

    fn step(&self, name: &'static str) -> Result<()> {
        let left = self.fails_after.get();
        self.fails_after.set(left.and_then(|left| left.checked_sub(1)));
        if left == Some(0) {
            self.failed.replace(Some(name));
        }
        ensure!(left != Some(0), "the kernel refuses to {name}");
        Ok(())
    }

    /// Judges a UDP packet from `source` to port 53.
    pub fn judge(&self, source: &str) -> Reason {
        let (source, traffic) = (source.parse().unwrap(), Traffic::parse("udp/53").unwrap().remove(0));
        let packet =
            Example { source, destination: source, traffic, conditions: Default::default(), established: false };
        self.try_packets(&[packet]).unwrap()[0].verdict.reason
    }
}

impl Staged for (Compiled, Option<Words>) {
    fn compiled(&self) -> &Compiled {
        &self.0
    }

    fn memory(&self) -> Result<StateMemory> {
        Ok(Rc::new(vec![CacheLine::default(); self.0.layout.lines as usize]))
    }
}

impl PolicyLoader for Fake {
    type List = Words;
    type Staged = (Compiled, Option<Words>);

    fn list_filler(&self) -> impl FnOnce(&Words) -> Result<Words> + Send + 'static {
        let allowed = self.step("fill the list");
        |words| allowed.map(|()| words.clone())
    }

    fn prepare(
        &mut self,
        compile: impl Fn(&Layout, Bank) -> Result<Compiled>,
        list: Option<Words>,
    ) -> Result<Self::Staged> {
        self.step("prepare")?;
        Ok((compile(self.layout(), Bank::FIRST)?, list))
    }

    fn commit(&mut self, (compiled, list): Self::Staged, _: &[Interface], _: Option<Mode>) -> Result<()> {
        self.step("commit").map(|()| self.simulator.change(compiled, list))
    }
}

impl BanTable for Fake {
    fn ban(&mut self, key: u64, ban: Ban) -> Result<()> {
        self.step("ban").map(|()| self.simulator.set_ban(key, Some(ban)))
    }

    fn unban(&mut self, key: u64) {
        self.simulator.set_ban(key, None);
    }

    fn next_offence(&mut self) -> Option<Offence> {
        self.offences.pop_front()
    }
}

impl CallHooks for Fake {
    fn hook(&mut self, _: &[Interface], _: limiter_ebpf::net::tunnel::Peers) -> Result<()> {
        self.step("hook")
    }

    fn restore_hooks(&mut self) -> Result<Vec<String>> {
        self.step("restore the hooks").map(|()| Vec::new())
    }

    fn set_callees(&mut self, _: impl Iterator<Item = (SocketAddr, u32, Duration)>) -> Result<()> {
        self.step("set the callees")
    }

    fn unanswered(&mut self, _: impl Fn(u32) -> Duration) -> Vec<Handshake> {
        Vec::new()
    }
}

impl Sampler for Fake {
    fn request_samples(&self, _: SampleRequest, _: Nanos) -> Result<()> {
        self.step("sample")
    }

    fn take_samples(&self) -> Vec<u8> {
        Vec::new()
    }
}

impl Datapath for Fake {
    fn target(&self, _: &[Interface]) -> Target {
        Target::default()
    }

    fn now(&self) -> Moment {
        Moment { coarse: self.time, fine: self.time }
    }

    fn has(&self, feature: Features) -> bool {
        self.simulator.compiled().settings.features.contains(feature)
    }

    fn layout(&self) -> &Layout {
        &self.simulator.compiled().layout
    }

    fn memory(&self) -> Result<StateMemory> {
        self.step("map the state")?;
        Ok(Rc::new(self.simulator.memory().to_vec()))
    }

    fn holds_old_state(&self) -> bool {
        false
    }

    fn shared(&self) -> &GlobalState {
        self.simulator.shared()
    }

    fn gates(&self) -> Gates {
        self.gates.clone()
    }

    fn tracker(&self) -> &Tracker {
        self.simulator.tracker()
    }

    fn totals(&self) -> Result<Totals> {
        self.step("read the counters").map(|()| self.simulator.totals())
    }

    fn attachments(&mut self) -> Vec<Attachment> {
        Vec::new()
    }

    fn try_packets(&self, packets: &[Example]) -> Result<Vec<Trial>> {
        self.simulator.set_time(self.time);
        Ok(packets.iter().map(|packet| Trial::new(&self.simulator, &self.simulator, &packet.bytes())).collect())
    }

    fn signals(&self) -> Result<[OwnedFd; 2]> {
        Ok([eventfd(0, EventfdFlags::NONBLOCK)?, eventfd(0, EventfdFlags::NONBLOCK)?])
    }

    fn flush_log(&mut self) {}
}
