//! Blocks and bans that cross between hosts.

use anyhow::Result;
use limiter_tests::{instance::CONFIG, packet::SERVER_V4, process::run};

use super::{Fleet, await_status, section};
use crate::{
    bans::{banning, offend},
    lab::config,
};

#[test]
fn a_block_and_a_ban_reach_every_host_with_their_time_and_any_host_can_lift_them() -> Result<()> {
    let mut fleet = Fleet::new("")?;
    // Only this host has a rule that bans.
    fleet.hosts[0].limiter.write(CONFIG, &(config(&banning("1h")) + &section(0)))?;
    fleet.hosts[0].limiter.cli("reload")?;
    offend(&fleet.hosts[0], "198.51.100.2", 30)?;
    fleet.hosts[1].limiter.cli("block 203.0.113.0/24 --for 2h --reason scanner")?;
    fleet.add("")?;
    fleet.await_listed(&["ban 198.51.100.2", "block 203.0.113.0/24"])?;
    for host in &fleet.hosts[2..] {
        assert_eq!(host.probe("198.51.100.2 203.0.113.9 198.51.100.3")?, "DDP");
        let rows = host.limiter.list()?;
        assert_eq!([&rows[0].origin, &rows[1].origin], ["rule main on h0", "command on h1"]);
        assert_eq!(rows[1].reason.as_deref(), Some("scanner"));
        for (row, length) in rows.iter().zip([3600.0, 7200.0]) {
            assert!((length - 100.0..length + 2.0).contains(&row.expires_in.unwrap()), "{row:?}");
        }
    }

    fleet.hosts[3].limiter.cli("unblock 198.51.100.2 203.0.113.0/24")?;
    fleet.await_listed(&[])?;
    assert_eq!(fleet.hosts[1].probe("198.51.100.2 203.0.113.9")?, "PP");
    Ok(())
}

#[test]
fn what_one_host_forces_never_cuts_another_off() -> Result<()> {
    let fleet = Fleet::new("")?;
    let (origin, other) = (&fleet.hosts[0], &fleet.hosts[1]);
    other.network.server.ip("route add default via 192.0.2.77")?;
    other.limiter.cli("allow 192.0.2.88")?;
    assert!(origin.limiter.attempt("block 0.0.0.0/1 --force")?.stderr.contains("stays on this host"));
    origin.limiter.cli(&format!("block {SERVER_V4}/24 --force"))?;
    other.await_listed(&["allow 192.0.2.88", "block 192.0.2.0/24"])?;
    assert_eq!(other.probe("192.0.2.77 192.0.2.88 192.0.2.99 100.64.0.1")?, "PPDP");
    Ok(())
}

#[test]
fn no_block_or_ban_falls_on_the_store() -> Result<()> {
    let fleet = Fleet::new(&banning("1h"))?;
    let (origin, other) = (&fleet.hosts[0], &fleet.hosts[1]);
    origin.limiter.attempt("block 10.77.0.0/24")?.assert_fails(1, &["the fleet's store"]);
    // The second host reaches the store at 10.77.1.1, which the first does not know.
    offend(origin, "10.77.0.1", 30)?;
    offend(origin, "10.77.1.1", 30)?;
    origin.await_listed(&["ban 10.77.1.1"])?;
    origin.limiter.cli("block 10.77.1.0/24")?;
    other.await_listed(&["block 10.77.1.0/24"])?;
    assert_eq!(other.probe("10.77.1.1 10.77.1.9")?, "PD");
    Ok(())
}

#[test]
fn hosts_agree_after_a_partition_and_a_store_that_comes_back_empty() -> Result<()> {
    let mut fleet = Fleet::new("")?;
    fleet.hosts[0].limiter.cli("block 198.51.100.1 198.51.100.2")?;
    fleet.await_listed(&["block 198.51.100.1", "block 198.51.100.2"])?;

    fleet.store.cut_off(&[2])?;
    fleet.hosts[1].limiter.cli("unblock 198.51.100.1")?;
    fleet.hosts[0].await_listed(&["block 198.51.100.2"])?;
    await_status(&fleet.hosts[2], "connected", false)?;
    assert!(fleet.hosts[2].limiter.attempt("block 198.51.100.3")?.stderr.contains("hear of this later"));
    fleet.reboot(2)?;

    // The host that missed the lift is the first to fill the store.
    fleet.store.cut_off(&[0, 1, 2])?;
    fleet.store.start("")?;
    fleet.store.cut_off(&[0, 1])?;
    await_status(&fleet.hosts[2], "connected", true)?;
    fleet.store.cut_off(&[])?;
    fleet.await_listed(&["block 198.51.100.2", "block 198.51.100.3"])?;

    fleet.store.call(&["FLUSHALL"])?;
    fleet.add("")?;
    fleet.await_listed(&["block 198.51.100.2", "block 198.51.100.3"])
}

