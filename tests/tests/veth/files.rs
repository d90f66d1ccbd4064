//! `reload`, `check` and `config`.

use anyhow::Result;
use limiter_tests::{
    instance::CONFIG,
    network::{CLIENT_V4, DEVICE},
    packet::Packet,
    process::{Signal, wait_for},
    traffic::Wire,
};

use crate::lab::{Lab, PORT, config, rule, ten_a_day};

const BAD_RATE_AT: &str = "line 11, column 8";

/// A good change to `main`, and then a bad rate.
fn half_good() -> String {
    config(&(rule("main", "udp/9000", "20/day") + &rule("bad", "udp/53", "fast")))
}

#[test]
fn reload_applies_the_file() -> Result<()> {
    let (lab, _daemon) = Lab::running(&ten_a_day())?;
    lab.limiter.write(CONFIG, &config(&rule("new", "udp/9000", "20/day")))?;
    lab.limiter.cli("reload")?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 20);
    assert_eq!(lab.limiter.status()?.rule_names(), ["new"]);
    Ok(())
}

#[test]
fn reload_follows_the_list_of_interfaces() -> Result<()> {
    let (lab, _daemon) = Lab::running(&ten_a_day())?;
    lab.network.add_veth("veth1")?;
    lab.limiter.write(CONFIG, &config(&ten_a_day()).replace(DEVICE, "veth1"))?;
    lab.limiter.cli("reload")?;
    Wire::out_of(&lab.network.client, "veth1")?.send(&Packet::udp(CLIENT_V4, PORT).bytes(), 30)?;
    assert_eq!(lab.sink.count()?, 10);
    assert_eq!(lab.send(CLIENT_V4, 30)?, 30);
    Ok(())
}

#[test]
fn a_bad_file_is_refused_whole_with_its_line_and_column() -> Result<()> {
    let (lab, _daemon) = Lab::running(&ten_a_day())?;
    lab.limiter.write(CONFIG, &half_good())?;
    lab.limiter.attempt("reload")?.assert_fails(1, &[CONFIG, BAD_RATE_AT, "fast"]);
    assert_eq!(lab.send(CLIENT_V4, 30)?, 10);
    Ok(())
}

#[test]
fn a_file_that_names_a_missing_interface_is_refused_whole() -> Result<()> {
    let (lab, _daemon) = Lab::running(&ten_a_day())?;
    let rules = rule("main", "udp/9000", "20/day");
    lab.limiter.write(CONFIG, &format!("interfaces = [\"{DEVICE}\", \"absent0\"]\n{rules}"))?;
    lab.limiter.attempt("reload")?.assert_fails(1, &["absent0"]);
    assert_eq!(lab.send(CLIENT_V4, 30)?, 10);
    Ok(())
}

#[test]
fn sighup_reloads_and_a_bad_file_does_not_end_the_daemon() -> Result<()> {
    let (lab, mut daemon) = Lab::running(&ten_a_day())?;
    lab.limiter.write(CONFIG, &half_good())?;
    daemon.signal(Signal::HUP)?;
    wait_for("the error in the log", || Ok(daemon.log()?.contains(BAD_RATE_AT).then_some(())))?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 10);

    lab.limiter.write(CONFIG, &config(&rule("new", "udp/9000", "20/day")))?;
    daemon.signal(Signal::HUP)?;
    wait_for("the reload", || Ok((lab.limiter.status()?.rule_names() == ["new"]).then_some(())))?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 20);
    Ok(())
}

#[test]
fn check_needs_no_daemon_and_points_at_the_fault() -> Result<()> {
    let lab = Lab::new()?;
    let check = |text: &str| lab.limiter.write(CONFIG, text).and_then(|()| lab.limiter.attempt("check limiter.toml"));
    check(&config(&ten_a_day()))?.success()?;
    check(&half_good())?.assert_fails(1, &[CONFIG, BAD_RATE_AT]);
    check(&config(&(ten_a_day() + "brust = 5")))?.assert_fails(1, &["line 7, column 1", "burst"]);
    check("interfaces = [\"eth0\"\n[[rule]]")?.assert_fails(1, &[CONFIG, "line ", "column "]);
    lab.limiter.attempt("check absent.toml")?.assert_fails(1, &["absent.toml"]);
    assert!(!lab.is_attached()?);
    Ok(())
}

#[test]
fn the_printed_configuration_loads_again_and_means_the_same() -> Result<()> {
    let lab = Lab::new()?;
    let flags = "--match udp/9000 --rate 1/day --burst 7 --except 198.51.100.0/24";
    let daemon = lab.limiter.start(&format!("{DEVICE} {flags}"))?;
    lab.limiter.cli("set web --match tcp/80,443 --rate 5/10s --algorithm sliding-window --cells 5")?;
    let printed = lab.limiter.cli("config")?;
    daemon.stop(Signal::TERM)?.success()?;

    let _daemon = lab.limiter.start_with(&printed)?;
    assert_eq!(lab.limiter.cli("config")?, printed);
    assert_eq!(lab.limiter.status()?.rules.len(), 2);
    assert_eq!(lab.send(CLIENT_V4, 30)?, 7);
    assert_eq!(lab.inject(&Packet::udp([198, 51, 100, 7], PORT), 30)?, 30);
    Ok(())
}

#[test]
fn a_thousand_rules_load_and_each_has_its_own_allowance() -> Result<()> {
    let numbered = |n| rule(&format!("port-{n}"), &format!("udp/{n}"), "10/day");
    let (lab, _daemon) = Lab::running(&(PORT - 999..=PORT).map(numbered).collect::<String>())?;
    lab.wire.send(&Packet::udp(CLIENT_V4, PORT - 999).bytes(), 15)?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 10);
    let status = lab.limiter.status()?;
    assert_eq!(status.rules.len(), 1000);
    assert_eq!(status.rule("port-8001").packets(), (10, 5));
    assert_eq!(status.rule("port-9000").packets(), (10, 20));
    Ok(())
}
