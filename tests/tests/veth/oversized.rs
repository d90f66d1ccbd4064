//! Input that is too large, or has no end, is refused with a reason and in little memory.

use std::fs::{self, File};

use anyhow::Result;
use limiter_tests::{
    instance::CONFIG,
    network::CLIENT_V4,
    pcap::{ETHERNET, Pcap},
    process::{Outcome, run},
};

use crate::lab::{Lab, config, ten_a_day};

/// Runs a script in which `"$@"` is the command, with 256 MiB of address space: a quarter of the largest list.
fn capped(lab: &Lab, script: &str, words: &str) -> Result<Outcome> {
    run(&mut lab.limiter.script(&format!("ulimit -v 262144; {script}"), words))
}

/// Makes `huge`, which is 2 GiB of holes, and `pipe`, which has no writer.
fn make_files(lab: &Lab) -> Result<()> {
    File::create(lab.limiter.folder().join("huge"))?.set_len(2 << 30)?;
    capped(lab, "mkfifo pipe", "")?.success().map(drop)
}

#[test]
fn a_configuration_that_is_too_large_is_refused() -> Result<()> {
    let lab = Lab::new()?;
    make_files(&lab)?;
    for words in ["check /dev/zero", "check huge", "run --config /dev/urandom", "replay - --config huge"] {
        capped(&lab, "exec \"$@\"", words)?.assert_fails(1, &["16 MiB"]);
    }
    capped(&lab, "exec \"$@\"", "check pipe")?.assert_fails(1, &["nothing writes"]);
    lab.limiter.write("deep", &format!("allow = {}", "[".repeat(100_000)))?;
    capped(&lab, "exec \"$@\"", "check deep")?.assert_fails(1, &["line 1"]);
    Ok(())
}

#[test]
fn a_list_that_is_too_large_or_is_no_list_is_refused_and_the_limits_stay() -> Result<()> {
    let (lab, daemon) = Lab::running(&ten_a_day())?;
    make_files(&lab)?;
    let before = daemon.statistic("VmHWM")?;
    for (file, why) in [("/dev/zero", "line 1"), ("/dev/urandom", "line "), ("huge", "1024 MiB"), ("pipe", "a pipe")] {
        lab.limiter.write(CONFIG, &config(&format!("block_files = '{file}'")))?;
        for words in ["check limiter.toml", "reload"] {
            capped(&lab, "exec \"$@\"", words)?.assert_fails(1, &[file, why]);
        }
    }
    assert!(daemon.statistic("VmHWM")? < before + (16 << 10));
    assert_eq!(lab.send(CLIENT_V4, 30)?, 10);
    Ok(())
}

#[test]
fn standard_input_with_no_end_is_refused() -> Result<()> {
    let lab = Lab::new()?;
    for (writer, why) in [("cat /dev/zero", "line 1"), ("yes", "line 1"), ("yes 10.0.0.1", "out of memory")] {
        capped(&lab, &format!("{writer} | \"$@\""), "block -")?.assert_fails(1, &["standard input", why]);
    }
    // The text fits, and its entries do not.
    capped(&lab, "yes ::1 | head -c 32000000 | \"$@\"", "block -")?.assert_fails(1, &["line", "out of memory"]);
    Ok(())
}

#[test]
fn a_capture_is_read_no_further_than_a_record_that_is_too_large() -> Result<()> {
    let lab = Lab::new()?;
    make_files(&lab)?;
    lab.limiter.write(CONFIG, "memory = '1MB'")?;
    let replay = |script: &str, file| capped(&lab, script, &format!("replay {file} --config {CONFIG}"));
    replay("exec \"$@\"", "/dev/zero")?.assert_fails(1, &["not a pcap"]);
    replay("exec \"$@\"", "pipe")?.assert_fails(1, &["nothing writes"]);

    let words = |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let pcap = [Pcap::new(ETHERNET, 128).bytes, words(&[0, 0, 0xffff_fff0, 0xffff_fff0])].concat();
    // A section's header, and then the start of a packet's block.
    let pcapng = words(&[0x0a0d_0d0a, 28, 0x1a2b_3c4d, 1, u32::MAX, u32::MAX, 28, 6, 0xffff_fff0]);
    for start in [pcap, pcapng] {
        fs::write(lab.limiter.folder().join("start"), start)?;
        let outcome = replay("cat start /dev/zero | \"$@\"", "-")?;
        assert!(outcome.stdout.starts_with("0 packets") && outcome.stderr.contains("damaged"), "{outcome}");
    }
    Ok(())
}

#[test]
fn a_pipe_with_a_slow_writer_is_waited_for() -> Result<()> {
    let lab = Lab::new()?;
    lab.limiter.write(CONFIG, "")?;
    fs::write(lab.limiter.folder().join("capture"), Pcap::new(ETHERNET, 128).bytes)?;
    let words = format!("replay /dev/stdin --config {CONFIG}");
    assert!(capped(&lab, "(sleep 3; cat capture) | \"$@\"", &words)?.success()?.starts_with("0 packets"));
    Ok(())
}
