//! Lists in files.

use anyhow::Result;
use limiter_tests::{daemon::Daemon, instance::CONFIG, packet::Packet, process::run};

use crate::lab::{Lab, PORT, config, ip, spoofed, ten_a_day};

const LIST: &str = "drop.txt";

fn running(list: &str, rest: &str) -> Result<(Lab, Daemon)> {
    let lab = Lab::new()?;
    lab.limiter.write(LIST, list)?;
    let daemon = lab.limiter.start_with(&config(&format!("block_files = ['{LIST}']\n{rest}")))?;
    Ok((lab, daemon))
}

/// Every other source of a flood, from number `first` on: too many to be compiled with each change.
fn large(first: u32) -> String {
    (0..50_000).map(|n| format!("{}\n", spoofed(first + 2 * n))).collect()
}

#[test]
fn reload_follows_the_files_which_lie_beside_the_configuration() -> Result<()> {
    let lab = Lab::new()?;
    std::fs::create_dir(lab.limiter.folder().join("etc"))?;
    lab.limiter.write("etc/drop.txt", "198.51.100.0/24\n")?;
    lab.limiter.write("etc/friends.csv", "name,ip\nmonitor,198.51.100.7\n")?;
    lab.limiter.write("etc/limiter.toml", &config("block_files = 'drop.txt'\nallow_files = 'friends.csv'"))?;
    let _daemon = lab.limiter.start("--config etc/limiter.toml")?;
    assert_eq!(lab.probe("198.51.100.1 198.51.100.7 203.0.113.1")?, "DPP");
    lab.limiter.write("etc/drop.txt", "203.0.113.0/24\n")?;
    lab.limiter.cli("reload")?;
    assert_eq!(lab.probe("198.51.100.1 198.51.100.7 203.0.113.1")?, "PPD");
    Ok(())
}

#[test]
fn a_bad_line_is_named_and_changes_nothing() -> Result<()> {
    let (lab, _daemon) = running("198.51.100.1\n", "")?;
    lab.limiter.write(LIST, "198.51.100.2\n\n198.51.100.3/33\n")?;
    for words in ["reload", "check limiter.toml"] {
        lab.limiter.attempt(words)?.assert_fails(1, &[LIST, "line 3", "198.51.100.3/33"]);
    }
    assert_eq!(lab.probe("198.51.100.1 198.51.100.2")?, "DP");
    Ok(())
}

#[test]
fn a_file_that_has_lost_its_entries_is_a_failed_download() -> Result<()> {
    let (lab, daemon) = running("# nothing yet\n", "")?;
    lab.limiter.write(LIST, "198.51.100.1\n")?;
    lab.limiter.cli("reload")?;
    for (text, hint) in [("", "download"), ("# nothing\n", "download"), ("<html>\n404\n</html>\n", "line 1")] {
        lab.limiter.write(LIST, text)?;
        lab.limiter.attempt("reload")?.assert_fails(1, &[LIST, hint]);
    }
    daemon.kill()?;
    lab.limiter.write(LIST, "")?;
    lab.limiter.restart()?.assert_logged(&[LIST, "download"]);
    assert_eq!(lab.probe("198.51.100.1")?, "D");
    Ok(())
}

#[test]
fn commands_work_beside_a_large_list() -> Result<()> {
    const SOURCES: &str = "100.64.0.0 100.64.0.1 100.64.0.2 100.65.134.158 100.65.134.160";
    let (lab, daemon) = running(&large(0), &ten_a_day())?;
    assert_eq!(lab.probe(SOURCES)?, "DPDDP");
    for words in ["block 100.64.0.1", "allow 100.64.0.2", "set main --rate 20/day"] {
        lab.limiter.cli(words)?;
    }
    assert_eq!(lab.probe(SOURCES)?, "DDPDP");
    assert_eq!(lab.limiter.list()?.iter().map(|row| row.entries).collect::<Vec<_>>(), [1, 1, 50_000]);
    assert_eq!(lab.limiter.cli("list --all")?.lines().count(), 1 + 50_002);
    let lists = lab.limiter.status()?.lists;
    assert_eq!((lists.allows, lists.blocks), (1, 50_001));

    daemon.kill()?;
    let _daemon = lab.limiter.restart()?;
    assert_eq!(lab.probe(SOURCES)?, "DDPDP");
    lab.limiter.write(CONFIG, &config(""))?;
    lab.limiter.cli("reload")?;
    assert_eq!(lab.probe(SOURCES)?, "PDPPP");
    Ok(())
}

#[test]
fn a_large_list_on_standard_input_is_undone_entry_by_entry() -> Result<()> {
    let (lab, daemon) = Lab::running("")?;
    lab.limiter.write(LIST, &large(0))?;
    let feed = |words| run(&mut lab.limiter.script(&format!("exec \"$@\" < {LIST}"), words))?.success();
    feed("block - --for 1h")?;
    lab.limiter.cli("unblock 100.64.0.2")?;
    assert_eq!(lab.probe("100.64.0.0 100.64.0.1 100.64.0.2")?, "DPP");
    daemon.kill()?;
    let _daemon = lab.limiter.restart()?;
    assert_eq!(lab.probe("100.64.0.0 100.64.0.1 100.64.0.2")?, "DPP");
    feed("unblock -")?;
    assert_eq!((lab.probe("100.64.0.0")?, lab.limiter.status()?.lists.blocks), ("P".into(), 0));
    Ok(())
}

#[test]
fn no_packet_slips_through_while_lists_are_swapped() -> Result<()> {
    let (lab, _daemon) = running(&(large(0) + "198.51.100.1"), "")?;
    let sent = lab.under_traffic(&[Packet::udp(ip("198.51.100.1"), PORT)], || {
        [large(1), String::new(), large(0)].into_iter().try_for_each(|list| {
            lab.limiter.write(LIST, &(list + "198.51.100.1"))?;
            lab.limiter.cli("reload").map(drop)
        })
    })?;
    assert_eq!((lab.sink.count()?, lab.limiter.status()?.reasons["blocked"].packets), (0, sent));
    Ok(())
}
