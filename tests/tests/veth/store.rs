//! What outlives the daemon, and the machine.

use std::{
    fs,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use limiter_ebpf::abi::bans::MAX_BANS;
use limiter_tests::{
    process::{Signal, wait_for},
    traffic::Sink,
};

use crate::{
    bans::{banning, offend},
    lab::{Lab, PORT, config, spoofed},
};

#[test]
fn blocks_allows_and_bans_keep_their_expiry_through_a_crash_a_restart_and_a_reboot() -> Result<()> {
    let (lab, mut daemon) = Lab::running(&banning("1h"))?;
    offend(&lab, "198.51.100.1", 30)?;
    offend(&lab, "198.51.100.2", 30)?;
    lab.await_listed(&["ban 198.51.100.1", "ban 198.51.100.2"])?;
    for words in ["unblock 198.51.100.2", "block 203.0.113.0/24 --for 2h --reason scans", "allow 203.0.113.7"] {
        lab.limiter.cli(words)?;
    }
    let before = lab.limiter.list()?;
    // SIGTERM leaves nothing in the kernel, as a reboot does.
    for signal in [Signal::KILL, Signal::USR2, Signal::TERM] {
        daemon.stop(signal)?;
        daemon = lab.limiter.restart()?;
        let after = lab.limiter.list()?;
        assert_eq!(lab.listed()?, ["ban 198.51.100.1", "allow 203.0.113.7", "block 203.0.113.0/24"]);
        for (before, after) in before.iter().zip(&after) {
            assert_eq!((&before.origin, &before.reason), (&after.origin, &after.reason));
            // Each is rounded to a second, from clocks that are a tick apart.
            let second = |at: &String| humantime::parse_rfc3339(at).expect("a time");
            let [old, new] = [before, after].map(|row| row.expires_at.as_ref().map(second));
            let gap = old.zip(new).map(|(old, new)| old.max(new).duration_since(old.min(new)).expect("in order"));
            assert!(gap.map_or(old == new, |gap| gap.as_secs() <= 1), "{before:?} became {after:?}");
        }
        assert_eq!(lab.probe("203.0.113.1 203.0.113.7 198.51.100.1")?, "DPD");
        assert_eq!(lab.limiter.status()?.rule("main").limited.packets, if signal == Signal::TERM { 0 } else { 40 });
    }
    Ok(())
}

#[test]
fn a_command_that_cannot_be_stored_changes_nothing() -> Result<()> {
    let (lab, daemon) = Lab::running(&banning("1h"))?;
    lab.limiter.cli("block 203.0.113.1")?;
    daemon.kill()?;
    let _daemon = lab.limiter.restart_after(&format!("mount --bind -o ro {0} {0}", lab.limiter.store().display()))?;
    for words in ["block 203.0.113.2", "unblock 203.0.113.1", "allow 203.0.113.1"] {
        lab.limiter.attempt(words)?.assert_fails(1, &["store.jsonl", "read-only"]);
    }
    // The next change must not carry the failed ones with it.
    lab.limiter.cli("set other --match udp/53 --rate 1/s")?;
    assert_eq!(lab.probe("203.0.113.1 203.0.113.2")?, "DP");

    offend(&lab, "198.51.100.1", 30)?;
    lab.await_listed(&["ban 198.51.100.1", "block 203.0.113.1"])
}

#[test]
fn a_write_that_a_crash_cut_short_costs_nothing_else() -> Result<()> {
    let (lab, daemon) = Lab::running("")?;
    lab.limiter.cli("block 203.0.113.1")?;
    daemon.kill()?;
    let file = lab.limiter.store().join("store.jsonl");
    fs::write(&file, fs::read_to_string(&file)? + r#"{"add":{"kind":"block","ranges":["203.0.1"#)?;
    let daemon = lab.limiter.restart()?;
    lab.limiter.cli("block 203.0.113.2")?;
    daemon.stop(Signal::TERM)?;
    let _daemon = lab.limiter.restart()?;
    assert_eq!(lab.probe("203.0.113.1 203.0.113.2 203.0.113.3")?, "DDP");
    Ok(())
}

#[test]
fn a_ban_table_that_is_full_of_spoofed_sources_makes_room_for_an_offender() -> Result<()> {
    let lab = Lab::new()?;
    let until = (SystemTime::UNIX_EPOCH.elapsed()? + Duration::from_secs(3600)).as_millis();
    let terms = format!(r#""rule":"main","length_ms":3600000,"until":{until},"forgotten":{until},"spoofable":true"#);
    let bans: String =
        (1..MAX_BANS).map(|n| format!("{{\"ban\":{{\"range\":\"{}\",{terms}}}}}\n", spoofed(n))).collect();
    fs::create_dir_all(lab.limiter.store())?;
    fs::write(lab.limiter.store().join("store.jsonl"), "{\"version\":1}\n".to_owned() + &bans)?;
    let daemon = lab.limiter.start_with(&config(&banning("1h")))?;
    let other = Sink::new(&lab.network.server, PORT + 1)?;
    let sources = format!("{} {} 198.51.100.1 198.51.100.2", spoofed(1), spoofed(MAX_BANS - 1));
    let await_fates =
        |fates| wait_for(fates, || Ok((lab.probe_at(&other, PORT + 1, &sources)? == fates).then_some(())));

    assert_eq!(offend(&lab, "198.51.100.1", 30)?, 10);
    await_fates("DDDP")?;
    assert_eq!(offend(&lab, "198.51.100.2", 30)?, 10);
    await_fates("PDDD")?;
    assert_eq!(lab.limiter.status()?.lists.bans, u64::from(MAX_BANS));

    daemon.kill()?;
    let _daemon = lab.limiter.start_with(&config(&banning("1h")))?;
    await_fates("PDDD")
}
