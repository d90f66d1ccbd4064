//! Measures the real binary from outside, and prints Markdown tables.

mod bans;
mod breakers;
mod chart;
mod control;
mod fleet;
mod flood;
mod guards;
mod hooks;
mod legitimate;
mod lists;
mod modes;
mod packets;
mod paired;
mod policies;
mod prefixes;
mod programs;
mod protect;
mod rivals;
mod scaling;
mod server;
mod speed;
mod spoofing;
mod svg;
mod usage;
mod veth;
mod view;
mod workloads;

use std::{fs, num::NonZeroU32, path::PathBuf, process::ExitCode, time::Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use limiter_tests::{cpus, interrupt};

use crate::workloads::Workload;

/// Measures the cost per packet beside other limiters, and the daemon's speed and size
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// Run only the tables and workloads whose names contain one of these. `speed` runs the workloads of
    /// docs/speed.svg and draws it, as a full run does; `chart` draws docs/algorithms.svg on standard output
    filters: Vec<String>,
    /// How many times to take each measurement
    #[arg(long, default_value = "5")]
    rounds: NonZeroU32,
    /// Packets for each program in each round, on each CPU
    #[arg(long, default_value = "1000000", value_parser = clap::value_parser!(u32).range(2..))]
    packets: u32,
    /// Measure only this configuration, which names no interface, under UDP to port 9000
    #[arg(long, value_name = "FILE")]
    policy: Vec<PathBuf>,
    /// Fill only this many columns of the table of policies
    #[arg(long, default_value = "10")]
    columns: usize,
    /// Draws the floods that `protect` meets
    #[arg(long, default_value = "1")]
    seed: u64,
    /// Print the names of the tables and the workloads, and stop
    #[arg(long)]
    list: bool,
    /// The object that holds the benchmark's BPF programs
    #[arg(long, hide = true)]
    object: PathBuf,
    /// Where to draw the cost per packet
    #[arg(long, hide = true)]
    drawing: Option<PathBuf>,
}

impl Options {
    fn programs(&self) -> Result<Vec<u8>> {
        fs::read(&self.object).context("cannot read the benchmark's object")
    }

    fn selects(&self, name: &str) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|filter| name.contains(filter))
    }

    /// For measurements that take seconds each.
    fn few_rounds(&self) -> u32 {
        self.rounds.get().min(3)
    }

    /// Measures `N` subjects in rounds, and gives each one's results.
    fn alternate<T, const N: usize>(&self, mut measure: impl FnMut(usize) -> Result<T>) -> Result<[Vec<T>; N]> {
        let mut results = [const { Vec::new() }; N];
        for round in 0..self.rounds.get() as usize {
            // The order rotates, so that no subject always inherits the same one's caches.
            for turn in (round..round + N).map(|turn| turn % N) {
                interrupt::check()?;
                results[turn].push(measure(turn)?);
            }
        }
        Ok(results)
    }
}

/// The table that has a row for each workload, and the part of it that is drawn.
const PACKETS: &str = "packets";
const SPEED: &str = "speed";

type Report = fn(&Options) -> Result<()>;
const TABLES: &[(&str, Report)] = &[
    ("veth", veth::report),
    ("modes", modes::report),
    ("server", server::report),
    ("floods", spoofing::report_floods),
    ("protect", protect::report),
    ("syns", spoofing::report_syns),
    ("replies", spoofing::report_replies),
    ("legitimate", legitimate::report),
    ("daemon", control::report),
    ("lists", lists::report),
    ("loading", lists::report_upkeep),
    ("bans", bans::report),
    ("reloading", bans::report_reload),
    ("hooks", hooks::report),
    ("breakers", breakers::report),
    ("fleet", fleet::report),
    ("view", view::report),
    ("scaling", scaling::report),
];

fn main() -> ExitCode {
    let options = Options::parse();
    interrupt::main(|| match options.filters == ["chart"] {
        true => chart::draw().map(|svg| print!("{svg}")),
        false => run(&options),
    })
}

/// Prints every table that can be measured, and fails at the end if any cannot.
fn run(options: &Options) -> Result<()> {
    if !options.policy.is_empty() {
        let read = |path: &PathBuf| Ok(Workload::new(path.display().to_string().leak(), fs::read_to_string(path)?));
        return policies::report(&options.policy.iter().map(read).collect::<Result<Vec<_>>>()?, options);
    }
    let mut workloads = workloads::all();
    workloads.retain(|workload| {
        options.selects(PACKETS)
            || options.selects(&workload.name())
            || options.selects(SPEED) && speed::shows(workload)
    });
    let mut policies = policies::all()?;
    policies.retain(|policy| options.selects(policies::NAME) || options.selects(policy.policy));
    let tables: Vec<_> = TABLES.iter().filter(|(name, _)| options.selects(name)).collect();
    ensure!(
        !workloads.is_empty() || !policies.is_empty() || !tables.is_empty(),
        "no table or workload has that in its name\n  fix: see the names with --list"
    );
    if options.list {
        let whole = [policies::NAME, PACKETS, SPEED].into_iter().filter(|name| options.selects(name));
        whole.chain(tables.iter().map(|(name, _)| *name)).for_each(|name| println!("{name}"));
        policies.iter().for_each(|policy| println!("{}", policy.policy));
        workloads.iter().for_each(|workload| println!("{}", workload.name()));
        return Ok(());
    }

    println!("{}. Medians of {} rounds ± half the interquartile range.", machine()?, options.rounds);
    let mut failures = Vec::new();
    let mut attempt = |name: &str, report: &dyn Fn() -> Result<()>| {
        let start = Instant::now();
        failures.extend(report().err().map(|error| format!("{name}: {error:#}")));
        eprintln!("({name} took {:.0} s)", start.elapsed().as_secs_f64());
        interrupt::check()
    };
    if !policies.is_empty() {
        attempt(policies::NAME, &|| policies::report(&policies, options))?;
    }
    if !workloads.is_empty() {
        attempt(PACKETS, &|| report_and_draw(&workloads, options))?;
    }
    tables.iter().try_for_each(|(name, report)| attempt(name, &|| report(options)))?;
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

fn report_and_draw(workloads: &[Workload], options: &Options) -> Result<()> {
    let rows = packets::report(workloads, options)?;
    let Some(path) = options.drawing.as_ref().filter(|_| options.selects(SPEED)) else { return Ok(()) };
    fs::write(path, speed::draw(&rows, &machine()?)).with_context(|| format!("cannot write {}", path.display()))
}

fn machine() -> Result<String> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").context("cannot read /proc/cpuinfo")?;
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    Ok(format!(
        "{}, {} CPUs, Linux {}",
        model.map_or(std::env::consts::ARCH, |(_, name)| name),
        std::thread::available_parallelism()?,
        rustix::system::uname().release().to_string_lossy().split('-').next().unwrap_or_default(),
    ))
}
