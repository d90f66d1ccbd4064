//! The daemon's speed and size.

use std::{
    collections::BTreeMap,
    fs,
    os::fd::{AsFd, AsRawFd},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use aya::maps::MapInfo;
use limiter_tests::{daemon::Daemon, figures::Summary, instance::Instance, network::Network, process::field};

use crate::{
    Options, flood,
    workloads::{RANDOM, config, rules},
};

/// Each with its decimal places.
const MEASURES: [(&str, usize); 8] = [
    ("Start, until it enforces and `status` answers (ms)", 1),
    ("`set` (ms)", 1),
    ("`status` (ms)", 1),
    ("CPU when idle (% of a core)", 2),
    ("CPU in a flood from spoofed sources (% of a core)", 2),
    ("The daemon's resident memory (MB)", 1),
    ("The same, after the flood (MB)", 1),
    ("The maps' memory (MB)", 1),
];

pub fn report(options: &Options) -> Result<()> {
    println!("\n| The daemon | 1 rule | 1,000 rules |\n|---|--:|--:|");
    let columns: [_; 2] = options.alternate(|turn| measure(options, [1, 1000][turn]))?;
    for (row, (name, places)) in MEASURES.into_iter().enumerate() {
        let [few, many] = columns.each_ref().map(|rounds| Summary::of(rounds.iter().map(|round| round[row])));
        println!("| {name} | {few:.places$} | {many:.places$} |");
    }
    Ok(())
}

fn measure(options: &Options, rule_count: u16) -> Result<[f64; MEASURES.len()]> {
    let network = Network::new()?;
    let instance = Instance::new(&network.server)?;
    let text = config(&rules(rule_count));
    let (daemon, start) = timed(|| instance.start_with(&text))?;
    let (resident, maps) = (megabytes(&daemon, "VmRSS")?, map_memory(&instance, daemon.pid())? as f64 / 1e6);

    let idle = cpu_share(&daemon)?;
    let busy = flood::during(options, &network.server, RANDOM, || cpu_share(&daemon))?;
    let flooded = megabytes(&daemon, "VmRSS")?;

    let (set, status) = (timed_command(&instance, "set main --rate 2000/s")?, timed_command(&instance, "status")?);
    Ok([start, set, status, idle, busy, resident, flooded, maps])
}

/// The percentage of a core that the daemon uses in the next second, which holds a turn of its regular work.
pub fn cpu_share(daemon: &Daemon) -> Result<f64> {
    let (before, start) = (daemon.cpu_time()?, Instant::now());
    thread::sleep(Duration::from_secs(1));
    Ok(100.0 * (daemon.cpu_time()? - before).div_duration_f64(start.elapsed()))
}

/// One of the sizes in the daemon's `/proc/PID/status`.
pub fn megabytes(daemon: &Daemon, name: &str) -> Result<f64> {
    Ok(daemon.statistic(name)? as f64 * 1024e-6)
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
pub fn map_memory(instance: &Instance, daemon: u32) -> Result<u64> {
    let mut descriptions = Vec::new();
    for id in instance.pipeline()?.context("no program is in force")?.map_ids()?.unwrap_or_default() {
        let map = MapInfo::from_id(id)?.fd()?;
        let path = format!("/proc/self/fdinfo/{}", map.as_fd().as_raw_fd());
        descriptions.push(fs::read_to_string(path)?);
    }
    let held = fs::read_dir(format!("/proc/{daemon}/fdinfo"))?.flatten();
    descriptions.extend(held.filter_map(|entry| fs::read_to_string(entry.path()).ok()));
    let size = |text: &String| Some((field(text, "map_id")?, field(text, "memlock")?));
    Ok(descriptions.iter().filter_map(size).collect::<BTreeMap<_, _>>().values().sum())
}
