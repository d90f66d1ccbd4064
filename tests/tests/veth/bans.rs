//! Automatic bans.

use std::{thread, time::Duration};

use anyhow::Result;
use limiter_tests::{
    instance::CONFIG,
    packet::{Packet, SERVER_V4},
    process::wait_for,
    traffic::Sink,
};

use crate::lab::{Lab, PORT, config, ip, rule, spoofed, ten_a_day};

/// A port that no rule names.
const OTHER_PORT: u16 = 9001;

/// The rule of most tests, under which a source's thirtieth packet earns a ban.
pub fn banning(length: &str) -> String {
    format!("{}ban = {{ after = 20, within = '1h', for = '{length}' }}\n", ten_a_day())
}

/// Sends to `PORT`, and counts what arrives.
pub fn offend(lab: &Lab, source: &str, packets: u64) -> Result<u64> {
    lab.inject(&Packet::udp(ip(source), PORT), packets)
}

fn probe_other_port(lab: &Lab, sources: &str) -> Result<String> {
    lab.probe_at(&Sink::new(&lab.network.server, OTHER_PORT)?, OTHER_PORT, sources)
}

#[test]
fn an_offender_is_banned_at_its_threshold_on_every_port_until_it_is_unblocked() -> Result<()> {
    let (lab, daemon) = Lab::running(&banning("1h"))?;
    assert_eq!((offend(&lab, "198.51.100.1", 29)?, offend(&lab, "198.51.100.2", 30)?), (10, 10));
    lab.await_listed(&["ban 198.51.100.2"])?;
    assert_eq!(probe_other_port(&lab, "198.51.100.1 198.51.100.2 198.51.100.3")?, "PDP");

    let (row, status) = (lab.limiter.list()?.remove(0), lab.limiter.status()?);
    assert_eq!(row.origin, "rule main");
    assert!(row.expires_in.is_some_and(|left| (3400.0..=3600.0).contains(&left)), "{row:?}");
    assert_eq!((status.lists.bans, status.reasons["banned"].packets), (1, 1));
    assert!(daemon.log()?.contains("banned 198.51.100.2 for 1h"));

    lab.limiter.cli("unblock 198.51.100.2")?;
    assert_eq!(probe_other_port(&lab, "198.51.100.2")?, "P");
    assert!(lab.listed()?.is_empty());
    Ok(())
}

#[test]
fn an_ipv6_ban_covers_the_whole_64() -> Result<()> {
    let (lab, _daemon) = Lab::running(&banning("1h"))?;
    assert_eq!((offend(&lab, "2001:db8:1:1::1", 15)?, offend(&lab, "2001:db8:1:1::2", 15)?), (10, 0));
    lab.await_listed(&["ban 2001:db8:1:1::/64"])?;
    assert_eq!(probe_other_port(&lab, "2001:db8:1:1::ffff 2001:db8:1:2::1")?, "DP");
    lab.limiter.cli("unblock 2001:db8:1:1::2")?;
    assert_eq!(probe_other_port(&lab, "2001:db8:1:1::ffff")?, "P");
    Ok(())
}

#[test]
fn each_repeat_doubles_the_ban_up_to_its_max() -> Result<()> {
    let (lab, daemon) = Lab::running(&(ten_a_day() + "ban = { after = 20, within = '1h', for = '1s', max = '3s' }"))?;
    let lengths = wait_for("three bans", || {
        offend(&lab, "198.51.100.1", 30)?;
        let log = daemon.log()?;
        let length = |line: &str| Some(line.split_once("banned 198.51.100.1 for ")?.1.split_once(':')?.0.to_owned());
        Ok(Some(log.lines().filter_map(length).collect::<Vec<_>>()).filter(|lengths| lengths.len() >= 3))
    })?;
    assert_eq!(lengths[..3], ["1s", "2s", "3s"]);
    Ok(())
}

#[test]
fn a_ban_ends_by_itself_with_the_daemon_dead() -> Result<()> {
    let (lab, daemon) = Lab::running(&banning("5s"))?;
    offend(&lab, "198.51.100.1", 30)?;
    lab.await_listed(&["ban 198.51.100.1"])?;
    daemon.kill()?;
    assert_eq!(probe_other_port(&lab, "198.51.100.1")?, "D");
    wait_for("the ban to end", || Ok((probe_other_port(&lab, "198.51.100.1")? == "P").then_some(())))
}

#[test]
fn a_rule_that_observes_names_whom_it_would_ban() -> Result<()> {
    let (lab, daemon) = Lab::running(&(banning("1h") + "action = 'observe'"))?;
    assert_eq!(offend(&lab, "198.51.100.1", 30)?, 30);
    lab.await_listed(&["would-ban 198.51.100.1"])?;
    assert_eq!(offend(&lab, "198.51.100.1", 30)?, 30);
    assert!(daemon.log()?.contains("would ban 198.51.100.1"));
    let status = lab.limiter.status()?;
    assert_eq!((status.lists.bans, status.dropped.packets, status.rule("main").limited.packets), (0, 0, 50));
    Ok(())
}

