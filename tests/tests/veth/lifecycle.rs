//! Starting, stopping, crashing and taking over.

use anyhow::Result;
use limiter_tests::{
    instance::{Instance, binary},
    network::{CLIENT_V4, CLIENT_V6, DEVICE},
    process::{Signal, run},
};

use crate::lab::{Lab, TEN_A_DAY, config, rule, ten_a_day};

fn assert_detached(lab: &Lab) -> Result<()> {
    assert!(!lab.is_attached()?);
    assert!(!lab.limiter.pins().exists());
    assert_eq!(lab.send(CLIENT_V4, 30)?, 30);
    Ok(())
}

#[test]
fn ctrl_c_and_sigterm_detach() -> Result<()> {
    for signal in [Signal::INT, Signal::TERM] {
        let (lab, daemon) = Lab::running(&ten_a_day())?;
        assert_eq!(lab.send(CLIENT_V4, 30)?, 10);
        daemon.stop(signal)?.success()?;
        assert_detached(&lab)?;
        assert!(!lab.limiter.socket().exists());
    }
    Ok(())
}

#[test]
fn limits_outlive_a_crash_or_a_restart_and_are_taken_over_with_their_state() -> Result<()> {
    for signal in [Signal::KILL, Signal::USR2] {
        let (lab, daemon) = Lab::running(&ten_a_day())?;
        assert_eq!(lab.send(CLIENT_V4, 4)?, 4);
        assert_eq!(daemon.stop(signal)?.status.success(), signal == Signal::USR2);
        assert_eq!((lab.send(CLIENT_V4, 3)?, lab.send(CLIENT_V6, 30)?), (3, 10));

        let daemon = lab.limiter.restart()?;
        assert_eq!((lab.send(CLIENT_V4, 30)?, lab.send(CLIENT_V6, 30)?), (3, 0));
        assert_eq!(lab.limiter.status()?.rule("main").packets(), (20, 77));
        daemon.stop(Signal::TERM)?.success()?;
        assert_detached(&lab)?;
    }
    Ok(())
}

#[test]
fn a_takeover_applies_the_new_file_and_keeps_the_state_of_what_is_unchanged() -> Result<()> {
    let (lab, daemon) = Lab::running(&(rule("old", "udp/53", "1/s") + &ten_a_day()))?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 10);
    daemon.kill()?;
    let _daemon = lab.limiter.start_with(&config(&(ten_a_day() + &rule("new", "udp", "2/day"))))?;
    assert_eq!((lab.send(CLIENT_V4, 30)?, lab.send(CLIENT_V6, 30)?), (0, 2));
    assert!(!lab.limiter.status()?.rule_names().contains(&"old"));
    Ok(())
}

#[test]
fn a_takeover_that_fails_leaves_the_old_limits_in_force() -> Result<()> {
    let (lab, daemon) = Lab::running(&ten_a_day())?;
    assert_eq!(lab.send(CLIENT_V4, 4)?, 4);
    daemon.kill()?;
    let outcome = lab.limiter.attempt(&format!("run {DEVICE} absent0 --rate 1000/s"))?;
    outcome.assert_fails(1, &["absent0"]);
    assert_eq!(lab.send(CLIENT_V4, 30)?, 6);
    Ok(())
}

#[test]
fn detach_works_with_no_daemon_and_with_nothing_to_do() -> Result<()> {
    let (lab, daemon) = Lab::running(&ten_a_day())?;
    daemon.kill()?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 10);
    for _ in 0..2 {
        lab.limiter.cli("detach")?;
        assert_detached(&lab)?;
    }
    Ok(())
}

#[test]
fn detach_stops_a_running_daemon() -> Result<()> {
    let (lab, daemon) = Lab::running(&ten_a_day())?;
    lab.limiter.cli("detach")?;
    assert!(!lab.is_attached()?);
    daemon.wait()?.success()?;
    assert_detached(&lab)
}

#[test]
fn a_second_daemon_is_refused_and_harms_nothing() -> Result<()> {
    let (lab, _daemon) = Lab::running(&ten_a_day())?;
    let second = lab.limiter.attempt(&format!("run {DEVICE} --rate 1000/s"))?;
    second.assert_fails(1, &["already", "--instance"]);
    assert_eq!(lab.send(CLIENT_V4, 30)?, 10);
    assert_eq!(lab.limiter.status()?.rule_names(), ["main"]);
    Ok(())
}

#[test]
fn instances_run_side_by_side() -> Result<()> {
    let (lab, _daemon) = Lab::running(&ten_a_day())?;
    lab.network.add_veth("veth1")?;
    let other = Instance::new(&lab.network.server)?;
    other.attempt(&format!("run {DEVICE} {TEN_A_DAY}"))?.assert_fails(1, &[DEVICE, "XDP"]);
    let _other_daemon = other.start(&format!("veth1 {TEN_A_DAY}"))?;

    let mut status = lab.network.server.command(binary()?);
    assert!(run(status.env("LIMITER_INSTANCE", other.name()))?.success()?.contains("veth1"));

    other.cli("detach")?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 10);
    assert_eq!(lab.limiter.status()?.rule_names(), ["main"]);
    Ok(())
}

#[test]
fn counts_from_before_the_counters_grew_outlast_a_crash() -> Result<()> {
    let (lab, daemon) = Lab::running(&ten_a_day())?;
    assert_eq!(lab.send(CLIENT_V4, 4)?, 4);
    let others: String = (1..200).map(|n| rule(&format!("r{n}"), &format!("udp/{n}"), "1/s")).collect();
    lab.limiter.write("limiter.toml", &config(&(ten_a_day() + &others)))?;
    lab.limiter.cli("reload")?;
    assert_eq!(lab.send(CLIENT_V4, 8)?, 6);
    daemon.kill()?;
    let _daemon = lab.limiter.restart()?;
    assert_eq!(lab.limiter.status()?.rule("main").packets(), (10, 2));
    Ok(())
}
