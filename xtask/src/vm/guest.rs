//! The guest's first process.

use std::{fs, process::Command};

use anyhow::{Result, ensure};

use super::selection::{LEFT_OUT, Selection};
use crate::process::Run;

/// The modules that the tests need, each after those that it uses, with their folders in a kernel's tree.
pub const MODULES: [(&str, &str); 9] = [
    ("drivers/net", "veth.ko"),
    ("drivers/net", "tun.ko"),
    ("net/llc", "llc.ko"),
    ("net/802", "stp.ko"),
    ("net/bridge", "bridge.ko"),
    ("net/sched", "sch_ingress.ko"),
    ("net/sched", "cls_bpf.ko"),
    ("net/ipv4", "inet_diag.ko"),
    ("net/ipv4", "tcp_diag.ko"),
];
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
    fs::create_dir_all("/etc")?;
    SETTINGS.iter().try_for_each(|(file, text)| fs::write(format!("/etc/{file}"), text))?;
    // It leaves alone the programs that are there.
    busybox(&["--install", "-s", "/bin"])?;
    MODULES.iter().try_for_each(|(_, module)| busybox(&["insmod", module]))
}

fn test(selection: &Selection) -> Result<()> {
    let (kernel, mut veth) = (names("kernel")?, names("veth")?);
    for (start, why) in LEFT_OUT {
        let tests: Vec<_> = veth.extract_if(.., |test| test.starts_with(start)).collect();
        ensure!(!tests.is_empty(), "{start} is to be left out, and there is no such test");
        for test in tests.iter().filter(|test| selection.includes("veth", test)) {
            println!("left out: {test}: {why}");
        }
    }
    let mut outcomes = Vec::new();
    for (tier, mut tests) in [("kernel", kernel), ("veth", veth)] {
        let all = tests.len();
        tests.retain(|test| selection.includes(tier, test));
        if selection.is_quick() && tests.len() < all {
            println!("{} more {tier} tests run with `cargo xtask vm --all`", all - tests.len());
        }
        outcomes.extend((!tests.is_empty()).then(|| tier_command(tier).arg("--exact").args(tests).run()));
    }
    ensure!(!outcomes.is_empty(), "no test that a guest can run has such a name");
    ensure!(outcomes.iter().all(Result::is_ok), "some tests failed");
    Ok(())
}

fn tier_command(tier: &str) -> Command {
    let mut command = Command::new(format!("/bin/{tier}"));
    command.envs([("PATH", "/bin"), ("LANG", "C.UTF-8"), ("LIMITER_BIN", "/bin/limiter")]);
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
