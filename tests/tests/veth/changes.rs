//! `set` and `unset`.

use anyhow::Result;
use limiter_tests::{
    instance::CONFIG,
    network::{CLIENT_V4, CLIENT_V6, DEVICE},
    process::{Signal, wait_for},
};

use crate::lab::{Lab, TEN_A_DAY, config, rule, ten_a_day};

#[test]
fn set_creates_a_rule_and_unset_removes_it() -> Result<()> {
    let (lab, _daemon) = Lab::running(&rule("other", "udp/53", "10/day"))?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 30);
    lab.limiter.cli(&format!("set new {TEN_A_DAY}"))?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 10);
    lab.limiter.cli("unset new")?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 30);
    assert_eq!(lab.limiter.status()?.rule_names(), ["other"]);
    assert!(!lab.limiter.read(CONFIG)?.contains("new"));
    Ok(())
}

#[test]
fn a_changed_rule_obeys_its_new_limit_at_once_and_keeps_its_counters() -> Result<()> {
    let (lab, _daemon) = Lab::running(&rule("main", "udp/9000", "1000/day"))?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 30);
    lab.limiter.cli("set main --rate 35/day")?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 5);
    lab.limiter.cli("set main --rate 40/day")?;
    assert_eq!(lab.send(CLIENT_V4, 50)?, 40);
    assert_eq!(lab.limiter.status()?.rule("main").packets(), (75, 35));
    Ok(())
}

#[test]
fn untouched_rules_keep_their_state_and_counters() -> Result<()> {
    let (lab, _daemon) = Lab::running(&(rule("first", "udp/53", "1/s") + &ten_a_day()))?;
    assert_eq!((lab.send(CLIENT_V4, 15)?, lab.send(CLIENT_V6, 4)?), (10, 4));
    for change in ["set first --rate 2/s", "set last --match tcp --rate 1k/s", "unset first", "reload"] {
        lab.limiter.cli(change)?;
        assert_eq!(lab.send(CLIENT_V4, 5)?, 0, "after {change}");
    }
    assert_eq!(lab.send(CLIENT_V6, 10)?, 6);
    assert_eq!(lab.limiter.status()?.rule("main").packets(), (20, 29));
    Ok(())
}

#[test]
fn a_daemon_that_was_started_with_flags_takes_changes_too() -> Result<()> {
    let lab = Lab::new()?;
    let _daemon = lab.limiter.start(&format!("{DEVICE} {TEN_A_DAY}"))?;
    lab.limiter.cli("set default --rate 20/day")?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 20);
    Ok(())
}

#[test]
fn set_saves_the_change_and_keeps_the_comments() -> Result<()> {
    let rules = "\n# Raised after the launch.\n[[rule]]\nname = \"main\"\n\
                 match = \"udp/9000\"   # the game\nrate = \"10/day\"  # for each player\n";
    let (lab, daemon) = Lab::running(rules)?;
    lab.limiter.cli("set main --rate 20/day")?;
    assert_eq!(lab.limiter.read(CONFIG)?, config(rules).replace("10/day", "20/day"));

    lab.limiter.cli("set added --match udp/53 --rate 5/s")?;
    daemon.stop(Signal::TERM)?.success()?;
    let _daemon = lab.limiter.restart()?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 20);
    assert_eq!(lab.limiter.status()?.rules.len(), 2);
    Ok(())
}

#[test]
fn a_change_for_a_time_is_in_force_and_is_not_saved() -> Result<()> {
    let (lab, _daemon) = Lab::running(&ten_a_day())?;
    lab.limiter.cli("set main --rate 3/day --for 1h")?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 3);
    assert_eq!(lab.limiter.read(CONFIG)?, config(&ten_a_day()));
    // Nor does a later change that is saved carry it into the file.
    lab.limiter.cli("set other --match udp/53 --rate 5/s")?;
    assert!(lab.limiter.read(CONFIG)?.starts_with(&config(&ten_a_day())));
    Ok(())
}

#[test]
fn a_change_for_a_time_undoes_itself() -> Result<()> {
    let (lab, _daemon) = Lab::running(&ten_a_day())?;
    lab.limiter.cli("set main --rate 3/day --for 500ms")?;
    lab.limiter.cli("set brief --match udp/9000 --rate 1/day --for 1s")?;
    wait_for("the changes to end", || Ok((lab.limiter.status()?.rule_names() == ["main"]).then_some(())))?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 10);
    Ok(())
}

#[test]
fn a_lasting_change_does_not_save_one_that_was_for_a_time() -> Result<()> {
    let (lab, _daemon) = Lab::running(&ten_a_day())?;
    lab.limiter.cli("set main --rate 3/day --for 1h")?;
    lab.limiter.cli("set main --except 10.0.0.1")?;
    let (saved, running) = (lab.limiter.read(CONFIG)?, lab.limiter.cli("config")?);
    assert!(saved.contains("10/day") && saved.contains("10.0.0.1") && !saved.contains("3/day"), "{saved}");
    assert!(running.contains("3/day") && running.contains("10.0.0.1"), "{running}");
    Ok(())
}

#[test]
fn a_refused_change_leaves_the_rules_and_the_file_alone() -> Result<()> {
    let (lab, _daemon) = Lab::running(&ten_a_day())?;
    let refused = [
        ("set main --rate 1000", "1000/s"),
        ("set main --match udp/70000", "70000"),
        ("set new --match udp/53", "rate"),
        ("unset absent", "absent"),
    ];
    for (change, word) in refused {
        let outcome = lab.limiter.attempt(change)?;
        assert!(!outcome.status.success() && outcome.stderr.contains(word), "{outcome}");
    }
    assert_eq!(lab.limiter.read(CONFIG)?, config(&ten_a_day()));
    assert_eq!(lab.send(CLIENT_V4, 30)?, 10);
    Ok(())
}
