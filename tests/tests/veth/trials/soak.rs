//! A mixed flood, with bans that come and go, reloads and commands.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use limiter_tests::process::wait_for;

use super::{
    footprint::{Footprint, Objects},
    load::Load,
    parameter,
    policy::Policy,
    random,
};
use crate::lab::{Lab, spoofed};

/// How far the daemon's least memory may rise, in KiB. Its thousand past events and its bans take a part of that.
const SLACK: u64 = 2048;

#[test]
fn a_soak_leaves_memory_flat_and_the_counters_exact() -> Result<()> {
    let (length, mut random) = (Duration::from_secs(parameter("LIMITER_SOAK_SECONDS", 8)?), random()?);
    let mut lab = Lab::new()?;
    let mut policy = Policy::new(&lab.limiter)?;
    let (daemon, mut load) = Load::start(&mut lab, true)?;
    let (footprint, mut objects) = (Footprint::of(&lab.limiter, &daemon)?, Objects::default());

    let (started, mut memory, mut excess) = (Instant::now(), Vec::new(), 0);
    while started.elapsed() < length || memory.len() < 20 {
        objects.note(&daemon)?;
        policy.vary(&mut random);
        policy.write(&lab.limiter)?;
        excess += load.excess_across(|| lab.limiter.cli("reload").map(drop))?;
        let address = spoofed(3_500_000 + random.u32(..100_000));
        for words in [&format!("block {address} --for 2s"), &format!("why {address}"), "list", "status"] {
            lab.limiter.cli(words)?;
        }
        thread::sleep(Duration::from_millis(200));
        wait_for("the specialised program", || Ok(lab.limiter.status()?.specialised.then_some(())))?;
        memory.push(daemon.statistic("RssAnon")?);
    }
    // What the policy of the moment needs comes and goes. A leak raises the least.
    let floors: Vec<_> = memory.chunks_exact(memory.len() / 4).filter_map(|part| part.iter().min()).collect();
    let banned = lab.limiter.status()?.reasons["banned"].packets;
    let named = daemon.log()?;
    let more =
        named.lines().filter_map(|line| line.split_once(" and ")?.1.split_once(" more bans")?.0.parse::<usize>().ok());
    let bans = named.matches(" banned ").count() + more.sum::<usize>();
    println!("{} reloads, {bans} bans, {banned} packets banned; least KiB in each quarter: {floors:?}", memory.len());
    load.audit(&lab, Duration::ZERO)?;
    assert!(bans > 1 && excess == 0, "{excess} packets in excess");
    assert!(*floors[3] <= floors[1] + SLACK);

    Policy::new(&lab.limiter)?;
    lab.limiter.cli("reload")?;
    footprint.await_again(&lab.limiter, &daemon)?;
    objects.await_freed(Some(&daemon))
}
