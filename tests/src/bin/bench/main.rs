//! Measures the real binary from outside, and prints Markdown tables.

mod bans;
mod breakers;
mod chart;
mod control;
mod hooks;
mod lists;
mod packets;
mod prefixes;
mod programs;
mod rivals;
mod view;
mod workloads;

use std::{fs, num::NonZeroU32, path::PathBuf, process::ExitCode};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use limiter_tests::interrupt;

/// Measures the cost per packet beside a textbook limiter, and the daemon's speed and size
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// Run only the workloads whose names contain one of these, or the tables `daemon`, `lists`, `bans`, `breakers` and
    /// `view`;
    /// `chart` draws docs/algorithms.svg on standard output
    filters: Vec<String>,
    /// How many times to take each measurement
    #[arg(long, default_value = "9")]
    rounds: NonZeroU32,
    /// Packets for each program in each round, on each CPU
    #[arg(long, default_value = "1000000", value_parser = clap::value_parser!(u32).range(2..))]
    packets: u32,
    /// Print the names of the workloads, and stop
    #[arg(long)]
    list: bool,
    /// The object that holds the benchmark's BPF programs
    #[arg(long, hide = true)]
    object: PathBuf,
}

impl Options {
    fn programs(&self) -> Result<Vec<u8>> {
        fs::read(&self.object).context("cannot read the benchmark's object")
    }

    fn selects(&self, name: &str) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|filter| name.contains(filter))
    }
}

type Report = fn(&Options) -> Result<()>;
const TABLES: [(&str, Report); 5] = [
    ("daemon", control::report),
    ("lists", lists::report),
    ("bans", bans::report),
    ("breakers", breakers::report),
    ("view", view::report),
];

fn main() -> ExitCode {
    let options = Options::parse();
    interrupt::main(|| {
        if options.filters == ["chart"] {
            return chart::draw();
        }
        let mut workloads = workloads::all();
        workloads.retain(|workload| options.selects(&workload.name()));
        ensure!(
            !workloads.is_empty() || TABLES.iter().any(|(name, _)| options.selects(name)),
            "no workload's name contains that\n  fix: see the names with --list"
        );
        if options.list {
            workloads.iter().for_each(|workload| println!("{}", workload.name()));
            return Ok(());
        }
        println!("{}. Medians of {} rounds ± half the interquartile range.", machine()?, options.rounds);
        let packets = if workloads.is_empty() { Ok(()) } else { packets::report(&workloads, &options) };
        for (_, report) in TABLES.iter().filter(|(name, _)| options.selects(name)) {
            report(&options)?;
        }
        packets
    })
}

fn machine() -> Result<String> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").context("cannot read /proc/cpuinfo")?;
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    Ok(format!(
        "{}, {} CPUs, Linux {}",
        model.map_or(std::env::consts::ARCH, |(_, name)| name),
        std::thread::available_parallelism()?,
        rustix::system::uname().release().to_string_lossy(),
    ))
}
