//! How soon a ban starts, and what a flood costs the daemon.

use std::{
    net::Ipv4Addr,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use limiter_tests::{
    daemon::Daemon,
    figures::{Summary, grouped},
    instance::Instance,
    interrupt,
    network::Network,
    packet::Packet,
};

use crate::{
    Options,
    control::{cpu_share, megabytes, timed_command},
    flood, prefixes,
    programs::Judge,
    workloads::{PORT, RANDOM, config, rule},
};

/// Refusals that earn a ban.
const AFTER: u32 = 10;
/// For how many seconds the daemon's CPU time is watched.
const WATCHED: usize = 3;
/// The size of the list that is reloaded, and the most sources that are banned meanwhile.
const RELOADED: u32 = 10_000_000;
const MOST_OFFENDERS: u32 = 1000;
/// No wait lasts longer.
const LONGEST: Duration = Duration::from_secs(60);

pub fn report(options: &Options) -> Result<()> {
    println!("\nA full total that bans, so that every packet counts against its source.\n");
    println!(
        "| Other traffic | Threshold to ban (ms) | Slowest (ms) | Daemon's CPU (%) | Busiest second | Afterwards | Bans | Daemon (MB) |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|");
    let floods =
        [("None", 0), ("Spoofed sources, at full speed", RANDOM), ("100,000 offenders, at full speed", 100_000)];
    floods.into_iter().try_for_each(|(name, sources)| measure(options, name, sources))
}

/// Times `status` and new bans, in turn, for as long as a large list is being reloaded.
pub fn report_reload(_: &Options) -> Result<()> {
    let network = Network::new()?;
    let instance = Instance::new(&network.server)?;
    prefixes::write(&instance, RELOADED, false)?;
    let (_daemon, judge) = start(&network, &instance, &format!("block_files = '{}'\n", prefixes::FILE))?;
    let (mut statuses, mut delays) = (Vec::new(), Vec::new());
    thread::scope(|scope| {
        let reload = scope.spawn(|| timed_command(&instance, "reload"));
        for source in (1..=MOST_OFFENDERS).map(offender).take_while(|_| !reload.is_finished()) {
            // A source that the list blocks would look banned at once.
            if judge.passes(&Packet::udp(source, PORT + 1).bytes())? {
                delays.push(delay(&judge, source)?);
                statuses.push(timed_command(&instance, "status")?);
            }
        }
        reload.join().expect("it does not panic")
    })?;
    println!("\n| During a reload of {} prefixes | Median (ms) | Slowest (ms) |", grouped(RELOADED.into()));
    println!("|---|--:|--:|");
    for (name, times) in [("`status`", statuses), ("Threshold to ban", delays)] {
        let slowest = times.iter().copied().fold(0.0, f64::max);
        println!("| {name} | {} | {slowest:.1} |", Summary::of(times));
    }
    Ok(())
}

/// Starts a daemon with `settings` and a total that bans, and fills that total.
fn start(network: &Network, instance: &Instance, settings: &str) -> Result<(Daemon, Judge)> {
    let keys = format!("match = 'udp/{PORT}'\nper = 'total'\nrate = '1/day'\nban = {{ after = {AFTER}, for = '1h' }}");
    let daemon = instance.start_with(&config(&format!("{settings}{}", rule("main", &keys))))?;
    let judge = Judge::new(&network.server)?;
    ensure!(judge.passes(&Packet::udp(offender(0), PORT).bytes())?, "the first packet was refused");
    Ok((daemon, judge))
}

fn measure(options: &Options, name: &str, sources: u32) -> Result<()> {
    let network = Network::new()?;
    let instance = Instance::new(&network.server)?;
    let (daemon, judge) = start(&network, &instance, "")?;
    let seconds = || (0..WATCHED).map(|_| cpu_share(&daemon)).collect::<Result<Vec<_>>>();
    let watch = || {
        thread::scope(|scope| {
            let busy = scope.spawn(seconds);
            let delays = (1..=options.rounds.get()).map(|round| delay(&judge, offender(round)));
            Ok((delays.collect::<Result<Vec<_>>>()?, busy.join().expect("it does not panic")?))
        })
    };
    let (delays, busy) = if sources == 0 { watch()? } else { flood::during(options, &network.server, sources, watch)? };

    // The daemon sums up a flood in the second after it.
    thread::sleep(Duration::from_secs(2));
    let (idle, bans) = (Summary::of(seconds()?), grouped(instance.status()?.lists.bans));
    let [slowest, busiest] = [&delays, &busy].map(|figures| figures.iter().copied().fold(0.0, f64::max));
    let (delay, busy, resident) = (Summary::of(delays), Summary::of(busy), megabytes(&daemon, "VmRSS")?);
    println!("| {name} | {delay} | {slowest:.1} | {busy:.2} | {busiest:.2} | {idle:.2} | {bans} | {resident:.0} |");
    Ok(())
}

fn offender(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(0x6440_0000 + number)
}

/// The milliseconds from the packet that reaches the threshold until its source is refused on another port.
fn delay(judge: &Judge, source: Ipv4Addr) -> Result<f64> {
    interrupt::check()?;
    // Apart, so that one measurement does not fall in the pause that the daemon takes after the last.
    thread::sleep(Duration::from_millis(100));
    let (offence, probe) = (Packet::udp(source, PORT).bytes(), Packet::udp(source, PORT + 1).bytes());
    (1..AFTER).try_for_each(|_| judge.passes(&offence).map(drop))?;
    let start = Instant::now();
    // As a real offender does, it keeps sending.
    while judge.passes(&offence)? || judge.passes(&probe)? {
        ensure!(start.elapsed() < LONGEST, "{source} was never banned");
        thread::sleep(Duration::from_micros(100));
    }
    Ok(start.elapsed().as_secs_f64() * 1e3)
}
