//! List files that are bad, too wide, missing or very long.

use std::fs;

use anyhow::Result;
use limiter_tests::{
    instance::CONFIG,
    network::DEVICE,
    page,
    process::{Process, run, wait_for},
};
use serde_json::Value;

use crate::lab::{Lab, config, spoofed, ten_a_day};

fn with_feed(text: &str, more: &str) -> Result<Lab> {
    let lab = Lab::new()?;
    lab.limiter.write("feed.txt", text)?;
    lab.limiter.write(CONFIG, &config(&format!("block_files = 'feed.txt'\n{more}")))?;
    Ok(lab)
}

#[test]
fn an_absurdly_wide_entry_is_refused_unless_it_is_meant() -> Result<()> {
    let lab = with_feed("198.51.100.1\n224.0.0.0/3\n8000::/1\n3000::/4\n", "")?;
    let _daemon = lab.limiter.restart()?;
    for entry in ["0.0.0.0/0", "64.0.0.0/2", "2000::/3", "203.0.113.0/2"] {
        lab.limiter.write("feed.txt", &format!("198.51.100.2\n{entry}"))?;
        for words in ["reload", "check limiter.toml"] {
            lab.limiter.attempt(words)?.assert_fails(1, &["feed.txt: line 2", entry]);
        }
        run(&mut lab.limiter.script("\"$@\" < feed.txt", "block -"))?.assert_fails(1, &["line 2", entry]);
    }
    assert_eq!(lab.probe("198.51.100.1 198.51.100.2 100.64.0.1")?, "DPP");
    lab.limiter.write("feed.txt", "64.0.0.0/2")?;
    lab.limiter.write(CONFIG, &config("block_files = 'feed.txt'\nmax_coverage = '100%'"))?;
    lab.limiter.cli("reload")?;
    assert_eq!(lab.probe("198.51.100.1 100.64.0.1")?, "PD");
    Ok(())
}

#[test]
fn an_entry_loads_without_the_connected_subnets_that_it_covers_as_they_come_and_go() -> Result<()> {
    // Enough entries for the bulk list, too.
    for padding in [0, 10_000] {
        let padding: String = (0..padding).map(|n| format!("{}\n", spoofed(2 * n))).collect();
        let lab = with_feed(&format!("10.0.0.0/8\n10.1.0.66\n8000::/1\n{padding}"), "")?;
        let change = |words: &str| lab.network.server.ip(&format!("address {words} dev {DEVICE}"));
        change("add 10.1.0.1/16")?;
        change("add fd00:1::1/64 nodad")?;
        let daemon = lab.limiter.restart()?;
        daemon.assert_logged(&["line 1: the block of 10.0.0.0/8 leaves out the connected subnet 10.1.0.0/16"]);
        assert_eq!(lab.probe("10.1.0.9 10.1.0.66 10.2.0.9 fd00:1::9 fd00:2::9 fe80::9")?, "PDDPDP");
        change("add 10.2.0.1/24")?;
        change("delete 10.1.0.1/16")?;
        lab.await_probe("10.1.0.9 10.2.0.9", "DP")?;
    }
    Ok(())
}

#[test]
fn a_list_that_is_bad_or_missing_at_the_start_is_replaced_by_its_last_good_copy_and_loudly() -> Result<()> {
    let lab = with_feed("198.51.100.1\n", &format!("metrics = '127.0.0.1:9640'\n{}", ten_a_day()))?;
    let daemon = lab.limiter.restart()?;
    lab.limiter.write("feed.txt", "198.51.100.2\n")?;
    lab.limiter.cli("reload")?;
    daemon.kill()?;
    let feed = lab.limiter.folder().join("feed.txt");
    for text in [Some("<html>404</html>"), Some(""), Some("0.0.0.0/0"), None] {
        text.map_or_else(|| fs::remove_file(&feed), |text| fs::write(&feed, text))?;
        lab.limiter.cli("detach")?;
        let daemon = lab.limiter.restart()?;
        assert_eq!(lab.probe("198.51.100.1 198.51.100.2")?, "PD", "{text:?}");
        let said = "feed.txt failed to load, so its last good copy is in force";
        daemon.assert_logged(&["error: ", said]);
        assert!(lab.limiter.cli("status")?.contains(said));
        let events = Process::spawn(&mut lab.limiter.command("events -n 9 --json"))?;
        wait_for("the event", || Ok(events.stdout()?.contains("list-failed").then_some(())))?;
        let (_, page) = page::get(&lab.network.server, 9640, "/metrics")?;
        assert!(page.contains("limiter_lists_failed{fallback=\"last_good_copy\"} 1"), "{page}");
        lab.limiter.attempt("reload")?.assert_fails(1, &["feed.txt"]);
    }

    let _daemon = lab.limiter.restart()?;
    lab.limiter.write("feed.txt", "198.51.100.3\n")?;
    lab.limiter.cli("reload")?;
    assert!(!lab.limiter.cli("status")?.contains("failed"));
    assert_eq!(fs::read_dir(lab.limiter.store().join("lists"))?.count(), 1);
    Ok(())
}

