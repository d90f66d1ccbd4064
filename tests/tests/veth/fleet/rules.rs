//! `fleet apply` and `fleet status`.

use anyhow::Result;
use limiter_tests::{network::CLIENT_V4, packet::Packet, process::Signal};

use super::{Fleet, await_status, roster};
use crate::lab::{Lab, PORT, rule, ten_a_day};

fn apply(host: &Lab, text: &str) -> Result<String> {
    host.limiter.write("fleet.toml", text)?;
    host.limiter.cli("fleet apply fleet.toml")
}

#[test]
fn published_rules_hold_beside_a_hosts_own_and_outlast_the_store() -> Result<()> {
    let mut fleet = Fleet::new(&rule("own", "udp/1", "1/s"))?;
    assert!(apply(&fleet.hosts[0], &ten_a_day())?.contains("version 1"));
    assert_eq!(fleet.hosts[0].send(CLIENT_V4, 30)?, 10);
    fleet.await_all("version", 1)?;
    assert_eq!(fleet.hosts[1].limiter.status()?.rule_names(), ["own", "main"]);
    assert!(!fleet.hosts[1].limiter.cli("config")?.contains("main"));
    fleet.hosts[1].limiter.attempt("set main --rate 1/s")?.assert_fails(1, &["fleet apply"]);
    fleet.hosts[1].limiter.cli("reload")?;
    assert_eq!(fleet.hosts[1].send(CLIENT_V4, 30)?, 10);

    fleet.store.stop();
    fleet.reboot(2)?;
    assert_eq!(fleet.hosts[2].send(CLIENT_V4, 30)?, 10);
    assert_eq!(roster(&fleet.hosts[2])?["fleet"]["connected"], false);
    fleet.hosts[0].limiter.attempt("fleet apply fleet.toml")?.assert_fails(1, &["cannot use the fleet's store"]);

    fleet.store.start("")?;
    fleet.add("")?;
    fleet.await_all("version", 1)?;
    assert!(apply(&fleet.hosts[3], "")?.contains("version 2"));
    fleet.await_all("version", 2)?;
    assert_eq!(fleet.hosts[1].send(CLIENT_V4, 30)?, 30);
    Ok(())
}

#[test]
fn rules_that_a_host_cannot_take_change_nothing_there_and_show_in_the_status() -> Result<()> {
    let mut fleet = Fleet::new("")?;
    fleet.add(&(0..15).map(|n| rule(&format!("r{n}"), "udp/9000", "1000/s")).collect::<String>())?;
    apply(&fleet.hosts[0], &ten_a_day())?;
    fleet.await_all("version", 1)?;
    fleet.hosts[0].limiter.write("bad.toml", &rule("main", "udp/9000", "10"))?;
    fleet.hosts[0].limiter.attempt("fleet apply bad.toml")?.assert_fails(1, &["bad.toml: line 5", "no period"]);

    // One rule too many for a packet of the last host.
    apply(&fleet.hosts[0], &(rule("a", "udp/9000", "20/day") + &rule("b", "udp/9000", "20/day")))?;
    limiter_tests::process::wait_for("the refusal to show", || {
        Ok(fleet.hosts[0].limiter.cli("fleet status")?.contains("h3 refuses the latest rules").then_some(()))
    })?;
    assert_eq!(fleet.hosts[3].send(CLIENT_V4, 30)?, 10);
    assert_eq!(roster(&fleet.hosts[1])?["hosts"][3]["version"], 1);
    Ok(())
}

#[test]
fn a_host_that_stops_leaves_and_one_that_dies_stays_until_it_is_forgotten() -> Result<()> {
    let mut fleet = Fleet::new("")?;
    fleet.daemons.remove(2).stop(Signal::TERM)?.success()?;
    fleet.daemons.remove(1).kill()?;
    let host = &fleet.hosts[0];
    await_status(host, "size", 2)?;
    host.limiter.attempt("fleet forget h0")?.assert_fails(1, &["silent"]);
    limiter_tests::process::wait_for("silence", || Ok((roster(host)?["hosts"][1]["silent"] == true).then_some(())))?;
    assert!(roster(host)?["hosts"][1]["last_seen"].as_f64().unwrap() > 3.0);
    assert!(host.limiter.cli("fleet forget h1")?.contains("forgot 1 silent host"));
    await_status(host, "size", 1)
}

#[test]
fn published_rules_have_conditions_and_go_by_each_host_s_own_lists() -> Result<()> {
    let mut fleet = Fleet::new("[[list]]\nname = 'peers'\naddresses = '192.0.2.3'\n")?;
    fleet.add("")?;
    let text = rule("ntp", "udp", "0/s") + "source_port = 123\nunless = { from = '@peers' }\n";
    assert!(apply(&fleet.hosts[0], &text)?.starts_with("published 1 rule"));
    assert!(fleet.hosts[0].limiter.cli("fleet apply fleet.toml --json")?.contains("\"changed\":false"));
    await_status(&fleet.hosts[1], "version", 1)?;
    let reflected = |last| Packet::udp([192, 0, 2, last], PORT).source_port(123);
    assert_eq!((fleet.hosts[1].inject(&reflected(2), 5)?, fleet.hosts[1].inject(&reflected(3), 5)?), (0, 5));
    limiter_tests::process::wait_for("the host that lacks the list to refuse them", || {
        Ok(fleet.hosts[3].limiter.cli("status")?.contains("no list named @peers").then_some(()))
    })
}

#[test]
fn one_host_s_attack_reaches_the_others_as_a_candidate_and_no_rule() -> Result<()> {
    let fleet = Fleet::new("[protect]")?;
    let is_told =
        || Ok(fleet.hosts[1].limiter.cli("attacks")?.contains("on h0: UDP reflection from port 389").then_some(()));
    crate::protect::under(&fleet.hosts[0], crate::protect::reflected, || {
        limiter_tests::process::wait_for("the candidate", is_told)
    })?;
    assert!(fleet.hosts[1].limiter.status()?.rules.is_empty());
    Ok(())
}
