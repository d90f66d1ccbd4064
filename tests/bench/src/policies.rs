//! The cost per packet of the policies that people run, by the number of sources.

use anyhow::Result;
use limiter_tests::{
    instance::Instance,
    network::Network,
    process::{Process, wait_for},
    recipes::Recipe,
};

use crate::{
    Options,
    packets::above_first,
    prefixes,
    programs::{Programs, attached},
    workloads::{SPOOFED, Workload, config, rule, stacked, standard_with, udp},
};

pub const NAME: &str = "policies";
const SOURCES: [u32; 4] = [1, 1024, 65_536, SPOOFED];
/// A store that is away changes nothing for a packet.
const FLEET: &str = "[fleet]\nurl = 'redis://127.0.0.1'";
const BAN: &str = "ban = { after = 1000000000 }";
const WATCHED: &str = "The same, with `top` running";

pub fn all() -> Result<Vec<Workload>> {
    let row = Workload::new;
    let drop = |keys: &str| udp(&format!("rate = '0/s'\n{keys}"));
    let per_port = rule("main", "match = 'udp/9000-9999'\nrate = '1000/s'\nburst = 100\nper = 'port'");
    let mut all = vec![
        row("One token bucket", standard_with("")),
        row(WATCHED, standard_with("")),
        row("The same, with `[protect]`", standard_with("") + "[protect]\nthreshold = '1G/s'"),
        row("The same, with a block and bans", "block = '203.0.113.9'\n".to_owned() + &standard_with(BAN)),
        row("Plain drop by source port", drop("source_port = '19,53,123,389,1900,11211,30000-65535'")),
        row("Plain drop by payload", drop("payload = 'ff ff ff ff 54'")),
        row("Per subnet", standard_with("per = 'subnet'")),
        row("Per destination", standard_with("per = 'destination'")),
        row("Per port", per_port).ports(1000),
        row("Warm-up", standard_with("warmup = '10s'")),
        row("Observe", standard_with("action = 'observe'")),
        row("Fleet, per source", standard_with("scope = 'fleet'") + FLEET),
        row("Fixed window", udp("rate = '1000/s'\nalgorithm = 'fixed-window'")),
        row("Sliding window", udp("rate = '1000/s'\nalgorithm = 'sliding-window'")),
        row("Fair total", udp("rate = '200k/s'\nper = 'total'")),
        row("Stacked, overloaded", stacked("", "10k/s", "200k/s")),
        row("Stacked, with room", stacked("", "1000M/s", "1000M/s")),
    ];
    for (name, recipe) in [("DNS recipe", Recipe::Dns), ("Game recipe", Recipe::Game), ("HTTPS recipe", Recipe::Https)]
    {
        let banning = rule("banning", &format!("match = 'udp/9'\nrate = '1/s'\n{BAN}"));
        let rules =
            format!("block_files = '{}'\n{}{banning}[protect]\nthreshold = '1G/s'", prefixes::FILE, recipe.rules()?);
        all.push(row(name, rules).listing(100_000).port(recipe.port()));
    }
    Ok(all)
}

pub fn report(policies: &[Workload], options: &Options) -> Result<()> {
    let object = options.programs()?;
    println!("\nNanoseconds per packet above a program that drops everything, by the number of sources.\n");
    println!(
        "| Policy | 1 | 1,024 | 65,536 | 2 million | IPv6: 1 | 1,024 | 65,536 | 2 million | Two CPUs: 1,024 | 2 million |"
    );
    println!("|---|{}", "--:|".repeat(10));
    let textbook = Workload::new("The textbook limiter", String::new());
    for policy in [&textbook].into_iter().chain(policies) {
        let mut cells = Vec::new();
        let two_cpus = [1024, SPOOFED].map(|sources| policy.sources(sources).cpus(2));
        let columns =
            [SOURCES.map(|sources| policy.sources(sources)), SOURCES.map(|sources| policy.sources(sources).ipv6())];
        for workload in columns.iter().flatten().chain(&two_cpus).take(options.columns) {
            cells.push(format!("{:.0}", measure(workload, &object, options)?));
        }
        println!("| {} | {} |", policy.policy, cells.join(" | "));
    }
    Ok(())
}

fn measure(workload: &Workload, object: &[u8], options: &Options) -> Result<f64> {
    let network = Network::new()?;
    let instance = Instance::new(&network.server)?;
    prefixes::write(&instance, workload.listed, workload.ipv6)?;
    let daemon = (!workload.rules.is_empty()).then(|| instance.start_with(&config(&workload.rules))).transpose()?;
    let id = || anyhow::Ok(instance.pipeline()?.map(|program| program.id()));
    let _top = (workload.policy == WATCHED).then(|| {
        let (before, top) = (id()?, Process::spawn(&mut instance.command("top --json --for 10min"))?);
        wait_for("sampling", || Ok((id()? != before).then_some(()))).map(|()| top)
    });
    let _top = _top.transpose()?;
    let mut programs = Programs::load(object, workload, &network.server)?;
    let subject = if workload.rules.is_empty() { programs.fd("textbook")? } else { attached(&network.server)?.fd()? };
    daemon.as_ref().map(|_| programs.settle(&instance)).transpose()?;
    let subjects = [programs.fd("drop_everything")?, subject];
    Ok(above_first::<2>(options, |turn| programs.time(&subjects[turn], options.packets))?[1].median)
}
