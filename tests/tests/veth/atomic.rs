//! No packet meets half of a change, or no rules at all.

use anyhow::Result;
use limiter_tests::{instance::CONFIG, network::CLIENT_V4, packet::Packet, traffic::Sink};

use crate::lab::{Lab, PORT, config, rule, ten_a_day};

const CHANGES: u64 = 10;

/// While `work` runs, a flooder that has used up `main` gets nothing more, a client within `roomy`
/// loses nothing, and every packet is counted.
fn assert_no_gap(lab: &Lab, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let polite = Sink::new(&lab.network.server, PORT + 1)?;
    assert_eq!(lab.send(CLIENT_V4, 10)?, 10);
    let packets = [Packet::udp(CLIENT_V4, PORT), Packet::udp(CLIENT_V4, PORT + 1)];
    let sent = lab.under_traffic(&packets, work)?;
    assert!(sent > CHANGES, "only {sent} packets met the changes");
    assert_eq!((lab.sink.count()?, polite.count()?), (0, sent));
    let status = lab.limiter.status()?;
    assert_eq!(status.rule("main").packets(), (10, sent));
    assert_eq!(status.rule("roomy").packets(), (sent, 0));
    Ok(())
}

fn rules() -> String {
    ten_a_day() + &rule("roomy", "udp/9001", "1M/s")
}

#[test]
fn set_and_unset_leave_no_gap() -> Result<()> {
    let (lab, _daemon) = Lab::running(&rules())?;
    assert_no_gap(&lab, || {
        for n in 1..=CHANGES {
            lab.limiter.cli(&format!("set roomy --rate {}M/s", n + 1))?;
            let other = if n % 2 == 1 { "set extra --match udp --rate 1M/s" } else { "unset extra" };
            lab.limiter.cli(other)?;
        }
        Ok(())
    })
}

#[test]
fn reloads_that_move_the_rules_leave_no_gap() -> Result<()> {
    let (lab, _daemon) = Lab::running(&rules())?;
    assert_no_gap(&lab, || {
        for n in 1..=CHANGES {
            let filler = |port| rule(&format!("filler-{port}"), &format!("udp/{port}"), "1/day");
            let fillers: String = (1..=n % 4 * 7).map(filler).collect();
            lab.limiter.write(CONFIG, &config(&(fillers + &rules())))?;
            lab.limiter.cli("reload")?;
        }
        Ok(())
    })
}

#[test]
fn crashes_and_takeovers_leave_no_gap() -> Result<()> {
    let (lab, daemon) = Lab::running(&rules())?;
    let mut daemon = Some(daemon);
    assert_no_gap(&lab, || {
        for _ in 0..CHANGES / 2 {
            daemon.take().expect("one is running").kill()?;
            daemon = Some(lab.limiter.restart()?);
        }
        Ok(())
    })
}

#[test]
fn when_one_rule_replaces_another_every_packet_meets_one_of_them() -> Result<()> {
    let only = |n| rule(&format!("rule-{n}"), "udp/9000", "1/day");
    let (lab, _daemon) = Lab::running(&only(0))?;
    let sent = lab.under_traffic(&[Packet::udp(CLIENT_V4, PORT)], || {
        (1..=CHANGES).try_for_each(|n| {
            lab.limiter.write(CONFIG, &config(&only(n)))?;
            lab.limiter.cli("reload").map(drop)
        })
    })?;
    // Each rule admits one packet at most, so any more met no rule.
    let arrived = lab.sink.count()?;
    assert!(sent > 2 * CHANGES && (1..=CHANGES + 1).contains(&arrived), "{arrived} of {sent}");
    assert_eq!(lab.limiter.status()?.dropped.packets, sent - arrived);
    Ok(())
}