#[test]
fn a_banned_client_still_reaches_ssh() -> Result<()> {
    let (lab, _daemon) = Lab::running(&banning("1h"))?;
    let _sshd = lab.listen(22)?;
    offend(&lab, "192.0.2.2", 30)?;
    lab.await_listed(&["ban 192.0.2.2"])?;
    lab.connect(SERVER_V4, 22)??;
    assert_eq!(probe_other_port(&lab, "192.0.2.2")?, "D");
    Ok(())
}

#[test]
fn a_ban_covers_a_management_port_only_if_its_rule_names_it() -> Result<()> {
    let guard = rule("guard", "udp/9001", "10/day") + "ban = { after = 20, within = '1h', for = '1h' }";
    let (lab, _daemon) = Lab::running(&format!("management = 'udp/9001'\n{}{guard}", banning("1h")))?;
    offend(&lab, "198.51.100.1", 30)?;
    lab.inject(&Packet::udp(ip("198.51.100.2"), OTHER_PORT), 30)?;
    lab.await_listed(&["ban 198.51.100.1", "ban 198.51.100.2"])?;
    lab.limiter.cli("set guard --rate 1000/s")?;
    assert_eq!(probe_other_port(&lab, "198.51.100.1 198.51.100.2 198.51.100.3")?, "PDP");
    Ok(())
}

#[test]
fn a_resolver_and_a_gateway_are_limited_but_never_banned() -> Result<()> {
    let lab = Lab::new()?;
    lab.network.server.ip("route add default via 192.0.2.254")?;
    lab.limiter.write(CONFIG, &config(&banning("1h")))?;
    let _daemon = lab.restart_with_resolver("198.51.100.53")?;
    for source in ["198.51.100.53", "192.0.2.254", "198.51.100.1"] {
        assert_eq!(offend(&lab, source, 100)?, 10);
    }
    lab.await_listed(&["ban 198.51.100.1"])?;
    assert_eq!(probe_other_port(&lab, "198.51.100.53 192.0.2.254 198.51.100.1")?, "PPD");
    Ok(())
}

#[test]
fn a_ban_of_a_subnet_spares_the_host_its_gateway_its_resolver_and_the_allowed() -> Result<()> {
    let lab = Lab::new()?;
    lab.network.server.ip("route add default via 192.0.2.254")?;
    lab.limiter.write(CONFIG, &config(&format!("allow = '192.0.2.10'\n{}per = 'subnet'", banning("1h"))))?;
    let _daemon = lab.restart_with_resolver("192.0.2.53")?;
    offend(&lab, "192.0.2.77", 30)?;
    lab.await_listed(&["ban 192.0.2.0/24", "allow 192.0.2.10"])?;
    assert_eq!(probe_other_port(&lab, "192.0.2.78 192.0.2.53 192.0.2.254 192.0.2.10")?, "DPPP");

    // The stack drops a packet from its own address, so only the counters show that the limiter did not.
    let banned = || anyhow::Ok(lab.limiter.status()?.reasons["banned"].packets);
    let before = banned()?;
    probe_other_port(&lab, "192.0.2.1 192.0.2.79")?;
    assert_eq!(banned()? - before, 1);
    Ok(())
}

#[test]
fn a_rule_that_is_set_live_bans_and_its_bans_outlast_it() -> Result<()> {
    let (lab, _daemon) = Lab::running(&ten_a_day())?;
    lab.limiter.write(CONFIG, &config(&banning("1h")))?;
    lab.limiter.cli("reload")?;
    offend(&lab, "198.51.100.1", 30)?;
    lab.await_listed(&["ban 198.51.100.1"])?;
    lab.limiter.cli("unset main")?;
    assert_eq!(lab.probe("198.51.100.1 198.51.100.2")?, "DP");
    Ok(())
}

#[test]
fn a_flood_bans_its_real_offenders_alone_and_then_the_daemon_idles() -> Result<()> {
    const OFFENDERS: u32 = 1000;
    let (lab, daemon) = Lab::running(&banning("1h"))?;
    for n in 0..OFFENDERS {
        lab.wire.send(&Packet::udp(spoofed(n), PORT).bytes(), 30)?;
        (0..30).try_for_each(|i| lab.wire.send(&Packet::udp(spoofed(OFFENDERS + 30 * n + i), PORT).bytes(), 1))?;
    }
    wait_for("every ban", || Ok((lab.limiter.status()?.lists.bans >= OFFENDERS.into()).then_some(())))?;
    assert_eq!(lab.listed()?, (0..OFFENDERS).map(|n| format!("ban {}", spoofed(n))).collect::<Vec<_>>());
    assert!(daemon.log()?.lines().count() < OFFENDERS as usize, "the log names every ban");

    // One that polls wakes often, and one that spins never sleeps.
    let usage = || anyhow::Ok((daemon.statistic("voluntary_ctxt_switches")?, daemon.cpu_time()?));
    wait_for("a second in which the daemon idles", || {
        let before = usage()?;
        thread::sleep(Duration::from_secs(1));
        let after = usage()?;
        Ok((after.0 - before.0 <= 4 && after.1 - before.1 < Duration::from_millis(50)).then_some(()))
    })
}
