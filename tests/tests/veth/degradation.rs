//! Shedding by priority, and what a dead daemon leaves.

use std::{
    net::TcpListener,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::Duration,
};

use anyhow::Result;
use limiter_tests::{
    http::{OK, Server},
    network::CLIENT_V4,
    packet::Packet,
    process::wait_for,
    tcp,
};

use crate::{
    calls::{dependency, outcomes, service},
    lab::{Lab, PORT, config},
};

/// Those of `tiers`, from low to critical.
const PORTS: [u16; 3] = [9001, 9002, 9003];

fn tiers() -> String {
    let (low, normal, critical) =
        (service("reports", "tcp/9001"), service("shop", "tcp/9002"), service("pay", "tcp/9003"));
    format!("{low}priority = 'low'\n{normal}{critical}priority = 'critical'\n")
}

fn listen(lab: &Lab, ports: &[u16]) -> Result<Vec<TcpListener>> {
    ports.iter().map(|&port| lab.listen(port)).collect()
}

/// Waits for a level, and gives its cause.
fn await_level(lab: &Lab, level: &str) -> Result<String> {
    let poll = || Ok(Some(lab.limiter.status()?.degrade).filter(|degrade| degrade.level == level));
    Ok(wait_for(&format!("degrade {level}"), poll)?.cause)
}

#[test]
fn a_command_sheds_by_priority() -> Result<()> {
    let (lab, daemon, _peer) = Lab::refusing(&tiers())?;
    let _listeners = listen(&lab, &PORTS)?;
    for (level, expected) in [("low", "DPP"), ("normal", "DDP"), ("off", "PPP")] {
        lab.limiter.cli(&format!("degrade {level}"))?;
        assert_eq!(lab.call_ports(&PORTS)?, expected);
        let status = lab.limiter.status()?;
        assert_eq!((&*status.degrade.level, &*status.degrade.cause), (level, "by command"));
        assert_eq!(status.services.iter().map(|own| if own.shed { 'D' } else { 'P' }).collect::<String>(), expected);
    }
    assert_eq!(lab.limiter.status()?.reasons["shed"].packets, 3);

    lab.limiter.cli("degrade normal --for 200ms")?;
    assert_eq!(await_level(&lab, "off")?, "the command is over");
    assert_eq!(lab.call_ports(&PORTS)?, "PPP");
    daemon.assert_logged(&["degrade low", "by command", "degrade normal", "degrade off", "the command is over"]);
    Ok(())
}

#[test]
fn a_group_of_customers_is_shed_but_never_an_allowed_source() -> Result<()> {
    let free = service("free", "udp/9000") + "from = '198.51.100.0/24'\npriority = 'low'\n";
    let paying = service("paying", "udp/9000") + "except = '198.51.100.0/24'\n";
    let (lab, _daemon) = Lab::running(&format!("allow = '198.51.100.7'\n{free}{paying}"))?;
    for (level, expected) in [("low", "DPP"), ("normal", "DPD"), ("auto", "PPP")] {
        lab.limiter.cli(&format!("degrade {level}"))?;
        assert_eq!(lab.probe("198.51.100.1 198.51.100.7 203.0.113.1")?, expected);
    }
    Ok(())
}

#[test]
fn a_management_port_is_never_shed() -> Result<()> {
    let low = |name, traffic| service(name, traffic) + "priority = 'low'\n";
    let (lab, _daemon, _peer) = Lab::refusing(&(low("all", "tcp") + &low("ssh", "tcp/22")))?;
    let _listeners = listen(&lab, &[22, 23])?;
    lab.limiter.cli("degrade normal")?;
    assert_eq!(lab.call_ports(&[22, 23])?, "PD");
    Ok(())
}

#[test]
fn the_packet_rate_sheds_in_steps_and_gives_back_in_steps() -> Result<()> {
    let (lab, daemon, _peer) = Lab::refusing(&format!("[degrade]\npackets = '100/s'\n{}", tiers()))?;
    let _listeners = listen(&lab, &PORTS)?;
    lab.under_traffic(&[Packet::udp(CLIENT_V4, PORT)], || {
        assert!(await_level(&lab, "normal")?.contains("packet rate"));
        assert_eq!(lab.call_ports(&PORTS)?, "DDP");
        Ok(())
    })?;
    await_level(&lab, "off")?;
    assert_eq!(lab.call_ports(&PORTS)?, "PPP");
    daemon.assert_logged(&[
        "degrade low",
        "packet rate",
        "degrade normal",
        "degrade low",
        "has been low",
        "degrade off",
    ]);
    Ok(())
}

#[test]
fn slow_checks_shed_until_they_are_quick_again() -> Result<()> {
    let lab = Lab::new()?;
    let millis = Arc::new(AtomicU64::new(400));
    let delay = millis.clone();
    let _server = Server::start(&lab.network.server, 8080, 1, move |_| {
        thread::sleep(Duration::from_millis(delay.load(Ordering::Relaxed)));
        OK
    })?;
    let check =
        "check = { url = 'http://127.0.0.1:8080/', every = '50ms', timeout = '1min' }\nbreaker = { slow = '1min' }";
    let (api, extra) = (service("api", "tcp/8080") + check, service("extra", "udp/9000") + "priority = 'low'");
    let daemon = lab.limiter.start_with(&config(&format!("[degrade]\nlatency = '300ms'\n{api}{extra}")))?;
    lab.await_probe("198.51.100.1", "D")?;
    millis.store(0, Ordering::Relaxed);
    lab.await_probe("198.51.100.1", "P")?;
    daemon.assert_logged(&["degrade low", "check latency", "degrade off"]);
    Ok(())
}

#[test]
fn a_dead_daemon_leaves_nothing_shut() -> Result<()> {
    let db = [(CLIENT_V4, PORT).into()];
    let (lab, daemon, _peer) = Lab::refusing(&(tiers() + &dependency("db", &db)))?;
    let _listeners = (listen(&lab, &PORTS)?, tcp::listen(&lab.network.client, PORT, 1024)?);
    for command in ["degrade normal", "breaker pay open", "breaker db open --for 1h"] {
        lab.limiter.cli(command)?;
    }
    let all = || anyhow::Ok(lab.call_ports(&PORTS)? + &outcomes(&lab.network.server, &db)?);
    assert_eq!(all()?, "DDDD");
    daemon.kill()?;
    wait_for("everything to be let through", || Ok((all()? == "PPPP").then_some(())))?;
    assert!(lab.is_attached()?);
    Ok(())
}
