//! Floods: of real frames for a veth, and of test runs beside another measurement.

use std::{
    net::Ipv4Addr,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use etherparse::{Ethernet2Header, Ipv4Header, Ipv4HeaderSlice};
use limiter_tests::namespace::Namespace;

use crate::{
    Options,
    programs::{Programs, attached},
    workloads::Workload,
};

/// No flood lasts longer.
const LONGEST: Duration = Duration::from_secs(120);
/// Where the IP header starts.
const IP: usize = Ethernet2Header::LEN;

/// Small UDP datagrams to the standard port, from the addresses that the front program uses.
pub struct Frames {
    frame: Vec<u8>,
    sources: u32,
    ipv6: bool,
    random: fastrand::Rng,
}

impl Frames {
    pub fn new(sources: u32, ipv6: bool) -> Self {
        let workload = Workload::new("", String::new());
        let mut frame = if ipv6 { workload.ipv6() } else { workload }.frame();
        if !ipv6 {
            // No UDP checksum, so that only the IP header's follows the source.
            frame[IP + Ipv4Header::MIN_LEN + 6..][..2].fill(0);
        }
        Self { frame, sources, ipv6, random: fastrand::Rng::new() }
    }

    pub fn any(&mut self) -> &[u8] {
        let number = self.random.u32(..self.sources);
        self.of(number)
    }

    /// The frame of one of the sources. Over IPv6 its checksum is wrong, which only a socket would notice.
    pub fn of(&mut self, number: u32) -> &[u8] {
        let header = &mut self.frame[IP..];
        if self.ipv6 {
            header[8..16].copy_from_slice(&(0x2001_0db8_4000_0000 + u64::from(scatter(number))).to_be_bytes());
        } else {
            header[12..16].copy_from_slice(&source(number).octets());
            let parsed = Ipv4HeaderSlice::from_slice(header).expect("the builder's header is whole");
            let checksum = parsed.to_header().calc_header_checksum();
            header[10..12].copy_from_slice(&checksum.to_be_bytes());
        }
        &self.frame
    }
}

fn scatter(number: u32) -> u32 {
    number.wrapping_mul(0x9e37_79b1) & 0x3fff_ffff
}

pub fn source(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(0x0b00_0000 + scatter(number))
}

/// Repeats `step` on another thread for as long as `work` takes.
pub fn beside<T>(mut step: impl FnMut() -> Result<()> + Send, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (done, start) = (AtomicBool::new(false), Instant::now());
    thread::scope(|scope| {
        let steps = scope.spawn(|| {
            while !done.load(Ordering::Relaxed) && start.elapsed() < LONGEST {
                step()?;
            }
            anyhow::Ok(())
        });
        let result = work();
        done.store(true, Ordering::Relaxed);
        steps.join().expect("it does not panic").and(result)
    })
}

/// Does `work` while one CPU hands the limiter packets as fast as it takes them.
pub fn during<T>(options: &Options, server: &Namespace, sources: u32, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let workload = Workload::new("", String::new()).sources(sources);
    let mut programs = Programs::load(&options.programs()?, &workload, server)?;
    let limiter = attached(server)?.fd()?;
    beside(|| programs.time(&limiter, options.packets).map(drop), work)
}
