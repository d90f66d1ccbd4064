//! What a block list costs: per packet, to load, and to hold.

use anyhow::{Result, ensure};
use limiter_tests::{
    daemon::Daemon,
    figures::{Summary, grouped},
    instance::Instance,
    interrupt,
    network::Network,
};

use crate::{
    Options,
    control::{map_memory, megabytes, timed, timed_command},
    flood::Frames,
    packets::above_first,
    paired::Turns,
    prefixes,
    programs::{Programs, attached},
    rivals::{self, XdpFilter},
    workloads::{RANDOM, Workload, config, rule},
};

/// A limiter with a list, and a rule that the traffic does not match.
struct Host {
    daemon: Daemon,
    instance: Instance,
    network: Network,
    /// Milliseconds until it enforced.
    start: f64,
}

impl Host {
    fn new(count: u32, ipv6: bool) -> Result<Self> {
        interrupt::check()?;
        let network = Network::new()?;
        let instance = Instance::new(&network.server)?;
        prefixes::write(&instance, count, ipv6)?;
        let text = format!("block_files = '{}'\n{}", prefixes::FILE, rule("main", "match = 'udp/53'\nrate = '1000/s'"));
        let (daemon, start) = timed(|| instance.start_with(&config(&text)))?;
        Ok(Self { daemon, instance, network, start })
    }
}

fn name(count: u32, ipv6: bool) -> String {
    format!("{} {}", grouped(count.into()), if ipv6 { "IPv6" } else { "IPv4" })
}

pub fn report(options: &Options) -> Result<()> {
    println!("\nNanoseconds per packet from random sources. Under test runs: what the list adds to the limiter, and");
    println!("the limiter and xdp-filter above a bare drop. Across the veth: what the list adds to each.\n");
    println!(
        "| Prefixes | The list | limiter | xdp-filter | limiter, veth | nftables, veth | Blocked | nftables loads (s) |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|");
    for (count, ipv6) in [(10_000, false), (10_000, true), (1_000_000, false), (1_000_000, true)] {
        per_packet(options, count, ipv6)?;
    }
    Ok(())
}

pub fn report_upkeep(options: &Options) -> Result<()> {
    println!(
        "\n| Prefixes | Start (ms) | `reload` (ms) | `block` (ms) | `set` (ms) | Daemon (MB) | Its peak (MB) | Maps (MB) |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|");
    for (count, ipv6) in [(0, false), (1_000_000, false), (1_000_000, true), (10_000_000, false)] {
        upkeep(options, count, ipv6)?;
    }
    Ok(())
}

fn per_packet(options: &Options, count: u32, ipv6: bool) -> Result<()> {
    let (bare, listed) = (Host::new(0, ipv6)?, Host::new(count, ipv6)?);
    let workload = Workload::new("", String::new()).sources(RANDOM);
    let workload = if ipv6 { workload.ipv6() } else { workload };

    let mut programs = Programs::load(&options.programs()?, &workload, &listed.network.server)?;
    [&bare, &listed].iter().try_for_each(|host| programs.settle(&host.instance))?;
    let [without, with] = [&bare, &listed].map(|host| anyhow::Ok(attached(&host.network.server)?.fd()?));
    let subjects = [programs.fd("drop_everything")?, with?, without?];
    let [_, limiter] = above_first(options, |turn| programs.time(&subjects[turn], options.packets))?;
    let [_, list] = above_first(options, |turn| programs.time(&subjects[2 - turn], options.packets))?;
    let status = listed.instance.status()?;
    ensure!(status.dropped.packets > 0, "the list blocked nothing");
    let blocked = 100.0 * status.dropped.packets as f64 / (status.dropped.packets + status.passed.packets) as f64;

    let filter = XdpFilter::load(count, ipv6, &bare.instance)?;
    let mut programs = Programs::load(&rivals::without_frags(options.programs()?), &workload, &bare.network.server)?;
    let subjects = [programs.fd("drop_everything")?, filter.fd()?];
    let [_, xdp_filter] = above_first(options, |turn| programs.time(&subjects[turn], options.packets))?;

    let (empty, set) = (Network::new()?, Network::new()?);
    rivals::nftables(&empty.server, 0, ipv6)?;
    let ((), loading) = timed(|| rivals::nftables(&set.server, count, ipv6))?;
    let (mut frames, packets) = (Frames::new(RANDOM, ipv6), options.packets.div_ceil(50));
    let rounds: [_; 2] = options.alternate(|turn| match turn {
        0 => Turns::of_programs(&[&bare.network.server, &listed.network.server], &mut frames, packets),
        _ => Turns::of_networks(&[&empty, &set], &mut frames, packets),
    })?;
    let [veth, nftables] = rounds.map(|rounds| Summary::of(rounds.iter().map(|turns| turns.excess(1, 0))));
    println!(
        "| {} | {list} | {limiter} | {xdp_filter} | {veth} | {nftables} | {blocked:.2}% | {:.1} |",
        name(count, ipv6),
        loading / 1e3
    );
    Ok(())
}

fn upkeep(options: &Options, count: u32, ipv6: bool) -> Result<()> {
    let Host { daemon, instance, start, .. } = &Host::new(count, ipv6)?;
    let repeated = |rounds: u32, words: fn(u32) -> String| {
        let times = (0..rounds).map(|round| timed_command(instance, &words(round)));
        anyhow::Ok(Summary::of(times.collect::<Result<Vec<_>>>()?))
    };
    let reload = repeated(if count > 1_000_000 { 1 } else { options.few_rounds() }, |_| "reload".into())?;
    let block = repeated(options.rounds.get(), |round| format!("block 198.51.100.{}", round % 256))?;
    let set = repeated(options.rounds.get(), |round| format!("set main --rate {}/s", 2000 + round))?;
    let (resident, peak) = (megabytes(daemon, "VmRSS")?, megabytes(daemon, "VmHWM")?);
    let maps = map_memory(instance, daemon.pid())? as f64 / 1e6;
    println!(
        "| {} | {start:.0} | {reload} | {block} | {set} | {resident:.0} | {peak:.0} | {maps:.0} |",
        name(count, ipv6)
    );
    Ok(())
}
