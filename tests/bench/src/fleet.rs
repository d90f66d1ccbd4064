//! A fleet: how soon three real hosts agree, and what many simulated ones ask of the store.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use limiter::{
    config::Config,
    fleet::{
        Label,
        access::Access,
        lease::{Claim, LEASE, Report, Subject},
        link::{Host, Link},
        session::{Outgoing, Update},
    },
};
use limiter_ebpf::algorithms::share::Share;
use limiter_tests::{
    figures::{Summary, grouped},
    instance::Instance,
    network::{DEVICE, Network},
    packet::Packet,
    process::wait_for,
    redis::Redis,
    traffic::Wire,
};

use crate::{
    Options,
    programs::Judge,
    workloads::{PORT, config, rule},
};

const LIMIT: f64 = 2000.0;
const SPAN: Duration = Duration::from_secs(3);

pub fn report(options: &Options) -> Result<()> {
    agreement(options)?;
    println!(
        "\n| Hosts | Each reports | Commands/s | Traffic (MB/s) | The store's CPU | Its data (MB) | Answers/s for a host |"
    );
    println!("|--:|---|--:|--:|--:|--:|--:|");
    [(20, 0), (200, 0), (200, 80)].into_iter().try_for_each(|(hosts, keys)| load(hosts, keys))
}

fn agreement(options: &Options) -> Result<()> {
    let mut store = Redis::new()?;
    store.start("")?;
    let host = |number| {
        let network = Network::new()?;
        store.wire(number, &network.server)?;
        let instance = Instance::new(&network.server)?;
        let total = rule(
            "main",
            &format!("match = 'udp/{PORT}'\nper = 'total'\nscope = 'fleet'\nrate = '{LIMIT}/s'\nburst = 200"),
        );
        let daemon =
            instance.start_with(&config(&format!("{total}[fleet]\nurl = 'redis://{}'", Redis::address(number))))?;
        anyhow::Ok((daemon, instance, Wire::out_of(&network.client, DEVICE)?, network))
    };
    let hosts = [host(0)?, host(1)?, host(2)?];
    let flood = Packet::udp([198, 51, 100, 1], PORT).bytes();
    let passed = |host: usize| anyhow::Ok(hosts[host].1.status()?.rule("main").passed.packets);
    // The multiple of the limit that passes in this time, while one host gets three times the limit.
    let offer = |host: usize, span: Duration| {
        let (before, start, mut sent) = (passed(host)?, Instant::now(), 0);
        while start.elapsed() < span {
            let due = (3.0 * LIMIT * start.elapsed().as_secs_f64()) as u64;
            hosts[host].2.send(&flood, due - std::mem::replace(&mut sent, due))?;
            thread::sleep(Duration::from_micros(500));
        }
        anyhow::Ok((passed(host)? - before) as f64 / start.elapsed().as_secs_f64() / LIMIT)
    };

    let (mut shifts, mut sums) = (Vec::new(), Vec::new());
    offer(2, SPAN)?;
    for round in 0..options.rounds.get() as usize {
        let start = Instant::now();
        wait_for("the share to move", || Ok((offer(round % 3, Duration::from_millis(200))? >= 0.95).then_some(())))?;
        shifts.push(start.elapsed().as_secs_f64());
        offer(round % 3, SPAN.saturating_sub(start.elapsed()).max(Duration::from_millis(1)))?;
        sums.push(100.0 * offer(round % 3, Duration::from_secs(1))?);
    }
    let mut blocks = Vec::new();
    // The first block loads a program, which the judge must follow.
    for last in 0..=2 * options.rounds.get() as u8 {
        let frame = Packet::udp([203, 0, 113, last], 1).bytes();
        thread::sleep(Duration::from_millis(fastrand::u64(..250)));
        let start = Instant::now();
        hosts[0].1.cli(&format!("block 203.0.113.{last}"))?;
        for (.., network) in &hosts {
            wait_for("the block", || Ok((!Judge::new(&network.server)?.passes(&frame)?).then_some(())))?;
        }
        blocks.push(start.elapsed().as_secs_f64());
    }

    println!("\n| Three hosts | Median | Worst |\n|---|--:|--:|");
    let row = |name: &str, samples: Vec<f64>, worst: fn(f64, f64) -> f64| {
        let worst = samples.iter().copied().reduce(worst).unwrap_or(f64::NAN);
        println!("| {name} | {:.2} | {worst:.2} |", Summary::of(samples));
    };
    row("From `block` on one to in force on all (s)", blocks, f64::max);
    row("From a flood's move to another host, to 95% of the limit there (s)", shifts, f64::max);
    row("The sum from 3 s after the move (% of the limit)", sums, f64::min);
    Ok(())
}

