//! How soon a ban starts, and what a flood costs the daemon.

use std::{
    net::Ipv4Addr,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use limiter_tests::{
    figures::{Summary, grouped},
    instance::Instance,
    interrupt,
    network::Network,
    packet::Packet,
};

use crate::{
    Options,
    programs::{Judge, Programs, attached},
    workloads::{PORT, RANDOM, Workload, config, rule},
};

/// Refusals that earn a ban.
const AFTER: u32 = 10;
/// For how long the daemon's CPU time is watched.
const WATCHED: Duration = Duration::from_secs(3);
/// No flood or wait lasts longer.
const LONGEST: Duration = Duration::from_secs(60);

pub fn report(options: &Options) -> Result<()> {
    println!("\nA full total that bans, so that every packet counts against its source.\n");
    println!(
        "| Other traffic | Threshold to ban (ms) | Slowest (ms) | Daemon's CPU | Afterwards | Bans | Daemon (MB) |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|");
    let floods =
        [("None", 0), ("Forged sources, at full speed", RANDOM), ("100,000 offenders, at full speed", 100_000)];
    floods.into_iter().try_for_each(|(name, sources)| measure(options, name, sources))
}

fn measure(options: &Options, name: &str, sources: u32) -> Result<()> {
    let network = Network::new()?;
    let instance = Instance::new(&network.server)?;
    let keys = format!("match = 'udp/{PORT}'\nper = 'total'\nrate = '1/day'\nban = {{ after = {AFTER}, for = '1h' }}");
    let daemon = instance.start_with(&config(&rule("main", &keys)))?;
    let judge = Judge::new(&network.server)?;
    ensure!(judge.passes(&Packet::udp(offender(0), PORT).bytes())?, "the first packet was refused");
    let cpu_share = || {
        let before = daemon.cpu_time()?;
        thread::sleep(WATCHED);
        anyhow::Ok(100.0 * (daemon.cpu_time()? - before).div_duration_f64(WATCHED))
    };

    let workload = Workload::new("", String::new()).sources(sources);
    let mut programs = Programs::load(&options.programs()?, &workload, &network.server)?;
    let (limiter, done, start) = (attached(&network.server)?.fd()?, AtomicBool::new(sources == 0), Instant::now());
    let (delays, busy) = thread::scope(|scope| {
        let flood = scope.spawn(|| {
            while !done.load(Ordering::Relaxed) && start.elapsed() < LONGEST {
                programs.time(&limiter, options.packets)?;
            }
            anyhow::Ok(())
        });
        let busy = scope.spawn(cpu_share);
        let delays: Result<Vec<_>> = (1..=options.rounds.get()).map(|round| delay(&judge, offender(round))).collect();
        let busy = busy.join().expect("it does not panic");
        done.store(true, Ordering::Relaxed);
        flood.join().expect("it does not panic")?;
        anyhow::Ok((delays?, busy?))
    })?;

    // The daemon sums up a flood in the second after it.
    thread::sleep(Duration::from_secs(2));
    let (idle, bans) = (cpu_share()?, grouped(instance.status()?.lists.bans));
    let (slowest, resident) = (delays.iter().copied().fold(0.0, f64::max), daemon.statistic("VmRSS")? as f64 * 1024e-6);
    println!("| {name} | {} | {slowest:.1} | {busy:.2}% | {idle:.3}% | {bans} | {resident:.0} |", Summary::of(delays));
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
