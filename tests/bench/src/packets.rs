//! The cost per packet.

use anyhow::{Result, ensure};
use limiter_tests::{
    figures::{Summary, ratio},
    instance::Instance,
    interrupt,
    network::Network,
    tcp,
};

use crate::{
    Options, prefixes,
    programs::{Programs, attached},
    workloads::{PORT, Workload, config},
};

/// Prints a row for each workload that can be measured, and fails at the end if any cannot.
pub fn report(workloads: &[Workload], options: &Options) -> Result<Vec<Row>> {
    let object = options.programs()?;
    let names = workloads.iter().map(|workload| workload.name().len());
    let width = names.fold("Workload".len(), usize::max);
    println!("\nNanoseconds per packet above a program that drops everything, under test runs.\n");
    println!("| {:width$} |       limiter |      textbook |  Ratio | Passed |", "Workload");
    println!("|-{:-<width$}-|--------------:|--------------:|-------:|-------:|", "");
    let (mut rows, mut failures) = (Vec::new(), Vec::new());
    for workload in workloads {
        let measured = measure(workload, &object, options);
        interrupt::check()?;
        match measured {
            Ok(row) => {
                println!(
                    "| {:width$} | {:>13} | {:>13} | {:>6} | {:>5.1}% |",
                    workload.name(),
                    row.limiter.to_string(),
                    row.textbook.to_string(),
                    row.ratio(),
                    row.passed * 100.0,
                );
                rows.push(row);
            }
            Err(error) => failures.push(format!("{}: {error:#}", workload.name())),
        }
    }
    ensure!(failures.is_empty(), "some workloads could not be measured\n{}", failures.join("\n"));
    Ok(rows)
}

pub struct Row {
    pub workload: Workload,
    pub limiter: Summary,
    pub textbook: Summary,
    /// The share of the packets that the limiter passed.
    passed: f64,
}

impl Row {
    pub fn ratio(&self) -> String {
        ratio(self.textbook, self.limiter)
    }
}

fn measure(workload: &Workload, object: &[u8], options: &Options) -> Result<Row> {
    let network = Network::new()?;
    let instance = Instance::new(&network.server)?;
    prefixes::write(&instance, workload.listed, workload.ipv6)?;
    // With this, a listener gives cookies although its queue is empty.
    network.server.set("ipv4/tcp_syncookies", "2")?;
    let _listener = tcp::listen(&network.server, PORT, 8)?;
    let _daemon = instance.start_with(&config(&workload.rules))?;
    let mut programs = Programs::load(object, workload, &network.server)?;
    let subjects = [programs.fd("drop_everything")?, attached(&network.server)?.fd()?, programs.fd("textbook")?];

    programs.settle(&instance)?;
    let [_, limiter, textbook] = above_first(options, |turn| programs.time(&subjects[turn], options.packets))?;

    let status = instance.status()?;
    let counted = status.passed.packets + status.dropped.packets;
    let sent = u64::from(options.rounds.get() + 1) * workload.cpus as u64 * u64::from(options.packets);
    ensure!(counted >= sent, "the limiter counted {counted} of the {sent} packets that it was given");
    Ok(Row { workload: workload.clone(), limiter, textbook, passed: status.passed.packets as f64 / counted as f64 })
}

/// Times `N` subjects in rounds, and gives by how much each exceeds the first.
pub fn above_first<const N: usize>(
    options: &Options,
    mut time: impl FnMut(usize) -> Result<f64>,
) -> Result<[Summary; N]> {
    // These only fill the tables.
    (0..N).try_for_each(|turn| time(turn).map(drop))?;
    let rounds: [_; N] = options.alternate(time)?;
    Ok(rounds.each_ref().map(|times| Summary::of(times.iter().zip(&rounds[0]).map(|(time, first)| time - first))))
}