/// Speaks to the store as a daemon does, about traffic that it makes up.
struct Simulated {
    claims: Vec<Claim>,
    asked: Option<(u64, Instant)>,
    answers: Arc<AtomicU64>,
}

impl Host for Simulated {
    fn exchange(&mut self, update: Update) -> Option<Outgoing> {
        match (&update.grant, self.asked) {
            (Some(grant), Some((number, _))) if grant.number == number => {
                self.answers.fetch_add(1, Relaxed);
                for (claim, lease) in self.claims.iter_mut().zip(&grant.leases) {
                    (claim.held, claim.fallback) = (lease.share, lease.fallback);
                    claim.demand = Share::of_fraction(fastrand::f64() / 50.0);
                }
            }
            (_, Some((_, time))) if time.elapsed() < LEASE => return Some(Outgoing::default()),
            _ => {}
        }
        let (number, _) = *self.asked.insert((fastrand::u64(..), Instant::now()));
        let (host, membership) =
            (Label::new("edge-000.example.net"), update.grant.as_ref().map(|grant| grant.membership));
        let claims = self.claims.clone();
        let report = Report { number, time: update.now(), host, membership, version: 1, problem: None, claims };
        Some(Outgoing { report: Some(report), ..Outgoing::default() })
    }

    fn locate(&mut self, _: Vec<std::net::IpAddr>) {}

    /// That shows as fewer answers.
    fn lose(&mut self, _: String) {}
}

fn load(hosts: u64, keys: u64) -> Result<()> {
    let mut store = Redis::new()?;
    store.start("")?;
    let url = Config::parse("[fleet]\nurl = 'redis://127.0.0.1'")?.fleet.context("it has a fleet")?.url;
    let access = Access { url, fleet: "edge".into(), files: Default::default() };
    let totals = ["dns", "api", "game"].map(|name| Subject::Total(Label::new(name)));
    let subjects = totals.into_iter().chain((0..keys).map(|key| Subject::Key(!key)));
    let none = Share::NONE;
    let claims: Vec<_> =
        subjects.map(|subject| Claim { subject, demand: none, held: none, fallback: none, freed: none }).collect();
    let answers = Arc::new(AtomicU64::new(0));
    let start = |number| {
        thread::sleep(Duration::from_millis(1));
        let host = Simulated { claims: claims.clone(), asked: None, answers: answers.clone() };
        Link::start(access.clone(), format!("{number:016x}"), host)
    };
    // Their threads stay in the namespace.
    let _links: Vec<_> = store.namespace.enter(|| (0..hosts).map(start).collect::<Result<_>>())?;
    thread::sleep(Duration::from_secs(1));

    let read = || {
        let info = store.call(&["INFO"])?;
        let field = |name: &str| {
            let value = info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.trim().parse().ok());
            value.with_context(|| format!("the store reports no {name}"))
        };
        let figures: [f64; 5] = [
            field("total_commands_processed")?,
            field("total_net_input_bytes")? + field("total_net_output_bytes")?,
            field("used_cpu_sys")? + field("used_cpu_user")?,
            answers.load(Relaxed) as f64,
            field("used_memory")? - field("used_memory_startup")?,
        ];
        anyhow::Ok((figures, Instant::now()))
    };
    let (before, start) = read()?;
    thread::sleep(SPAN);
    let (after, end) = read()?;
    let [commands, bytes, cpu, answered] =
        [0, 1, 2, 3].map(|at| (after[at] - before[at]) / (end - start).as_secs_f64());
    ensure!(answered > 0.0, "no simulated host was answered");
    println!(
        "| {hosts} | 3 totals{} | {} | {:.2} | {:.1}% | {:.1} | {:.1} |",
        if keys == 0 { String::new() } else { format!(", {keys} heavy sources") },
        grouped(commands as u64),
        bytes / 1e6,
        100.0 * cpu,
        after[4] / 1e6,
        answered / hosts as f64,
    );
    Ok(())
}
