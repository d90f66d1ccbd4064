//! The same limits from limiter, nftables and hashlimit, each set up as suits it best.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use limiter_tests::{
    daemon::Daemon,
    instance::Instance,
    namespace::Namespace,
    network::{DEVICE, Network},
    packet::Packet,
    process::run,
    traffic::{Sink, Wire},
};

use crate::{
    rivals,
    workloads::{PORT, config, rule},
};

/// For each source.
pub const RATE: u32 = 1000;
pub const BURST: u32 = 100;
/// The burst of a total, as the time that it takes to earn. It spans several of the kernel's ticks.
const TOTAL_BURST: Duration = Duration::from_millis(50);
/// The most that hashlimit allows. With their tables full, nftables stops limiting and hashlimit drops newcomers.
const ENTRIES: u32 = 1 << 20;
/// The buckets of hashlimit's table, which does not grow.
const BUCKETS: u32 = 1 << 18;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Guard {
    Limiter,
    Nftables,
    Hashlimit,
}

#[derive(Clone, Copy)]
pub struct Limits {
    /// How many sources to expect.
    pub sources: u32,
    /// Packets a second from all of them together.
    pub total: Option<u32>,
}

impl Limits {
    /// The milliseconds for which the rivals keep an idle source, and between their sweeps. Sources that fit stay, so
    /// that none is allocated twice. Spoofed ones go soon, so that the table stays small.
    fn timeouts(self) -> (u32, u32) {
        if self.sources <= BUCKETS { (60_000, 10_000) } else { (250, 250) }
    }

    fn total_and_burst(self) -> Option<(u32, u32)> {
        self.total.map(|rate| (rate, (f64::from(rate) * TOTAL_BURST.as_secs_f64()) as u32))
    }
}

impl Guard {
    pub const ALL: [Self; 3] = [Self::Limiter, Self::Nftables, Self::Hashlimit];

    pub fn name(self) -> &'static str {
        match self {
            Self::Limiter => "limiter",
            Self::Nftables => "nftables",
            Self::Hashlimit => "hashlimit",
        }
    }

    /// Has all that gets past this guard dropped at the first chance, or delivered again.
    pub fn discard(self, server: &Namespace, discard: bool) -> Result<()> {
        match self {
            Self::Limiter | Self::Nftables => {
                rivals::ingress(server, "", if discard { "policy drop" } else { "policy accept" })
            }
            Self::Hashlimit => iptables(server, if discard { "-P PREROUTING DROP" } else { "-P PREROUTING ACCEPT" }),
        }
    }
}

/// A network whose server has a guard.
pub struct Guarded {
    guard: Guard,
    limiter: Option<(Daemon, Instance)>,
    pub network: Network,
}

impl Guarded {
    pub fn new(guard: Guard, limits: Limits) -> Result<Self> {
        let network = Network::new()?;
        let limiter = match guard {
            Guard::Limiter => Some(limiter(&network.server, limits)?),
            Guard::Nftables => nftables(&network.server, limits).map(|()| None)?,
            Guard::Hashlimit => hashlimit(&network.server, limits).map(|()| None)?,
        };
        Ok(Self { guard, limiter, network })
    }

    pub fn instance(&self) -> Option<&Instance> {
        self.limiter.as_ref().map(|(_, instance)| instance)
    }

    /// Fails unless each of two new sources gets its burst through to a socket, and no more than it has earned.
    pub fn verify(&self) -> Result<()> {
        /// The longest tick of the clock that limiter and hashlimit count in.
        const TICK: Duration = Duration::from_millis(10);
        self.guard.discard(&self.network.server, false)?;
        let (wire, sink) = (Wire::out_of(&self.network.client, DEVICE)?, Sink::new(&self.network.server, PORT)?);
        for source in [[198, 51, 100, 1], [198, 51, 100, 2]] {
            let start = Instant::now();
            wire.send(&Packet::udp(source, PORT).bytes(), u64::from(BURST) * 20)?;
            let most = BURST + ((start.elapsed() + TICK).as_secs_f64() * f64::from(RATE)) as u32;
            let mut arrived = 0;
            while arrived <= most && sink.try_receive()?.is_some() {
                arrived += 1;
            }
            let name = self.guard.name();
            ensure!((BURST..=most).contains(&arrived), "{name} passed {arrived} packets, not {BURST} to {most}");
        }
        Ok(())
    }
}

fn limiter(server: &Namespace, limits: Limits) -> Result<(Daemon, Instance)> {
    let limit = |per, (rate, burst)| {
        rule(per, &format!("match = 'udp/{PORT}'\nper = '{per}'\nrate = '{rate}/s'\nburst = {burst}"))
    };
    let mut rules = limit("source", (RATE, BURST));
    rules.extend(limits.total_and_burst().map(|total| limit("total", total)));
    let instance = Instance::new(server)?;
    Ok((instance.start_with(&config(&rules))?, instance))
}

/// At the device's ingress hook, which is the earliest that nftables has.
fn nftables(server: &Namespace, limits: Limits) -> Result<()> {
    let (timeout, sweep) = limits.timeouts();
    let set = format!(
        "set sources {{ type ipv4_addr; flags dynamic; size {ENTRIES}; timeout {timeout}ms; gc-interval {sweep}ms; }}"
    );
    let limit = |(rate, burst)| format!("limit rate over {rate}/second burst {burst} packets");
    let mut rules = format!("udp dport {PORT} update @sources {{ ip saddr {} }} drop\n", limit((RATE, BURST)));
    rules.extend(limits.total_and_burst().map(|total| format!("udp dport {PORT} {} drop", limit(total))));
    rivals::ingress(server, &set, &rules)
}

/// In the raw table, which is the earliest that iptables has.
fn hashlimit(server: &Namespace, limits: Limits) -> Result<()> {
    let limit = |name, (rate, burst), keys: &str| {
        let limit = format!("--hashlimit-name {name} --hashlimit-above {rate}/sec --hashlimit-burst {burst} {keys}");
        iptables(server, &format!("-A PREROUTING -p udp --dport {PORT} -m hashlimit {limit} -j DROP"))
    };
    let (timeout, sweep) = limits.timeouts();
    let table = format!(
        "--hashlimit-mode srcip --hashlimit-htable-size {BUCKETS} --hashlimit-htable-max {ENTRIES} \
         --hashlimit-htable-expire {timeout} --hashlimit-htable-gcinterval {sweep}"
    );
    limit("sources", (RATE, BURST), &table)?;
    limits.total_and_burst().map_or(Ok(()), |total| limit("total", total, ""))
}

/// The legacy kind calls hashlimit directly, where the other goes through nftables.
fn iptables(server: &Namespace, words: &str) -> Result<()> {
    run(server.command("iptables-legacy").args(["--wait", "-t", "raw"]).args(words.split_whitespace()))?.success()?;
    Ok(())
}
