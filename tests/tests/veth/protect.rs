//! `limiter protect` before real clients, and what the operator sees of an attack.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use anyhow::{Context, Result};
use limiter_ebpf::abi::state::GlobalState;
use limiter_tests::{
    attacks::{Attack, Shape},
    floods::send_during,
    instance::CONFIG,
    network::CLIENT_V4,
    packet::{Packet, SERVER_V4},
    page,
    process::{Process, run, wait_for},
    site::Site,
    tcp,
    traffic::Sink,
};
use serde_json::Value;

use crate::lab::{Lab, PORT, config, spoofed, ten_a_day};

/// Runs `work` while 5,000 of these packets come in a second, each from another source.
pub fn under<T>(lab: &Lab, packet: impl Fn(u32) -> Packet, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let frames = Vec::from_iter((0..5000).map(|number| packet(number).bytes()));
    send_during(&lab.wire, 5000.0, |_, number| frames.get(number % frames.len()), |_| work())
}

pub fn reflected(number: u32) -> Packet {
    Packet::udp(spoofed(number), 30_000 + number as u16).source_port(389).payload(900)
}

/// Waits for the latest attack to have a rule that drops it.
fn await_stopped(lab: &Lab) -> Result<Value> {
    wait_for("an attack to be stopped", || {
        Ok(lab.limiter.attacks()?.into_iter().next().filter(|attack| attack["dropped_share"].as_f64() > Some(0.9)))
    })
}

#[test]
fn real_clients_are_answered_while_floods_are_stopped_and_a_crowd_is_none() -> Result<()> {
    Site::run(|site| {
        let (_daemon, idle) = (site.limiter.protect()?, AtomicU64::new(0));
        site.measure(Duration::from_secs(4), &idle)?;
        site.crowd.store(10, Ordering::Relaxed);
        site.measure(Duration::from_millis(1500), &idle)?;
        site.crowd.store(1, Ordering::Relaxed);
        assert_eq!(site.limiter.attacks()?, [Value::Null; 0]);
        for shape in [Shape::FixedPayload, Shape::Syn, Shape::FragmentedReflection] {
            let tally = site.withstand(&Attack::new(shape, 1, 5000.0, 20_000), Duration::from_secs(1))?;
            assert!(
                tally.answered_share() >= 0.98 && tally.dropped_share() >= 0.95,
                "{shape:?}: {tally:?}\n{}",
                site.limiter.cli("attacks")?
            );
        }
        Ok(())
    })
}