#[test]
fn twenty_thousand_blocks_cross_at_once() -> Result<()> {
    let fleet = Fleet::new("")?;
    let origin = &fleet.hosts[0].limiter;
    origin.write("many", &(0..20_000).map(|n| format!("{}\n", crate::lab::spoofed(2 * n))).collect::<String>())?;
    run(&mut origin.script("\"$@\" < many", "block - --for 1h"))?.success()?;
    let other = &fleet.hosts[2];
    limiter_tests::process::wait_for("all blocks", || {
        Ok((other.limiter.status()?.lists.blocks == 20_000).then_some(()))
    })?;
    assert_eq!(other.probe("100.64.0.0 100.64.0.1 100.64.156.62")?, "DPD");
    Ok(())
}

#[test]
fn hosts_whose_clocks_differ_by_days_agree_on_the_time_left() -> Result<()> {
    let mut fleet = Fleet::new("")?;
    fleet.daemons.remove(1).kill()?;
    let library = "/usr/lib/*/faketime/libfaketimeMT.so.1";
    let skewed =
        format!("export LD_PRELOAD=$(ls {library}) FAKETIME=-3d DONT_FAKE_MONOTONIC=1; test -n \"$LD_PRELOAD\"");
    fleet.daemons.push(fleet.hosts[1].limiter.restart_after(&skewed)?);
    fleet.hosts[0].limiter.cli("block 198.51.100.1 --for 1h")?;
    fleet.hosts[1].limiter.cli("block 198.51.100.2 --for 1h")?;
    fleet.await_listed(&["block 198.51.100.1", "block 198.51.100.2"])?;
    let rows = [fleet.hosts[0].limiter.list()?, fleet.hosts[1].limiter.list()?];
    assert_ne!(rows[0][0].expires_at.as_ref().unwrap()[..10], rows[1][0].expires_at.as_ref().unwrap()[..10]);
    assert!(rows.iter().flatten().all(|row| (3500.0..3602.0).contains(&row.expires_in.unwrap())), "{rows:?}");
    // The host that is behind still replaces what came before.
    fleet.hosts[1].limiter.cli("unblock 198.51.100.1")?;
    fleet.await_listed(&["block 198.51.100.2"])
}

#[test]
fn nonsense_in_the_store_is_left_out_and_the_rest_goes_on() -> Result<()> {
    let mut fleet = Fleet::new("")?;
    let record = |range: &str, host: &str| {
        let entry = serde_json::json!({ "until": 1u64 << 53 });
        let target = serde_json::json!({ "block": range });
        serde_json::json!({ "time": 1, "target": target, "sanction": entry, "host": host, "kept_until": 1u64 << 53 })
    };
    let records = [record("198.51.100.7", "x"), record("0.0.0.0/0", "x"), record("198.51.100.8", "\x1b[2J"), 7.into()];
    for record in records {
        fleet.store.call(&["ZADD", "limiter:{edge}:records", "+inf", &record.to_string()])?;
    }
    for words in
        ["HSET reports x {", "HSET grants y 1", "SET plan [", "SET rules {}", "SET rules-time 5", "SET epoch 1"]
    {
        let words = words.replacen(' ', " limiter:{edge}:", 1);
        fleet.store.call(&words.split(' ').collect::<Vec<_>>())?;
    }
    fleet.await_listed(&["block 198.51.100.7"])?;
    fleet.daemons[0].assert_logged(&["ignored 4 records"]);
    fleet.add("")?;
    fleet.await_all("size", 4)
}

#[test]
fn no_host_shortens_or_lifts_another_s_block_but_by_a_bare_unblock() -> Result<()> {
    let mut fleet = Fleet::new("")?;
    fleet.hosts[0].limiter.cli("block 198.51.100.1 --for 7days")?;
    fleet.hosts[0].limiter.cli("block 198.51.100.2 --for 7days --owner jail")?;
    fleet.await_listed(&["block 198.51.100.1", "block 198.51.100.2"])?;
    fleet.hosts[1].limiter.cli("block 198.51.100.1 --for 1s")?;
    fleet.hosts[1].limiter.cli("block 198.51.100.2 --for 1h --owner jail")?;
    fleet.await_listed(&["block 198.51.100.1", "block 198.51.100.2", "block 198.51.100.2"])?;
    fleet.hosts[1].limiter.cli("unblock 198.51.100.2 --owner jail")?;
    fleet.add("")?;
    fleet.await_listed(&["block 198.51.100.1", "block 198.51.100.2"])?;
    for host in &fleet.hosts {
        assert!(host.limiter.list()?.iter().all(|row| row.expires_in > Some(600_000.0)));
    }
    fleet.hosts[3].limiter.cli("unblock 198.51.100.1 198.51.100.2")?;
    fleet.await_listed(&[])
}
