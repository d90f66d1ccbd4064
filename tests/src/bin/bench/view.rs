//! The speed of `replay`, and of `status` and a scrape in a flood.

use std::{
    fs,
    net::Ipv4Addr,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use limiter_tests::{
    figures::Summary,
    instance::{CONFIG, Instance},
    interrupt,
    network::{DEVICE, Network},
    packet::Packet,
    page,
    pcap::{ETHERNET, Pcap},
    traffic::Wire,
};

use crate::{
    Options,
    control::{timed, timed_command},
};

const REPLAYED: u32 = 4_000_000;
/// Ends the flood, should the measurement hang.
const MOST_SENT: u32 = 100_000_000;
const PORT: u16 = 10_000;

pub fn report(options: &Options) -> Result<()> {
    println!("\n| The operator's view | |\n|---|--:|");
    let network = Network::new()?;
    let instance = Instance::new(&network.server)?;
    let row = |name: &str, measure: &dyn Fn() -> Result<f64>| {
        let rounds = (0..options.rounds.get()).map(|_| interrupt::check().and_then(|()| measure()));
        println!("| {name} | {} |", Summary::of(rounds.collect::<Result<Vec<_>>>()?));
        anyhow::Ok(())
    };

    instance.write(CONFIG, &config(1))?;
    for (name, sources) in [("1,024", 1024), ("2 million", 2_000_000)] {
        let (mut file, mut frame) = (Pcap::new(ETHERNET, 128), frame());
        for n in 0..REPLAYED {
            forge(&mut frame, sources);
            file.add(Duration::from_nanos(u64::from(n) * 500), &frame);
        }
        fs::write(instance.folder().join("flood.pcap"), file.bytes)?;
        let replay = || timed_command(&instance, &format!("replay flood.pcap --config {CONFIG}"));
        row(&format!("`replay`, {name} sources (million packets/s)"), &|| Ok(f64::from(REPLAYED) / 1e3 / replay()?))?;
    }

    let _daemon = instance.start_with(&config(1000))?;
    let (wire, done) = (Wire::out_of(&network.client, DEVICE)?, AtomicBool::new(false));
    thread::scope(|scope| {
        let flood = scope.spawn(|| {
            let mut frame = frame();
            (0..MOST_SENT).take_while(|_| !done.load(Ordering::Relaxed)).try_for_each(|_| {
                forge(&mut frame, 16);
                wire.send(&frame, 1)
            })
        });
        let scrape = || {
            let ((code, _), time) = timed(|| page::get(&network.server, 9640, "/metrics"))?;
            ensure!(code == 200, "the scrape failed with {code}");
            Ok(time)
        };
        let measured = row("`status`, 1,000 rules, in a flood (ms)", &|| timed_command(&instance, "status"))
            .and_then(|()| row("A scrape, 1,000 rules, in a flood (ms)", &scrape));
        done.store(true, Ordering::Relaxed);
        measured.and(flood.join().expect("the flood does not panic"))
    })
}

fn config(rules: u16) -> String {
    let rule = |n| format!("[[rule]]\nname = 'r{n}'\nmatch = 'udp/{}'\nrate = '1000/s'\n", PORT + n);
    format!("interfaces = '{DEVICE}'\nmetrics = '127.0.0.1:9640'\n{}", String::from_iter((0..rules).map(rule)))
}

fn frame() -> Vec<u8> {
    Packet::udp(Ipv4Addr::UNSPECIFIED, PORT).bytes()
}

fn forge(frame: &mut [u8], sources: u32) {
    frame[26..30].copy_from_slice(&(0x6440_0000 + fastrand::u32(..sources)).to_be_bytes());
}
