//! The daemon's speed and size.

use std::{
    collections::BTreeMap,
    fs,
    os::fd::{AsFd, AsRawFd},
    time::Instant,
};

use anyhow::{Result, ensure};
use aya::maps::MapInfo;
use limiter_tests::{
    figures::Summary, instance::Instance, interrupt, namespace::Namespace, network::Network, process::field,
};

use crate::{
    Options,
    programs::attached,
    workloads::{config, rules},
};

const MEASURES: [&str; 5] = [
    "Start, until it enforces and `status` answers (ms)",
    "`set` (ms)",
    "`status` (ms)",
    "The daemon's resident memory (MB)",
    "The maps' memory (MB)",
];

pub fn report(options: &Options) -> Result<()> {
    let column = |count| (0..options.rounds.get()).map(|_| measure(count)).collect::<Result<Vec<_>>>();
    let columns = [column(1)?, column(1000)?];
    let width = MEASURES[0].len();
    println!("\n| {:width$} |        1 rule |   1,000 rules |", "The daemon");
    println!("|-{:-<width$}-|--------------:|--------------:|", "");
    for (row, name) in MEASURES.iter().enumerate() {
        let cell = |column: &Vec<[f64; 5]>| Summary::of(column.iter().map(|round| round[row]));
        let [few, many] = columns.each_ref().map(|column| cell(column).to_string());
        println!("| {name:width$} | {few:>13} | {many:>13} |");
    }
    Ok(())
}

/// One figure for each of `MEASURES`.
fn measure(rule_count: u16) -> Result<[f64; 5]> {
    interrupt::check()?;
    let network = Network::new()?;
    let instance = Instance::new(&network.server)?;
    let text = config(&rules(rule_count));
    let (daemon, start) = timed(|| instance.start_with(&text))?;

    let resident = daemon.statistic("VmRSS")? * 1024;
    let maps = map_memory(&network.server, daemon.pid())?;

    let (set, status) = (timed_command(&instance, "set main --rate 2000/s")?, timed_command(&instance, "status")?);
    Ok([start, set, status, resident as f64 / 1e6, maps as f64 / 1e6])
}

/// The milliseconds that a command takes. `Instance::cli` polls for its end, which would round them up.
pub fn timed_command(instance: &Instance, words: &str) -> Result<f64> {
    let (output, time) = timed(|| Ok(instance.command(words).output()?))?;
    ensure!(output.status.success(), "{words}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(time)
}

/// The result of `work`, and the milliseconds that it took.
pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    Ok((work()?, start.elapsed().as_secs_f64() * 1e3))
}

/// The bytes in the maps that the program uses or the daemon holds.
pub fn map_memory(server: &Namespace, daemon: u32) -> Result<u64> {
    let mut descriptions = Vec::new();
    for id in attached(server)?.map_ids()?.unwrap_or_default() {
        let map = MapInfo::from_id(id)?.fd()?;
        let path = format!("/proc/self/fdinfo/{}", map.as_fd().as_raw_fd());
        descriptions.push(fs::read_to_string(path)?);
    }
    let held = fs::read_dir(format!("/proc/{daemon}/fdinfo"))?.flatten();
    descriptions.extend(held.filter_map(|entry| fs::read_to_string(entry.path()).ok()));
    let size = |text: &String| Some((field(text, "map_id")?, field(text, "memlock")?));
    Ok(descriptions.iter().filter_map(size).collect::<BTreeMap<_, _>>().values().sum())
}
