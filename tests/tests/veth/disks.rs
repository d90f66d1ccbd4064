//! A disk that is full or read-only, and a store that is damaged.

use std::{fs, io::ErrorKind, path::Path};

use anyhow::Result;
use limiter_tests::{
    daemon::Daemon,
    instance::CONFIG,
    network::CLIENT_V4,
    process::{Signal, wait_for},
};

use crate::{
    bans::{banning, offend},
    lab::{Lab, config, spoofed},
    trials::footprint::Footprint,
};

/// Starts a daemon that has a small disk of its own at `folder`, with the files that were there.
fn on_small_disk(lab: &Lab, folder: &Path) -> Result<Daemon> {
    lab.limiter.write(CONFIG, &config(&banning("1h")))?;
    let folder = folder.display();
    // The shell stays in the folder that the mount hides.
    lab.limiter.restart_after(&format!(
        "mkdir -p {folder}; (cd {folder}; mount -t tmpfs -o size=64k tmpfs {folder}; cp -a . {folder}); cd \"$PWD\""
    ))
}

fn fill(ballast: &Path) {
    assert_eq!(fs::write(ballast, [1; 128 << 10]).map_err(|error| error.kind()), Err(ErrorKind::StorageFull));
}

#[test]
fn a_full_disk_fails_commands_but_not_bans_and_those_are_stored_once_there_is_room() -> Result<()> {
    let lab = Lab::new()?;
    let daemon = on_small_disk(&lab, &lab.limiter.store())?;
    let disk = daemon.view(&lab.limiter.store());
    fill(&disk.join("ballast"));
    lab.limiter.attempt("block 203.0.113.1")?.assert_fails(1, &["store.jsonl", "no space"]);
    offend(&lab, "198.51.100.1", 30)?;
    lab.await_listed(&["ban 198.51.100.1"])?;
    assert_eq!(lab.probe("203.0.113.1")?, "P");
    daemon.await_logged("No space")?;

    fs::remove_file(disk.join("ballast"))?;
    let stored = || fs::read_to_string(disk.join("store.jsonl")).unwrap_or_default();
    wait_for("the ban to be stored", || Ok(stored().contains("198.51.100.1").then_some(())))?;

    // This one fills the file's last page before it fails.
    fill(&disk.join("ballast"));
    let (before, many) = (stored(), (0..1000).map(|n| format!(" {}", spoofed(n))).collect::<String>());
    lab.limiter.attempt(&format!("block{many}"))?.assert_fails(1, &["store.jsonl", "no space"]);
    assert_eq!((stored(), lab.listed()?), (before, vec!["ban 198.51.100.1".to_owned()]));
    Ok(())
}

#[test]
fn a_rule_that_a_full_disk_cannot_take_changes_neither_the_file_nor_the_limit() -> Result<()> {
    let lab = Lab::new()?;
    let daemon = on_small_disk(&lab, lab.limiter.folder())?;
    let disk = daemon.view(lab.limiter.folder());
    fill(&disk.join("ballast"));
    lab.limiter.attempt("set main --rate 20/day")?.assert_fails(1, &[CONFIG, "no space"]);
    assert_eq!(fs::read_to_string(disk.join(CONFIG))?, config(&banning("1h")));
    assert_eq!((fs::read_dir(&disk)?.count(), lab.send(CLIENT_V4, 15)?), (2, 10));
    fs::remove_file(disk.join("ballast"))?;
    lab.limiter.cli("set main --rate 20/day")?;
    assert_eq!(lab.send(CLIENT_V4, 25)?, 20);
    Ok(())
}

