//! The guest's first process.

use std::{fs, process::Command};

use anyhow::{Result, ensure};

use crate::process::Run;

/// The modules that the tests need, each after those that it uses, with their folders in a kernel's tree.
pub const MODULES: [(&str, &str); 5] = [
    ("drivers/net", "veth.ko"),
    ("net/sched", "sch_ingress.ko"),
    ("net/sched", "cls_bpf.ko"),
    ("net/ipv4", "inet_diag.ko"),
    ("net/ipv4", "tcp_diag.ko"),
];
/// The line on the console that tells the host of success.
pub const PASSED: &str = "every test passed in the guest";

pub fn init(filter: Option<&str>) -> Result<()> {
    ensure!(std::process::id() == 1, "this is for the guest only\n  fix: cargo xtask vm");
    match mount().and_then(|()| test(filter)) {
        Ok(()) => println!("{PASSED}"),
        Err(error) => println!("error: {error:#}"),
    }
    // The console is slow, and powering off would cut the last lines short.
    rustix::termios::tcdrain(std::io::stdout())?;
    busybox(&["poweroff", "-f"])
}

fn mount() -> Result<()> {
    let mounts = [
        ("devtmpfs", "/dev"),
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
    MODULES.iter().try_for_each(|(_, module)| busybox(&["insmod", module]))
}

fn test(filter: Option<&str>) -> Result<()> {
    let kernel = run_tests("kernel", filter.unwrap_or_default());
    run_tests("veth", "smoke::").and(kernel)
}

fn run_tests(binary: &str, filter: &str) -> Result<()> {
    let tests = || {
        let mut command = Command::new(format!("/bin/{binary}"));
        command.env("PATH", "/bin").env("LIMITER_BIN", "/bin/limiter").args(["--color=never", filter]);
        command
    };
    ensure!(tests().arg("--list").read()?.contains(": test"), "no {binary} test has {filter:?} in its name");
    tests().run()
}

fn busybox(words: &[&str]) -> Result<()> {
    Command::new("/bin/busybox").args(words).run()
}
