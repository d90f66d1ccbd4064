//! Measures the real binary from outside, and prints Markdown tables.

mod control;
mod packets;
mod programs;
mod workloads;

use std::{fs, num::NonZeroU32, path::PathBuf, process::ExitCode};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use limiter_tests::interrupt;

/// Measures the cost per packet beside a textbook limiter, and the daemon's speed and size
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// Run only the workloads whose names contain one of these; `daemon` is the last table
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
    fn selects(&self, name: &str) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|filter| name.contains(filter))
    }
}

fn main() -> ExitCode {
    let options = Options::parse();
    interrupt::main(|| {
        let mut workloads = workloads::all();
        workloads.retain(|workload| options.selects(&workload.name()));
        ensure!(
            !workloads.is_empty() || options.selects("daemon"),
            "no workload's name contains that\n  fix: see the names with --list"
        );
        if options.list {
            workloads.iter().for_each(|workload| println!("{}", workload.name()));
            return Ok(());
        }
        println!("{}. Medians of {} rounds ± half the interquartile range.", machine()?, options.rounds);
        let packets = if workloads.is_empty() { Ok(()) } else { packets::report(&workloads, &options) };
        if options.selects("daemon") {
            control::report(options.rounds)?;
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