#[test]
fn an_attack_shows_in_every_view_and_its_rule_outlasts_a_restart() -> Result<()> {
    let (lab, daemon) = Lab::running("metrics = '127.0.0.1:9640'\nallow = '203.0.113.7'\n[protect]")?;
    let events = Process::spawn(&mut lab.limiter.command("events --recent 5 --json"))?;
    let daemon = under(&lab, reflected, || {
        let attack = await_stopped(&lab)?;
        assert_eq!([&attack["active"], &attack["rule"]["source_port"]], [&Value::from(true), &"389".into()]);
        assert!(lab.limiter.cli("attacks")?.contains("UDP reflection from port 389 (CLDAP), "));
        assert!(lab.limiter.cli("status")?.contains("protect-1: lifted in 20s, unless"));
        assert!(
            lab.limiter
                .cli("why 100.64.0.1 udp/9 --source-port 389")?
                .contains("rule \"protect-1\", which is against attack 1")
        );
        assert!(lab.limiter.cli("why 203.0.113.7 udp/9 --source-port 389")?.starts_with("PASS"));
        assert!(page::get(&lab.network.server, 9640, "/metrics")?.1.contains("limiter_attacks_active 1"));
        lab.limiter.attempt("set protect-1 --rate 5/s")?.assert_fails(1, &["is against an attack"]);
        let capture = wait_for("its capture", || Ok(lab.limiter.attacks()?[0]["capture"].as_str().map(String::from)))?;
        assert!(
            run(&mut lab.limiter.script(&format!("tcpdump -nr - -c 1 < {capture}"), ""))?
                .success()?
                .contains(".389 > 192.0.2.1.")
        );

        daemon.kill()?;
        let daemon = lab.limiter.restart()?;
        assert_eq!(lab.limiter.status()?.rule_names(), ["protect-1"]);
        lab.limiter.cli("unset protect-1")?;
        assert!(lab.limiter.status()?.rules.is_empty() && lab.limiter.cli("attacks")?.contains("lifted by a command"));
        Ok(daemon)
    })?;
    assert!(events.stdout()?.contains(r#""kind":"attack-start""#));
    lab.limiter.write(CONFIG, &config(""))?;
    lab.limiter.cli("reload")?;
    daemon.await_logged("attack 1 has ended")?;
    assert_eq!(lab.limiter.attacks()?[0]["active"], false);
    Ok(())
}

#[test]
fn a_rule_lapses_in_the_kernel_and_the_rules_behind_it_go_on() -> Result<()> {
    let (lab, daemon) = Lab::running(&(ten_a_day() + "[protect]"))?;
    under(&lab, reflected, || await_stopped(&lab))?;
    daemon.kill()?;
    let packet = Packet::udp(CLIENT_V4, PORT).source_port(389);
    assert_eq!(lab.inject(&packet, 20)?, 0);

    // The deadline is moved to the past, which saves waiting for it.
    let folder = std::fs::read_dir(lab.limiter.pins())?.flatten().map(|entry| entry.path()).find(|path| path.is_dir());
    let map = aya::maps::MapData::from_pin(folder.context("nothing is pinned")?.join("SHARED"))?;
    let mut shared = aya::maps::Array::<_, [u64; size_of::<GlobalState>() / 8]>::try_from(aya::maps::Map::Array(map))?;
    let (mut words, deadline) = (shared.get(&0, 0)?, std::mem::offset_of!(GlobalState, attack_rules_until) / 8);
    words[deadline] -= Duration::from_secs(22).as_nanos() as u64;
    shared.set(0, &words, 0)?;
    assert_eq!(lab.inject(&packet, 20)?, 10);
    Ok(())
}

#[test]
fn a_spray_spares_the_open_ports_a_container_and_a_port_that_opens_meanwhile() -> Result<()> {
    let (lab, _daemon) = Lab::running("[protect]")?;
    let container = lab.network.add_container(8080, 80)?;
    let _listener = tcp::listen(&container, 80, 8)?;
    lab.connect(SERVER_V4, 8080)??;
    let spray = |number: u32| [Packet::udp, Packet::syn][number as usize % 2](spoofed(number), 10_000 + number as u16);
    under(&lab, spray, || {
        wait_for("two rules", || Ok((lab.limiter.status()?.rules.len() == 2).then_some(())))?;
        assert!(lab.limiter.cli("attacks")?.contains("tcp/22,8080"));
        assert_eq!(lab.send(CLIENT_V4, 50)?, 50);
        let _sink = Sink::new(&lab.network.server, 9001)?;
        wait_for("the new port", || Ok(lab.limiter.cli("attacks")?.contains("9000,9001").then_some(())))
    })
}

#[test]
fn without_protect_suggest_prints_a_rule_that_works_and_top_and_capture_show_what_passes() -> Result<()> {
    let (lab, _daemon) = Lab::running("")?;
    assert!(lab.limiter.cli("suggest --for 300ms")?.starts_with("# Nothing"));
    under(&lab, reflected, || {
        let top: Value = serde_json::from_str(&lab.limiter.cli("top --json --for 300ms")?)?;
        assert_eq!([&top["by"]["source_port"][0]["value"], &top["by"]["length"][0]["value"]], ["udp/389", "928"]);
        assert!(lab.limiter.cli("top --by source-port --for 300ms")?.contains("SOURCE PORT"));
        assert!(lab.limiter.cli("capture --passed -c 5 -w passed.pcapng")?.starts_with("captured 5 packets"));
        assert!(
            lab.limiter
                .cli("replay passed.pcapng --protect -w again.pcapng --json")?
                .contains(r#""passed":{"packets":5,"#)
        );

        let rule =
            wait_for(
                "a suggestion",
                || Ok(Some(lab.limiter.cli("suggest")?).filter(|text| text.contains("[[rule]]"))),
            )?;
        assert_eq!(lab.limiter.status()?.dropped.packets, 0);
        lab.limiter.write(CONFIG, &config(&rule))?;
        lab.limiter.cli("reload")?;
        wait_for("drops", || Ok((lab.limiter.status()?.dropped.packets > 100).then_some(())))
    })
}

#[test]
fn init_writes_rules_for_what_listens_and_they_run() -> Result<()> {
    let lab = Lab::new()?;
    let _servers = (
        lab.listen(22)?,
        lab.listen(443)?,
        Sink::new(&lab.network.server, 53)?,
        lab.network.server.udp([127, 0, 0, 1], 323)?,
    );
    let text = lab.limiter.cli("init")?;
    assert!(text.contains("[protect]") && text.contains("udp/9000\"") && !text.contains("323"), "{text}");
    let _daemon = lab.limiter.start_with(&text)?;
    assert_eq!(lab.limiter.status()?.rule_names(), ["dns", "ssh", "connections", "udp-new"]);
    assert_eq!(lab.send(CLIENT_V4, 2000)?, 2000);
    lab.connect(SERVER_V4, 22)??;
    Ok(())
}
