//! The guest's first process.

use std::{fs, process::Command};

use anyhow::{Result, ensure};

use super::selection::{LEFT_OUT, Selection};
use crate::process::Run;

/// The line on the console that tells the host of success.
pub const PASSED: &str = "every test passed in the guest";

/// What the tests and their tools expect to find in /etc.
const SETTINGS: [(&str, &str); 4] = [
    ("passwd", "root:x:0:0::/:/bin/sh\ntcpdump:x:100:100::/:/bin/false\n"),
    ("group", "root:x:0:\n"),
    ("hosts", "127.0.0.1 localhost\n"),
    ("resolv.conf", ""),
];

pub fn init(selection: &Selection) -> Result<()> {
    ensure!(std::process::id() == 1, "this is for the guest only\n  fix: cargo xtask vm");
    match furnish().and_then(|()| test(selection)) {
        Ok(()) => println!("{PASSED}"),
        Err(error) => println!("error: {error:#}"),
    }
    // The console is slow, and powering off would cut the last lines short.
    rustix::termios::tcdrain(std::io::stdout())?;
    busybox(&["poweroff", "-f"])
}

fn furnish() -> Result<()> {
    let mounts = [
        ("devtmpfs", "/dev"),
        ("devpts", "/dev/pts"),
        ("tmpfs", "/dev/shm"),
        ("proc", "/proc"),
        ("sysfs", "/sys"),
        ("bpf", "/sys/fs/bpf"),
        ("tmpfs", "/run"),
        ("tmpfs", "/tmp"),
    ];
    for (kind, folder) in mounts {
        fs::create_dir_all(folder)?;
        busybox(&["mount", "-t", kind, kind, folder])?;
    }
    std::os::unix::fs::symlink("/proc/self/fd/0", "/dev/stdin")?;
    SETTINGS.iter().try_for_each(|(file, text)| fs::write(format!("/etc/{file}"), text))?;
    // It leaves alone the programs that are there.
    busybox(&["--install", "-s", "/bin"])?;
    // The kernel loads the other modules when they are needed. Without udev, nothing would ask for this one.
    Command::new("/sbin/modprobe").arg("tun").run()
}

fn test(selection: &Selection) -> Result<()> {
    let mut tiers = [("kernel", names("kernel")?), ("veth", names("veth")?)];
    for (start, why) in LEFT_OUT {
        let mut found = false;
        for (_, tests) in &mut tiers {
            for test in tests.extract_if(.., |test| test.starts_with(start)) {
                found = true;
                if selection.includes(&test) {
                    println!("left out: {test}: {why}");
                }
            }
        }
        ensure!(found, "{start} is to be left out, and there is no such test");
    }
    let mut outcomes = Vec::new();
    for (tier, mut tests) in tiers {
        let all = tests.len();
        tests.retain(|test| selection.includes(test));
        if selection.is_quick() && tests.len() < all {
            println!("{} more {tier} tests run with `cargo xtask vm --all`", all - tests.len());
        }
        // The ignored ones need devices that only a guest is sure to have.
        let run = |tests| tier_command(tier).args(["--include-ignored", "--exact"]).args(tests).run();
        outcomes.extend((!tests.is_empty()).then(|| run(tests)));
    }
    ensure!(!outcomes.is_empty(), "no test that a guest can run has such a name");
    ensure!(outcomes.iter().all(Result::is_ok), "some tests failed");
    Ok(())
}

fn tier_command(tier: &str) -> Command {
    let mut command = Command::new(format!("/bin/{tier}"));
    command.envs([("PATH", "/bin:/sbin"), ("LANG", "C.UTF-8"), ("LIMITER_BIN", "/bin/limiter")]);
    command.env("OPENSSL_CONF", "/dev/null").arg("--color=never");
    command
}

fn names(tier: &str) -> Result<Vec<String>> {
    let list = tier_command(tier).arg("--list").read()?;
    Ok(list.lines().filter_map(|line| line.strip_suffix(": test")).map(Into::into).collect())
}

fn busybox(words: &[&str]) -> Result<()> {
    Command::new("/bin/busybox").args(words).run()
}