#[test]
fn nothing_beside_the_rules_keeps_them_from_loading_at_the_start() -> Result<()> {
    let fleet = "[fleet]\nurl = 'redis://127.0.0.1'\npassword_file = 'absent'";
    let lab = with_feed(
        "nonsense",
        &format!("allow_files = 'good.txt'\nmetrics = '127.0.0.1:9640'\n{}{fleet}", ten_a_day()),
    )?;
    lab.limiter.write("good.txt", "192.0.2.3")?;
    let taken = lab.listen(9640)?;
    let daemon = lab.limiter.restart()?;
    assert_eq!(lab.send(limiter_tests::network::CLIENT_V4, 30)?, 10);
    let status: Value = serde_json::from_str(&lab.limiter.cli("status --json")?)?;
    assert_eq!((&status["failed_lists"][0]["uses_copy"], &status["lists"]["allows"]), (&false.into(), &1.into()));
    drop(taken);
    daemon.await_logged("serving metrics")?;
    daemon.await_logged("absent")
}

#[test]
fn the_timeout_of_an_ipset_member_ends_its_block_in_a_file_and_on_standard_input() -> Result<()> {
    let lab = with_feed("add s 198.51.100.1 timeout 60\nadd s 198.51.100.2 timeout 1\n", "")?;
    let _daemon = lab.limiter.restart()?;
    lab.limiter.write("more.txt", "add s 198.51.100.3 timeout 60\nadd s 198.51.100.4 timeout 1\n")?;
    run(&mut lab.limiter.script("\"$@\" < more.txt", "block -"))?.success()?;
    lab.await_probe("198.51.100.1 198.51.100.2 198.51.100.3 198.51.100.4", "DPDP")?;
    lab.await_listed(&["block 198.51.100.3", "block 198.51.100.1"])?;
    assert!(lab.limiter.list()?.iter().all(|row| row.expires_in.is_some_and(|left| left <= 60.0)));
    Ok(())
}

#[test]
fn a_long_list_is_printed_whole_in_little_memory() -> Result<()> {
    let count = std::env::var("LIMITER_LISTED").map_or(Ok(60_000), |count| count.parse())?;
    let text: String =
        (0..count).map(|n: u32| format!("{}\n", std::net::Ipv4Addr::from_bits(0x0b00_0000 + 2 * n))).collect();
    let lab = with_feed(&text, "")?;
    let daemon = lab.limiter.restart()?;
    run(&mut lab.limiter.script("head -n 10000 feed.txt | \"$@\"", "block - --owner other"))?.success()?;
    fs::write(format!("/proc/{}/clear_refs", daemon.pid()), "5")?;
    let before = daemon.statistic("VmHWM")?;
    let lines = run(&mut lab.limiter.script("ulimit -d 100000; \"$@\" | wc -l", "list --all"))?.success()?;
    assert_eq!(lines.trim().parse::<u32>()?, 1 + 10_000 + count);
    let grown = daemon.statistic("VmHWM")?.saturating_sub(before);
    println!("{grown} KiB more");
    assert!(grown < 15_000, "{grown} KiB more");
    assert_eq!(lab.limiter.list()?.len(), 10_001);
    Ok(())
}

#[test]
fn while_a_long_list_is_reloaded_questions_are_answered_and_changes_wait_their_turn() -> Result<()> {
    let lab = with_feed("198.51.100.1\n", &ten_a_day())?;
    let daemon = lab.limiter.restart()?;
    let address = |n: u32| format!("{}\n", std::net::Ipv4Addr::from_bits(0x0b00_0000 + 2 * n));
    lab.limiter.write("feed.txt", &(0..1_000_000).map(address).chain(["198.51.100.2".into()]).collect::<String>())?;
    let builder = || {
        let threads = fs::read_dir(format!("/proc/{}/task", daemon.pid())).ok()?.flatten().map(|thread| thread.path());
        threads.into_iter().find(|thread| fs::read_to_string(thread.join("comm")).is_ok_and(|name| name == "build\n"))
    };
    let (mut reload, mut block) = (Process::spawn(&mut lab.limiter.command("reload"))?, None);
    let mut answered_meanwhile = 0;
    while reload.is_running()? {
        let Some(thread) = builder() else { continue };
        if block.is_none() {
            block = Some(Process::spawn(&mut lab.limiter.command("block 198.51.100.3"))?);
        }
        lab.limiter.status()?;
        answered_meanwhile += u32::from(thread.exists());
    }
    assert!(answered_meanwhile > 0);
    reload.wait()?.success()?;
    block.expect("the build was seen").wait()?.success()?;
    assert_eq!(lab.probe("198.51.100.1 198.51.100.2 198.51.100.3")?, "PDD");
    Ok(())
}
