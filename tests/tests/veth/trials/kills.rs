//! `kill -9` in the middle of starting, reloading and saving.

use std::{
    collections::BTreeSet,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use limiter_tests::{instance::CONFIG, process::Process};

use super::{
    footprint::{Footprint, Objects, files, tables},
    load::Load,
    parameter,
    policy::Policy,
    random,
};
use crate::lab::{Lab, spoofed};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Work {
    Start,
    Reload,
    Set,
    Block,
}

#[test]
fn kills_at_random_moments_leave_no_gap_lose_no_change_and_leak_nothing() -> Result<()> {
    let (kills, mut random) = (parameter("LIMITER_KILLS", 16)?, random()?);
    let mut lab = Lab::new()?;
    let mut policy = Policy::new(&lab.limiter)?;
    let (daemon, mut load) = Load::start(&mut lab, false)?;
    let (footprint, mut objects) = (Footprint::of(&lab.limiter, &daemon)?, Objects::default());
    let (limiter, mut daemon) = (&lab.limiter, Some(daemon));

    // By kind of work, the span from which a moment is drawn. It settles where one kill in three comes too late.
    let mut spans = [250, 120, 40, 40].map(Duration::from_millis);
    let (mut blocked, mut finished, mut excess, mut forgiven) = (BTreeSet::new(), [0; 4], 0, Duration::ZERO);
    for round in 0..kills as u32 {
        let work = [Work::Start, Work::Reload, Work::Set, Work::Block][round as usize % 4];
        let (address, rate) = (spoofed(3_500_000 + round), policy.saved + 1);
        let words = match work {
            Work::Start => format!("run --config {CONFIG}"),
            Work::Reload => "reload".into(),
            Work::Set => format!("set saved --rate {rate}/day"),
            Work::Block => format!("block {address}"),
        };
        if matches!(work, Work::Start | Work::Reload) {
            policy.vary(&mut random);
            policy.write(limiter)?;
        }
        let (before, delay, started) = (tables(limiter)?, spans[work as usize].mul_f64(random.f64()), Instant::now());
        let mut acknowledged = false;
        let extra = load.excess_across(|| {
            let running = daemon.take().expect("one is running");
            objects.note(&running)?;
            if work == Work::Start {
                running.kill()?;
                let mut starting = Process::spawn(&mut limiter.command(&words))?;
                thread::sleep(delay);
                assert!(starting.is_running()?, "{}", starting.stderr()?);
                acknowledged = starting.stderr()?.contains("running with");
            } else {
                let mut command = Process::spawn(&mut limiter.command(&words))?;
                thread::sleep(delay);
                running.kill()?;
                acknowledged = command.wait()?.status.success();
            }
            limiter.restart().map(|next| daemon = Some(next))
        })?;
        finished[work as usize] += u32::from(acknowledged);
        spans[work as usize] = spans[work as usize].mul_f64(if acknowledged { 0.64 } else { 1.25 });

        // Only a daemon that dies between a switch to copied tables and its catching up with them forgets anything.
        if !acknowledged && tables(limiter)? != before {
            excess += extra;
            forgiven += started.elapsed();
        } else {
            assert_eq!(extra, 0, "round {round}, {work:?}");
        }
        if work == Work::Set {
            let has = |rate| anyhow::Ok(limiter.cli("config")?.contains(&format!("tcp/1000\"\nrate = \"{rate}/day\"")));
            policy.saved += u64::from(acknowledged || has(rate)?);
            assert!(has(policy.saved)?, "round {round} lost a rate:\n{}", limiter.read(CONFIG)?);
        }
        blocked.extend((work == Work::Block && acknowledged).then(|| format!("block {address}")));
        assert!(blocked.is_subset(&lab.listed()?.into_iter().collect()), "round {round} lost a block");
    }
    println!(
        "{kills} kills, of which {finished:?} came after a start, reload, set and block had finished; {excess} packets in excess"
    );
    load.audit(&lab, forgiven)?;

    let daemon = daemon.expect("one is running");
    Policy::new(limiter)?;
    ["reload", "set saved --rate 2/day"].into_iter().try_for_each(|words| limiter.cli(words).map(drop))?;
    footprint.await_again(limiter, &daemon)?;
    assert_eq!((files(limiter.folder())?.len(), files(&limiter.store())?.len()), (2, 1), "a temporary file is left");
    objects.await_freed(Some(&daemon))?;
    objects.note(&daemon)?;
    limiter.cli("detach")?;
    objects.await_freed(None)
}
