//! Draws what each algorithm admits from the same traffic, in real time, by asking the loaded program.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use limiter_tests::{
    instance::Instance,
    network::{CLIENT_V4, Network},
    packet::Packet,
};

use crate::{
    programs::Judge,
    workloads::{PORT, config, rule},
};

const ALGORITHMS: [&str; 4] = ["token-bucket", "sliding-window", "fixed-window", "leaky-bucket"];
const RATE: &str = "10/s";
const SECONDS: u32 = 7;

/// The drawing's measures, in pixels.
const LEFT: f64 = 140.0;
const SECOND: f64 = 90.0;
const TOP: usize = 62;
const ROW: usize = 46;
const PASSED: &str = "#0b62c4";
const DROPPED: &str = "#b5b5b5";

/// In milliseconds: one packet, a burst across the end of its second, a pause, and steady overload.
fn arrivals() -> impl Iterator<Item = u64> {
    [0].into_iter().chain((610..1400).step_by(25)).chain((3000..7000).step_by(36))
}

/// A packet's time in seconds, and whether it passed.
type Verdict = (f64, bool);

fn run() -> Result<[Vec<Verdict>; 4]> {
    let network = Network::new()?;
    let instance = Instance::new(&network.server)?;
    let limit = |(port, name)| rule(name, &format!("match = 'udp/{port}'\nrate = '{RATE}'\nalgorithm = '{name}'"));
    let _daemon = instance.start_with(&config(&(PORT..).zip(ALGORITHMS).map(limit).collect::<String>()))?;
    let judge = Judge::new(&network.server)?;
    let (mut rows, start) = (<[Vec<Verdict>; 4]>::default(), Instant::now());
    for arrival in arrivals() {
        thread::sleep(Duration::from_millis(arrival).saturating_sub(start.elapsed()));
        for (port, row) in (PORT..).zip(&mut rows) {
            row.push((start.elapsed().as_secs_f64(), judge.passes(&Packet::udp(CLIENT_V4, port).bytes())?));
        }
    }
    Ok(rows)
}

fn busiest_second(row: &[Verdict]) -> usize {
    let from = |start: f64| row.iter().filter(|(time, passed)| *passed && (start..start + 1.0).contains(time)).count();
    row.iter().map(|&(time, _)| from(time)).max().unwrap_or(0)
}

pub fn draw() -> Result<()> {
    let rows = run()?;
    let x = |time: f64| LEFT + time * SECOND;
    let (right, bottom) = (x(SECONDS.into()), TOP + ROW * rows.len());
    let (width, height) = (right + 110.0, bottom + 34);
    let text = |x: f64, y: usize, anchor: &str, words: &str| {
        println!(r#"<text x="{x:.0}" y="{y}" text-anchor="{anchor}">{words}</text>"#);
    };
    let tick = |x: f64, foot: usize, passed: bool| {
        let (colour, length) = if passed { (PASSED, 28) } else { (DROPPED, 11) };
        println!(r#"<rect x="{:.1}" y="{}" width="1.5" height="{length}" fill="{colour}"/>"#, x - 0.75, foot - length);
    };
    println!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13">"#
    );
    println!(r#"<rect width="{width}" height="{height}" fill="white"/>"#);
    text(14.0, 32, "start", &format!("The same packets under a limit of {RATE}"));
    for (at, passed, words) in [(x(4.0), true, "passed"), (x(5.0), false, "dropped")] {
        tick(at, 36, passed);
        text(at + 8.0, 32, "start", words);
    }
    text(right + 60.0, 32, "middle", "most passed");
    text(right + 60.0, 48, "middle", "in any 1 s");
    for second in 0..=SECONDS {
        let at = x(second.into());
        println!(r##"<rect x="{at}" y="{TOP}" width="1" height="{}" fill="#e6e6e6"/>"##, bottom - TOP + 4);
        text(at, bottom + 20, "middle", &format!("{second} s"));
    }
    for (number, (name, row)) in (1..).zip(ALGORITHMS.iter().zip(&rows)) {
        let foot = TOP + ROW * number - 6;
        text(14.0, foot - 9, "start", name);
        row.iter().for_each(|&(time, passed)| tick(x(time), foot, passed));
        text(right + 60.0, foot - 9, "middle", &busiest_second(row).to_string());
    }
    println!("</svg>");
    Ok(())
}
