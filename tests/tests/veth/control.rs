//! Commands that race, and clients that stall.

use std::{
    io::Write,
    os::unix::net::UnixStream,
    time::{Duration, Instant},
};

use anyhow::Result;
use limiter_tests::{
    instance::CONFIG,
    network::CLIENT_V4,
    process::{Outcome, Process, Signal, wait_for},
};

use crate::lab::{Lab, config, spoofed, ten_a_day};

/// How long the daemon waits for a client that is in nobody's way.
const TIMEOUT: Duration = Duration::from_secs(30);

fn race(lab: &Lab, commands: impl Iterator<Item = String>) -> Result<Vec<Outcome>> {
    let racers = commands.map(|words| Process::spawn(&mut lab.limiter.command(&words))).collect::<Result<Vec<_>>>()?;
    racers.into_iter().map(|mut racer| racer.wait()).collect()
}

#[test]
fn commands_that_race_all_take_effect_and_are_all_saved() -> Result<()> {
    let (lab, daemon) = Lab::running(&ten_a_day())?;
    let round = |n| {
        let (own, shared) = (format!("set r{n} --match udp/{n} --rate 1k/s"), format!("set main --rate {n}/day"));
        [own, shared, format!("block {}", spoofed(n)), "reload".into()]
    };
    race(&lab, (1..=8).flat_map(round))?.into_iter().try_for_each(|outcome| outcome.success().map(drop))?;
    let running = lab.limiter.cli("config")?;
    assert_eq!(running, lab.limiter.read(CONFIG)?);
    assert!(running.contains(&format!("\"{}/day\"", lab.send(CLIENT_V4, 30)?)), "{running}");
    daemon.kill()?;
    let _daemon = lab.limiter.restart()?;
    assert_eq!((lab.limiter.status()?.rules.len(), lab.listed()?.len()), (9, 8));
    Ok(())
}

#[test]
fn detaches_that_race_all_succeed() -> Result<()> {
    let (lab, daemon) = Lab::running(&ten_a_day())?;
    race(&lab, (0..8).map(|_| "detach".into()))?.into_iter().try_for_each(|outcome| outcome.success().map(drop))?;
    daemon.wait()?.success()?;
    assert!(!lab.is_attached()? && !lab.limiter.pins().exists());
    Ok(())
}

#[test]
fn of_daemons_that_race_one_runs() -> Result<()> {
    let lab = Lab::new()?;
    lab.limiter.write(CONFIG, &config(&ten_a_day()))?;
    let spawn = |_| Process::spawn(&mut lab.limiter.command(&format!("run --config {CONFIG}")));
    let mut racers = (0..4).map(spawn).collect::<Result<Vec<_>>>()?;
    wait_for("three to give up", || {
        for mut loser in racers.extract_if(.., |racer| !racer.is_running().expect("it is a child")) {
            loser.wait()?.assert_fails(1, &["already running"]);
        }
        Ok((racers.len() == 1 && lab.limiter.attempt("status")?.status.success()).then_some(()))
    })?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 10);
    Ok(())
}

#[test]
fn a_run_waits_for_a_daemon_that_is_on_its_way_out() -> Result<()> {
    let (lab, mut daemon) = Lab::running(&ten_a_day())?;
    assert_eq!(lab.send(CLIENT_V4, 4)?, 4);
    daemon.signal(Signal::STOP)?;
    let mut next = Process::spawn(&mut lab.limiter.command(&format!("run --config {CONFIG}")))?;
    wait_for("it to find the lock taken", || Ok((!next.stderr()?.is_empty()).then_some(())))?;
    daemon.kill()?;
    wait_for("it to take over", || {
        assert!(next.is_running()?, "{}", next.stderr()?);
        Ok(lab.limiter.attempt("status")?.status.success().then_some(()))
    })?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 6);
    Ok(())
}

#[test]
fn clients_that_stall_hold_up_nobody_however_many_they_are() -> Result<()> {
    // Its text is more than a socket holds.
    let (lab, daemon) = Lab::running(&(ten_a_day() + &"# padding\n".repeat(30_000)))?;
    for request in ["", "{\"set\":{\"name\":", "\"config\"\n"] {
        let started = Instant::now();
        let stall = |_| {
            let mut stream = UnixStream::connect(lab.limiter.socket())?;
            stream.write_all(request.as_bytes())?;
            anyhow::Ok(stream)
        };
        let stalled = (0..300).map(stall).collect::<Result<Vec<_>>>()?;
        lab.limiter.cli(&format!("block {}", spoofed(request.len() as u32)))?;
        assert!(started.elapsed() < TIMEOUT, "it waited for them to time out");
        assert!(std::fs::read_dir(format!("/proc/{}/fd", daemon.pid()))?.count() < 256 + 96);
        drop(stalled);
    }
    assert_eq!(lab.listed()?.len(), 3);
    Ok(())
}
