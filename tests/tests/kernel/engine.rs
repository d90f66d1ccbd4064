//! The loaded program, as the cases drive it.

use std::{
    path::{Path, PathBuf},
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use aya::{TestRun, TestRunOptions, programs::Xdp};
use aya_obj::programs::XdpAttachType;
use limiter::{
    compile::{Compiled, Words},
    linux::{
        bpf::{self, BanTable, Coverage, Datapath, Kernel, ManualClock, PolicyLoader, StateMemory},
        host::requirements,
        instance::Instance,
    },
    state::{layout::Layout, totals::Totals},
};
use limiter_ebpf::{
    abi::{
        bans::{Ban, Offence},
        policy::Bank,
    },
    algorithms::tracker::Tracker,
    base::time::Nanos,
};

use crate::cases::rig::Fate;

/// The verifier's limit is a million. Linux 6.12's follows the most, and this leaves room for others.
const MAX_VERIFIED: u32 = 750_000;

pub struct Engine {
    pub kernel: Kernel,
    /// The program that a driver would run. It jumps to the specialised one.
    pub entry: Xdp,
    pub specialises: bool,
    pub coverage: Coverage,
    /// How many frames it has judged.
    judged: AtomicU32,
    clock: ManualClock,
    pins: PathBuf,
}

fn entry(pins: &Path) -> Xdp {
    Xdp::from_pin(pins.join("entry"), XdpAttachType::Interface).unwrap()
}

impl Engine {
    pub fn new() -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        requirements::privileges().and_then(|()| requirements::bpf_file_system()).unwrap();
        let name = format!("test-{}-{}", std::process::id(), MADE.fetch_add(1, Ordering::Relaxed));
        let pins = name.parse::<Instance>().unwrap().pins();
        let kernel = Kernel::open(&pins).unwrap();
        Self {
            clock: kernel.manual_clock().unwrap(),
            kernel,
            entry: entry(&pins),
            specialises: true,
            coverage: Coverage::Usual,
            judged: AtomicU32::new(0),
            pins,
        }
    }

    pub fn apply(&mut self, compile: impl Fn(&Layout, Bank) -> Compiled, list: Option<Words>) {
        let list = list.map(|words| self.kernel.list_filler()(&words).unwrap());
        let prepared =
            self.kernel.prepare(|old, bank| Ok(compile(old, bank)), list).unwrap_or_else(|error| panic!("{error:#}"));
        self.kernel.commit(prepared, &[], None).unwrap();
        let verified = self.kernel.program().unwrap().info().unwrap().verified_instruction_count().unwrap();
        assert!(verified < MAX_VERIFIED, "the verifier followed {verified} instructions");
        if self.specialises {
            self.coverage = self.kernel.specialise_now().unwrap_or_else(|error| panic!("{error:#}"));
        }
    }

    pub fn set_time(&mut self, time: Duration) {
        self.clock.set(Nanos(0).after(time));
    }

    pub fn judge(&self, frame: &[u8]) -> Fate {
        self.judge_with(frame, None)
    }

    /// With only this many of the frame's bytes in its linear part.
    pub fn judge_split(&self, frame: &[u8], linear: usize) -> Fate {
        // An `xdp_md`, whose second field is `data_end`.
        self.judge_with(frame, Some(bytemuck::bytes_of(&[0, linear as u32, 0, 0, 0, 0])))
    }

    fn judge_with(&self, frame: &[u8], ctx_in: Option<&[u8]>) -> Fate {
        let mut out = vec![0; frame.len()];
        let options =
            TestRunOptions { data_in: Some(frame), data_out: Some(&mut out), ctx_in, ..TestRunOptions::new() };
        // A quarter go straight to the general program, in no pattern, so that each case tries both over one state.
        let is_general = self.judged.fetch_add(1, Ordering::Relaxed).wrapping_mul(0x9e37_79b9) >> 30 == 3;
        let result = if is_general { self.kernel.program().unwrap() } else { &self.entry }.test_run(options).unwrap();
        out.truncate(result.data_size_out as usize);
        match result.return_value {
            1 => Fate::Drop,
            2 if out == frame => Fate::Pass,
            3 => Fate::Answer(out),
            other => panic!("action {other} for {frame:02x?}, which became {out:02x?}"),
        }
    }

    pub fn tracker(&self) -> &Tracker {
        self.kernel.tracker()
    }

    pub fn open_entry(&self) -> Xdp {
        entry(&self.pins)
    }

    pub fn memory(&self) -> StateMemory {
        self.kernel.memory().unwrap()
    }

    pub fn layout(&self) -> &Layout {
        self.kernel.layout()
    }

    pub fn totals(&self) -> Totals {
        self.kernel.totals().unwrap()
    }

    pub fn offences(&mut self) -> Vec<Offence> {
        std::iter::from_fn(|| self.kernel.next_offence()).collect()
    }

    pub fn set_ban(&mut self, key: u64, ban: Option<Ban>) {
        match ban {
            Some(ban) => self.kernel.ban(key, ban).unwrap(),
            None => self.kernel.unban(key),
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        bpf::detach(&self.pins).unwrap();
    }
}
