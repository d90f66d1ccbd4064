//! Real clients under spoofed floods, what a spoofed SYN costs, and what tracking flows costs a download.

use std::{
    any::Any,
    io::{self, Write},
    net::Ipv4Addr,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use limiter_tests::{
    figures::{Summary, grouped, ratio},
    floods::Flood,
    instance::Instance,
    interrupt,
    network::{CLIENT_V4, DEVICE, Network},
    packet::Packet,
    process::run,
    recipes::{REQUESTS, Recipe},
    tcp,
    traffic::Wire,
};

use crate::{
    Options, cpus, rivals,
    workloads::{PORT, config, rule},
};

/// The spoofed sources of a flood.
const POOL: u32 = 262_144;

pub fn report_floods(_: &Options) -> Result<()> {
    println!("\nRequests that are served at the first try, of {REQUESTS}, with each recipe and with no limiter.\n");
    println!(
        "| Flood | A second | DNS | Without | Game | Without | HTTPS | Without |\n|---|--:|--:|--:|--:|--:|--:|--:|"
    );
    for flood in Flood::ALL {
        let mut cells = Vec::new();
        for (recipe, is_limited) in Recipe::ALL.into_iter().flat_map(|recipe| [(recipe, true), (recipe, false)]) {
            interrupt::check()?;
            cells.push(recipe.try_under(flood, is_limited, POOL)?.served.to_string());
        }
        let (name, rate) = flood.describe();
        println!("| {name} | {} | {} |", grouped(rate.into()), cells.join(" | "));
    }
    Ok(())
}

/// What answers a SYN. The last two only drop it, each at the hook of those that it is the baseline for.
const ANSWERERS: [&str; 5] = ["limiter", "The kernel", "SYNPROXY", "XDP", "netfilter"];
const SYNPROXY: &str = "table ip proxy {
    chain raw { type filter hook prerouting priority -300; tcp flags syn notrack; }
    chain in { type filter hook input priority 0; ct state invalid,untracked synproxy mss 1460 wscale 7 timestamp sack-perm; }
}";

/// Gives the wire to a listener, and what must be kept. The answers are dropped as they reach the client.
fn answering(answerer: usize) -> Result<(Wire, Box<dyn Any>)> {
    let network = Network::new()?;
    network.add_internet()?;
    let (instance, peer) = (Instance::new(&network.server)?, Instance::new(&network.client)?);
    let drop = |keys: &str| config(&rule("main", &format!("match = 'tcp'\nrate = '0/s'\nreplies = true\n{keys}")));
    peer.start_specialised(&drop(""))?.kill()?;
    let listener = tcp::listen(&network.server, PORT, 128)?;
    match answerer {
        0 => instance.start_specialised(&drop("action = 'challenge'"))?.kill()?,
        1 => {}
        2 => _ = run(network.server.command("nft").arg(SYNPROXY))?.success()?,
        3 => instance.start_specialised(&drop(""))?.kill()?,
        _ => rivals::ingress(&network.server, "", "policy drop")?,
    }
    Ok((Wire::out_of(&network.client, DEVICE)?, Box::new((instance, peer, listener, network))))
}

pub fn report_syns(options: &Options) -> Result<()> {
    println!("\nNanoseconds to answer a spoofed SYN across a veth, above a bare drop at the same hook.\n");
    println!("| Answered by | Cost | Times limiter's | Whole send |\n|---|--:|--:|--:|");
    let syn = |number| Packet::syn(Ipv4Addr::from_bits(0x6440_0000 + number), PORT).bytes();
    let frames: Vec<_> = (0..options.packets.div_ceil(20)).map(syn).collect();
    let subjects = (0..ANSWERERS.len()).map(answering).collect::<Result<Vec<_>>>()?;
    let wires: Vec<_> = subjects.iter().map(|(wire, _)| wire).collect();
    let measure = || {
        cpus::pin(cpus::choose(1)?[0])?;
        options.alternate::<_, { ANSWERERS.len() }>(|turn| {
            let start = Instant::now();
            frames.iter().try_for_each(|frame| wires[turn].send(frame, 1))?;
            Ok(start.elapsed().as_nanos() as f64 / frames.len() as f64)
        })
    };
    let rounds = thread::scope(|scope| scope.spawn(measure).join().expect("it does not panic"))?;
    let cost =
        |own: usize, bare: usize| Summary::of(rounds[own].iter().zip(&rounds[bare]).map(|(own, bare)| own - bare));
    for (own, bare) in [(0, 3), (1, 4), (2, 4)] {
        let times = if own == 0 { String::new() } else { ratio(cost(own, bare), cost(0, 3)) };
        println!("| {} | {:.0} | {times} | {:.0} |", ANSWERERS[own], cost(own, bare), Summary::of(rounds[own].clone()));
    }
    Ok(())
}

pub fn report_replies(options: &Options) -> Result<()> {
    const SUBJECTS: [&str; 3] = ["No XDP program", "A program that passes everything", "`--rate 1000/s`"];
    println!("\nOne download by the host across a veth.\n\n| The host has | MB/s |\n|---|--:|");
    let rounds: [_; SUBJECTS.len()] = options.alternate(|turn| {
        let network = Network::new()?;
        let instance = Instance::new(&network.server)?;
        let rules = [None, Some(String::new()), Some(rule("main", "rate = '1000/s'"))];
        let _daemon = rules[turn].as_ref().map(|rules| instance.start_specialised(&config(rules))).transpose()?;
        let listener = tcp::listen(&network.client, PORT, 8)?;
        let mut near = tcp::connect(&network.server, (CLIENT_V4, PORT))?.context("the connection was refused")?;
        let (mut far, start, block) = (listener.accept()?.0, Instant::now(), vec![0; 1 << 17]);
        let sender =
            thread::spawn(move || while start.elapsed() < Duration::from_secs(1) && far.write_all(&block).is_ok() {});
        let bytes = io::copy(&mut io::BufReader::with_capacity(1 << 17, &mut near), &mut io::sink())?;
        ensure!(sender.join().is_ok(), "the sender failed");
        Ok(bytes as f64 / 1e6 / start.elapsed().as_secs_f64())
    })?;
    SUBJECTS.iter().zip(rounds).for_each(|(name, rates)| println!("| {name} | {:.0} |", Summary::of(rates)));
    Ok(())
}
