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
    svg::{ACCENT, Anchor, MUTED, Svg},
    workloads::{PORT, config, rule},
};

const ALGORITHMS: [&str; 4] = ["token-bucket", "sliding-window", "fixed-window", "leaky-bucket"];
const RATE: &str = "10/s";
const SECONDS: u32 = 7;

/// The drawing's measures, in pixels.
const LEFT: f64 = 140.0;
const SECOND: f64 = 90.0;
const TOP: f64 = 62.0;
const ROW: f64 = 46.0;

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

fn tick(svg: &mut Svg, x: f64, foot: f64, passed: bool) {
    let (colour, length) = if passed { (ACCENT, 28.0) } else { (MUTED, 11.0) };
    svg.rectangle(x - 0.75, foot - length, 1.5, length, colour);
}

pub fn draw() -> Result<String> {
    let rows = run()?;
    let x = |time: f64| LEFT + time * SECOND;
    let (right, bottom) = (x(SECONDS.into()), TOP + ROW * rows.len() as f64);
    let mut svg = Svg::new(right + 110.0, bottom + 34.0);
    svg.text(14.0, 32.0, Anchor::Start, &format!("The same packets under a limit of {RATE}"));
    for (at, passed, words) in [(x(4.0), true, "passed"), (x(5.0), false, "dropped")] {
        tick(&mut svg, at, 36.0, passed);
        svg.text(at + 8.0, 32.0, Anchor::Start, words);
    }
    svg.text(right + 60.0, 32.0, Anchor::Middle, "most passed");
    svg.text(right + 60.0, 48.0, Anchor::Middle, "in any 1 s");
    for second in 0..=SECONDS {
        svg.gridline(x(second.into()), TOP, bottom, &format!("{second} s"));
    }
    for (number, (name, row)) in (1..).zip(ALGORITHMS.iter().zip(&rows)) {
        let foot = TOP + ROW * f64::from(number) - 6.0;
        svg.text(14.0, foot - 9.0, Anchor::Start, name);
        row.iter().for_each(|&(time, passed)| tick(&mut svg, x(time), foot, passed));
        svg.text(right + 60.0, foot - 9.0, Anchor::Middle, &busiest_second(row).to_string());
    }
    Ok(svg.finish())
}
