//! What real TCP traffic pays for a recipe.

use anyhow::{Context, Result};
use limiter_tests::{
    figures::Summary,
    instance::Instance,
    network::Network,
    packet::SERVER_V4,
    process::{Process, run, wait_for},
    recipes::Recipe,
};
use serde_json::Value;

use crate::{Options, breakers::connections_per_second, workloads::config};

type Load = fn(&Network, u16) -> Result<f64>;
const LOADS: [(&str, Load); 2] = [("iperf3 (Mbit/s)", iperf3), ("Short connections a second", connections_per_second)];

pub fn report(options: &Options) -> Result<()> {
    println!("\nOne client across a veth, under the HTTPS recipe with its rates raised to admit it.\n");
    println!("| Load | A program that passes everything | The recipe | Kept (%) |\n|---|--:|--:|--:|");
    let recipe = Recipe::Https.rules()?.replace("\"20/s\"", "\"50k/s\"").replace("\"5000/s\"", "\"50k/s\"");
    let rules = [String::new(), recipe.replace("burst = 100\n", "")];
    for (name, load) in LOADS {
        let [without, with] = options.alternate(|turn| {
            let network = Network::new()?;
            let instance = Instance::new(&network.server)?;
            let _daemon = instance.start_specialised(&config(&rules[turn]))?;
            load(&network, Recipe::Https.port())
        })?;
        let kept = Summary::of(with.iter().zip(&without).map(|(with, without)| 100.0 * with / without));
        println!("| {name} | {:.0} | {:.0} | {kept:.0} |", Summary::of(without), Summary::of(with));
    }
    Ok(())
}

fn iperf3(network: &Network, port: u16) -> Result<f64> {
    let port = format!("--port={port}");
    let server = Process::spawn(network.server.command("iperf3").args(["--server", "--forceflush", &port]))?;
    wait_for("iperf3 to listen", || Ok(server.stdout()?.contains("listening").then_some(())))?;
    let words = ["--json", "--time=1", &port, &format!("--client={SERVER_V4}")];
    let report: Value = serde_json::from_str(&run(network.client.command("iperf3").args(words))?.success()?)?;
    Ok(report["end"]["sum_received"]["bits_per_second"].as_f64().context("iperf3 gave no rate")? / 1e6)
}
