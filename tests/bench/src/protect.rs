//! Real clients under each shape of flood, with `limiter protect` and with no limiter, and what it costs when idle.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use anyhow::Result;
use limiter_tests::{
    attacks::{Attack, Shape},
    figures::grouped,
    process::Signal,
    site::Site,
};
use strum::VariantArray;

use crate::Options;

const LEARNING: Duration = Duration::from_secs(10);
const MEASURED: Duration = Duration::from_secs(2);
const RATE: f64 = 40_000.0;

pub fn report(options: &Options) -> Result<()> {
    println!("\nFloods from seed {}, counted from 3 s after each begins.\n", options.seed);
    println!("| Flood | A second | Stopped | Answered | Without |\n|---|--:|--:|--:|--:|");
    let idle = AtomicU64::new(0);
    Site::run(|site| {
        let daemon = site.limiter.protect()?;
        let before = daemon.cpu_time()?;
        site.measure(LEARNING, &idle)?;
        let cpu = (daemon.cpu_time()? - before).div_duration_f64(LEARNING);
        site.crowd.store(10, Ordering::Relaxed);
        let crowd = site.measure(2 * MEASURED, &idle)?;
        site.crowd.store(1, Ordering::Relaxed);
        daemon.stop(Signal::TERM)?;
        let (state, mut attacks) = (site.limiter.store().join("protect/state.json"), Vec::new());
        let baseline = std::fs::read(&state)?;

        for &shape in Shape::VARIANTS {
            let attack = Attack::new(shape, options.seed, RATE, 100_000);
            let time = if shape == Shape::Pulsing { 3 * MEASURED } else { MEASURED };
            // Each flood meets a daemon that knows those ten seconds, and no earlier flood.
            std::fs::write(&state, &baseline)?;
            let daemon = site.limiter.protect()?;
            let with = site.withstand(&attack, time)?;
            attacks.extend(site.limiter.attacks()?.iter().map(|attack| format!("{shape:?}: {}", attack["summary"])));
            daemon.stop(Signal::TERM)?;
            let without = site.under(&attack, |sent| site.measure(time, sent))?;
            let [stopped, answered, without] =
                [with.dropped_share(), with.answered_share(), without.answered_share()].map(|share| 100.0 * share);
            println!(
                "| {shape:?} | {} | {stopped:.1}% | {answered:.1}% | {without:.1}% |",
                grouped(attack.rate as u64)
            );
            site.measure(Duration::from_secs(1), &idle)?;
        }
        println!("\n{}", attacks.join("\n"));
        println!(
            "\nA tenfold crowd had {} packets dropped. Before it, the daemon took {:.2}% of a core.",
            crowd.dropped,
            100.0 * cpu
        );
        Ok(())
    })
}
