//! The speed of `replay`, and of `status` and a scrape in a flood.

use std::{fs, time::Duration};

use anyhow::{Result, ensure};
use limiter_tests::{
    figures::Summary,
    instance::{CONFIG, Instance},
    interrupt,
    network::{DEVICE, Network},
    page,
    pcap::{ETHERNET, Pcap},
    traffic::Wire,
};

use crate::{
    Options,
    control::{timed, timed_command},
    flood::{self, Frames},
    workloads::{config, rules},
};

/// The capture file, in the instance's folder.
pub const CAPTURE: &str = "flood.pcap";
const REPLAYED: u32 = 4_000_000;

pub fn report(options: &Options) -> Result<()> {
    println!("\n| The operator's view | |\n|---|--:|");
    let network = Network::new()?;
    let instance = Instance::new(&network.server)?;
    let row = |name: &str, measure: &dyn Fn() -> Result<f64>| {
        let rounds = (0..options.rounds.get()).map(|_| interrupt::check().and_then(|()| measure()));
        println!("| {name} | {} |", Summary::of(rounds.collect::<Result<Vec<_>>>()?));
        anyhow::Ok(())
    };

    instance.write(CONFIG, &config(&rules(1)))?;
    for (name, sources) in [("1,024", 1024), ("2 million", 2_000_000)] {
        write_capture(&instance, REPLAYED, sources)?;
        let replay = || timed_command(&instance, &format!("replay {CAPTURE} --config {CONFIG}"));
        row(&format!("`replay`, {name} sources (million packets/s)"), &|| Ok(f64::from(REPLAYED) / 1e3 / replay()?))?;
    }

    let _daemon = instance.start_with(&config(&format!("metrics = '127.0.0.1:9640'\n{}", rules(1000))))?;
    let (wire, mut frames) = (Wire::out_of(&network.client, DEVICE)?, Frames::new(16, false));
    let scrape = || {
        let ((code, _), time) = timed(|| page::get(&network.server, 9640, "/metrics"))?;
        ensure!(code == 200, "the scrape failed with {code}");
        Ok(time)
    };
    let measure = || {
        row("`status`, 1,000 rules, in a flood (ms)", &|| timed_command(&instance, "status"))?;
        row("A scrape, 1,000 rules, in a flood (ms)", &scrape)
    };
    flood::beside(|| wire.send(frames.any(), 1), measure)
}

/// Two million packets a second.
pub fn write_capture(instance: &Instance, packets: u32, sources: u32) -> Result<()> {
    let (mut file, mut frames) = (Pcap::new(ETHERNET, 128), Frames::new(sources, false));
    (0..packets).for_each(|number| file.add(Duration::from_nanos(500) * number, frames.any()));
    Ok(fs::write(instance.folder().join(CAPTURE), file.bytes)?)
}