#[test]
fn on_a_read_only_disk_refused_changes_leave_nothing_behind_and_brief_ones_work() -> Result<()> {
    let lab = Lab::new()?;
    lab.limiter.write(CONFIG, &config(&banning("1h")))?;
    let daemon = lab.limiter.restart_after("mount --bind -o ro \"$PWD\" \"$PWD\"; cd \"$PWD\"")?;
    let footprint = Footprint::of(&lab.limiter, &daemon)?;
    for cells in 20..23 {
        // Each needs a program of its own.
        let words = format!("set main --algorithm sliding-window --cells {cells}");
        lab.limiter.attempt(&words)?.assert_fails(1, &[CONFIG, "read-only"]);
    }
    footprint.await_again(&lab.limiter, &daemon)?;
    lab.limiter.cli("set main --rate 20/day --for 1h")?;
    assert_eq!(lab.send(CLIENT_V4, 25)?, 20);
    Ok(())
}

#[test]
fn a_store_that_is_removed_or_emptied_under_the_daemon_is_written_again() -> Result<()> {
    let (lab, mut daemon) = Lab::running("")?;
    let file = lab.limiter.store().join("store.jsonl");
    let harms: [&dyn Fn() -> std::io::Result<()>; 2] =
        [&|| fs::remove_dir_all(lab.limiter.store()), &|| fs::write(&file, "")];
    for (round, harm) in (1..).zip(harms) {
        lab.limiter.cli(&format!("block 203.0.{round}.1"))?;
        harm()?;
        lab.limiter.cli(&format!("block 203.0.{round}.2"))?;
        wait_for("the store to be whole", || Ok(fs::read_to_string(&file)?.contains("203.0.1.1").then_some(())))?;
        daemon.kill()?;
        daemon = lab.limiter.restart()?;
        assert_eq!(lab.listed()?.len(), 2 * round);
    }
    Ok(())
}

#[test]
fn a_damaged_store_gives_up_only_its_damaged_lines_and_is_mended() -> Result<()> {
    let (lab, mut daemon) = Lab::running(&banning("1h"))?;
    (1..=3).try_for_each(|n| lab.limiter.cli(&format!("block 203.0.113.{n} --for 1h")).map(drop))?;
    let file = lab.limiter.store().join("store.jsonl");
    let (whole, mut random) = (fs::read_to_string(&file)?, fastrand::Rng::with_seed(1));
    let noise = std::iter::repeat_with(|| random.u8(..)).take(100_000).collect();
    let damages: [(Vec<u8>, _); 4] = [
        (whole.replace("203.0.113.2", "\0\0\0").into(), "DPD"),
        (whole.replacen("version", "\u{1b}[2J", 1).into(), "DDD"),
        (vec![0; 4096], "PPP"),
        (noise, "PPP"),
    ];
    for (damaged, fates) in damages {
        daemon.stop(Signal::TERM)?;
        fs::write(&file, &damaged)?;
        daemon = lab.limiter.restart()?;
        daemon.assert_logged(&["store.jsonl is damaged", "store.damaged"]);
        assert_eq!(lab.probe("203.0.113.1 203.0.113.2 203.0.113.3")?, fates);
        assert!(fs::read(file.with_extension("damaged"))? == damaged);
        wait_for("the store to be mended", || Ok((fs::read(&file)? != damaged).then_some(())))?;
    }
    daemon.kill()?;
    assert!(!lab.limiter.restart()?.log()?.contains("damaged"));
    Ok(())
}

#[test]
fn a_store_that_cannot_be_read_stops_a_takeover_and_lifts_nothing() -> Result<()> {
    let (lab, daemon) = Lab::running("")?;
    lab.limiter.cli("block 203.0.113.1")?;
    daemon.kill()?;
    let (file, run) = (lab.limiter.store().join("store.jsonl"), format!("run --config {CONFIG}"));
    fs::write(&file, "{\"version\":2}\n")?;
    lab.limiter.attempt(&run)?.assert_fails(1, &["store.jsonl", "format 2", "upgrade"]);
    fs::remove_file(&file)?;
    fs::create_dir(&file)?;
    lab.limiter.attempt(&run)?.assert_fails(1, &["cannot read", "store.jsonl"]);
    assert_eq!(lab.probe("203.0.113.1 203.0.113.2")?, "DP");
    Ok(())
}
