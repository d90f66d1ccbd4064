//! Loading the benchmark's programs, and timing one subject behind the front program.

use std::{
    sync::Barrier,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use aya::{
    Ebpf, EbpfLoader,
    maps::ProgramArray,
    programs::{ProgramFd, ProgramInfo, TestRun, TestRunOptions, Xdp, XdpMode, loaded_programs},
};
use aya_obj::programs::XdpAttachType;
use limiter_tests::{instance::Instance, namespace::Namespace, network::DEVICE};
use rustix::time::{ClockId, clock_gettime};

use crate::{cpus, workloads::Workload};

const XDP_ABORTED: u32 = 0;
const XDP_PASS: u32 = 2;

/// The limiter's program, as the daemon attached it.
pub fn attached(server: &Namespace) -> Result<ProgramInfo> {
    let id = server.xdp_program(DEVICE)?.context("the daemon attached no program")?;
    let program = loaded_programs().flatten().find(|program| program.id() == id);
    program.context("the attached program has gone")
}

/// This thread's CPU time leaves out other processes. The kernel's own figure for a test run is in whole nanoseconds.
pub fn cpu_time_of<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, Duration)> {
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime));
    let before = cpu_time()?;
    Ok((work()?, cpu_time()? - before))
}

/// Hands frames to the limiter's program one at a time, for its verdict.
pub struct Judge(pub Xdp);

impl Judge {
    pub fn new(server: &Namespace) -> Result<Self> {
        Ok(Self(Xdp::from_program_info(attached(server)?, "limiter".into(), XdpAttachType::Interface)?))
    }

    pub fn passes(&self, frame: &[u8]) -> Result<bool> {
        Ok(self.0.test_run(TestRunOptions { data_in: Some(frame), ..TestRunOptions::new() })?.return_value == XDP_PASS)
    }
}

pub struct Programs {
    ebpf: Ebpf,
    server: Namespace,
    frame: Vec<u8>,
    /// An `xdp_md` that has the frame arrive on the veth.
    context: [u32; 6],
    cpus: Vec<usize>,
    /// Within this time the daemon has grown any table that is too small, and found which of many rules is busy.
    settling: Duration,
}

impl Programs {
    pub fn load(object: &[u8], workload: &Workload, server: &Namespace) -> Result<Self> {
        let frame = workload.frame();
        let length = frame.len() as u32;
        let mut padded = [0; 128];
        padded[..frame.len()].copy_from_slice(&frame);
        let globals = [
            ("IPV6", workload.ipv6.into()),
            ("SOURCES", workload.sources),
            ("HALVINGS", if workload.skewed { workload.sources.ilog2() + 1 } else { 0 }),
            ("PORTS", workload.ports),
            ("FIRST_PORT", workload.port.into()),
            ("FRAME_LENGTH", length),
        ];
        let mut loader = EbpfLoader::new();
        loader.override_global("FRAME", &padded, true);
        for (name, value) in &globals {
            loader.override_global(name, value, true);
        }
        let mut ebpf = loader.load(object)?;
        for (name, program) in ebpf.programs_mut() {
            <&mut Xdp>::try_from(program)?.load().with_context(|| format!("cannot load {name}"))?;
        }
        // A test run of a program that is attached nowhere first patches the kernel's XDP dispatcher, and
        // waits for a grace period under a lock. Runs on two CPUs would then not start together.
        server.ip("link add idle0 type veth peer idle1")?;
        let front: &mut Xdp = ebpf.program_mut("front").context("no program front")?.try_into()?;
        server.enter(|| Ok(front.attach(c"idle0", XdpMode::Driver)?))?;

        let cpus = cpus::choose(workload.cpus)?;
        let context = [0, length, 0, server.index_of(DEVICE)?, 0, 0];
        let settling = Duration::from_millis(match workload.rules.matches("[[rule]]").count() {
            16.. => 2100,
            _ if workload.sources > 1024 => 1100,
            _ => 0,
        });
        Ok(Self { ebpf, server: server.clone(), frame, context, cpus, settling })
    }

    pub fn fd(&self, name: &str) -> Result<ProgramFd> {
        Ok(self.xdp(name)?.fd()?.try_clone()?)
    }

    /// Sends packets to limiter until its tables have grown, and its specialised program is in force again.
    pub fn settle(&mut self, instance: &Instance) -> Result<()> {
        let (limiter, mut since) = (attached(&self.server)?.fd()?, Instant::now());
        let started = since;
        loop {
            self.time(&limiter, 100_000)?;
            if !instance.status()?.specialised {
                ensure!(started.elapsed() < Duration::from_secs(30), "limiter does not settle");
                since = Instant::now();
            } else if since.elapsed() >= self.settling {
                return Ok(());
            }
        }
    }

    /// The nanoseconds per packet of the front program and `subject`, averaged over the CPUs.
    pub fn time(&mut self, subject: &ProgramFd, packets: u32) -> Result<f64> {
        let slot = self.ebpf.map_mut("SUBJECT").context("the object has no SUBJECT map")?;
        ProgramArray::try_from(slot)?.set(0, subject, 0)?;

        let (this, start) = (&*self, &Barrier::new(self.cpus.len()));
        let spent: Duration = self.server.enter(|| {
            thread::scope(|scope| {
                let spawn = |&cpu| scope.spawn(move || this.run_on(cpu, start, packets));
                let threads: Vec<_> = this.cpus.iter().map(spawn).collect();
                threads.into_iter().map(|thread| thread.join().expect("it does not panic")).sum()
            })
        })?;
        Ok(spent.as_nanos() as f64 / f64::from(packets) / self.cpus.len() as f64)
    }

    fn run_on(&self, cpu: usize, start: &Barrier, packets: u32) -> Result<Duration> {
        let pinned = cpus::pin(cpu);
        start.wait();
        pinned?;
        let options = TestRunOptions {
            data_in: Some(&self.frame),
            ctx_in: Some(bytemuck::cast_slice(&self.context)),
            repeat: packets,
            ..TestRunOptions::new()
        };
        let (result, spent) = cpu_time_of(|| Ok(self.xdp("front")?.test_run(options)?))?;
        ensure!(result.return_value != XDP_ABORTED, "the tail call failed, or the subject aborted");
        Ok(spent)
    }

    fn xdp(&self, name: &str) -> Result<&Xdp> {
        Ok(self.ebpf.program(name).with_context(|| format!("no program {name}"))?.try_into()?)
    }
}
