//! `limiter events`.

use anyhow::Result;
use limiter_tests::{
    instance::CONFIG,
    network::CLIENT_V4,
    packet::Packet,
    process::{Process, Signal, wait_for},
};
use serde_json::Value;

use crate::lab::{Lab, PORT, rule, spoofed};

/// A reader that is known to be connected. Its first event is a reload.
fn follow(lab: &Lab, flags: &str) -> Result<Process> {
    lab.limiter.cli("reload")?;
    let reader = Process::spawn(&mut lab.limiter.command(&format!("events --recent 1 {flags}")))?;
    await_text(&reader, "reloaded")?;
    Ok(reader)
}

fn await_text(reader: &Process, text: &str) -> Result<String> {
    wait_for(text, || Ok(Some(reader.stdout()?).filter(|all| all.contains(text) && all.ends_with('\n'))))
}

#[test]
fn events_follow_bans_changes_and_reloads() -> Result<()> {
    let (lab, daemon) = Lab::running(&(rule("main", "udp/9000", "10/day") + "ban = { after = 5, for = '200ms' }"))?;
    let (mut json, text) = (follow(&lab, "--json")?, follow(&lab, "")?);
    lab.send(CLIENT_V4, 15)?;
    await_text(&json, "has expired")?;
    lab.limiter.cli("block 203.0.113.9")?;
    lab.limiter.cli("set main --rate 20/day")?;
    lab.limiter.write(CONFIG, "nonsense")?;
    lab.limiter.attempt("reload")?.assert_fails(1, &[]);

    let lines = await_text(&json, "reload-failed")?;
    let events = lines.lines().skip(2).map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    let seen: Vec<_> = events.iter().map(|event| [&event["kind"], &event["subject"]]).collect();
    let expected = [
        ["ban", "192.0.2.2"],
        ["unban", "192.0.2.2"],
        ["block", "203.0.113.9"],
        ["rule", "main"],
        ["reload-failed", "configuration"],
    ];
    assert_eq!(seen, expected);
    await_text(&text, "banned 192.0.2.2 for 1s: rule \"main\"")?;

    daemon.stop(Signal::TERM)?.success()?;
    json.wait()?.assert_fails(1, &["stopped"]);
    Ok(())
}

#[test]
fn a_reader_that_stalls_holds_up_nothing_and_is_told_what_it_lost() -> Result<()> {
    const BANS: u32 = 10_000;
    let (lab, _daemon) = Lab::running(&(rule("main", "udp/9000", "1/day") + "ban = { after = 2, for = '1h' }"))?;
    let mut reader = follow(&lab, "--json")?;
    reader.signal(Signal::STOP)?;
    wait_for("the bans", || {
        (0..BANS).try_for_each(|n| lab.wire.send(&Packet::udp(spoofed(n), PORT).bytes(), 3))?;
        Ok((lab.limiter.list()?.len() == BANS as usize).then_some(()))
    })?;
    lab.limiter.cli("block 203.0.113.9")?;
    reader.signal(Signal::CONT)?;

    let lines = await_text(&reader, "blocked 203.0.113.9")?;
    let events = lines.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    let of = |kind: &'static str| events.iter().filter(move |event| event["kind"] == kind);
    let lost: usize = of("lost").filter_map(|event| event["subject"].as_str()?.parse::<usize>().ok()).sum();
    assert!(lost > 0);
    assert_eq!(lost + of("ban").count(), BANS as usize);
    Ok(())
}
