//! The cost per packet.

use anyhow::{Result, ensure};
use limiter_tests::{figures::Summary, instance::Instance, interrupt, network::Network};

use crate::{
    Options, prefixes,
    programs::{Programs, attached},
    workloads::{Workload, config},
};

/// Prints a row for each workload that can be measured, and fails at the end if any cannot.
pub fn report(workloads: &[Workload], options: &Options) -> Result<()> {
    let object = options.programs()?;
    let names = workloads.iter().map(|workload| workload.name().len());
    let width = names.fold("Workload".len(), usize::max);
    println!("\nNanoseconds per packet above a program that drops everything, under test runs.\n");
    println!("| {:width$} |       limiter |      textbook |  Ratio | Passed |", "Workload");
    println!("|-{:-<width$}-|--------------:|--------------:|-------:|-------:|", "");
    let mut failures = Vec::new();
    for workload in workloads {
        let measured = measure(workload, &object, options);
        interrupt::check()?;
        match measured {
            Ok(Row { limiter, textbook, passed }) => println!(
                "| {:width$} | {:>13} | {:>13} | {:>6} | {:>5.1}% |",
                workload.name(),
                limiter.to_string(),
                textbook.to_string(),
                ratio(textbook, limiter),
                passed * 100.0,
            ),
            Err(error) => failures.push(format!("{}: {error:#}", workload.name())),
        }
    }
    ensure!(failures.is_empty(), "some workloads could not be measured\n{}", failures.join("\n"));
    Ok(())
}

/// A cost that cannot be told from nothing gives no ratio.
fn ratio(textbook: Summary, limiter: Summary) -> String {
    match [textbook, limiter].iter().all(|cost| cost.median > cost.spread) {
        true => format!("{:.1}x", textbook.median / limiter.median),
        false => "-".to_owned(),
    }
}

struct Row {
    limiter: Summary,
    textbook: Summary,
    /// The share of the packets that the limiter passed.
    passed: f64,
}

fn measure(workload: &Workload, object: &[u8], options: &Options) -> Result<Row> {
    let network = Network::new()?;
    let instance = Instance::new(&network.server)?;
    prefixes::write(&instance, workload.listed, workload.ipv6)?;
    let _daemon = instance.start_with(&config(&workload.rules))?;
    let mut programs = Programs::load(object, workload, &network.server)?;
    let subjects = [programs.fd("drop_everything")?, attached(&network.server)?.fd()?, programs.fd("textbook")?];

    let [_, limiter, textbook] = above_first(options, |turn| programs.time(&subjects[turn], options.packets))?;

    let status = instance.status()?;
    let counted = status.passed.packets + status.dropped.packets;
    let sent = u64::from(options.rounds.get() + 1) * workload.cpus as u64 * u64::from(options.packets);
    ensure!(counted >= sent, "the limiter counted {counted} of the {sent} packets that it was given");
    Ok(Row { limiter, textbook, passed: status.passed.packets as f64 / counted as f64 })
}

/// Times `N` subjects in rounds, and gives by how much each exceeds the first.
pub fn above_first<const N: usize>(
    options: &Options,
    mut time: impl FnMut(usize) -> Result<f64>,
) -> Result<[Summary; N]> {
    let mut rounds = Vec::new();
    for round in 0..=options.rounds.get() as usize {
        let mut times = [0.0; N];
        // The order rotates, so that no subject always inherits the same one's caches.
        for turn in (round..round + N).map(|turn| turn % N) {
            interrupt::check()?;
            times[turn] = time(turn)?;
        }
        rounds.push(times);
    }
    // The first round only fills the tables.
    Ok(std::array::from_fn(|turn| Summary::of(rounds[1..].iter().map(|times| times[turn] - times[0]))))
}
