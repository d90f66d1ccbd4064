//! Every check. An emulated guest keeps just one core busy, so it runs beside the checks that no delay can upset.

use std::{process::Command, thread};

use anyhow::Result;

use crate::{
    cargo::{ALWAYS, Built, cargo},
    ebpf, layers,
    process::{Run, is_root, step},
    vm,
};

/// These tests need both cores to themselves.
const TWO_CPUS: &str = "concurrency::";

pub fn run(kernel: &vm::Kernel, setup: impl FnOnce() -> Result<()>) -> Result<()> {
    step("Building", "the tests");
    together(|| Built::dev(&["--bins", "--tests", "--test", "machine"]).map(drop), setup)?;
    together(|| vm::run(kernel, &vm::Selection::default()), || lint().and_then(|()| test_without_real_time()))?;

    step("Testing", "two CPUs at once");
    tests(&["--test", "kernel", "--", TWO_CPUS])?.run()?;

    step("Testing", "across veths");
    // Most of them wait for the kernel or a daemon half of the time.
    let threads = format!("--test-threads={}", 2 * thread::available_parallelism()?.get());
    tests(&["--test", "veth", "--", &threads])?.run()?;
    step("Passed", "every check");
    Ok(())
}

fn together(one: impl FnOnce() -> Result<()> + Send, other: impl FnOnce() -> Result<()>) -> Result<()> {
    thread::scope(|scope| {
        let (thread, outcome) = (scope.spawn(one), other());
        outcome.and(thread.join().expect("it does not panic"))
    })
}

fn lint() -> Result<()> {
    step("Checking", "the formatting");
    cargo(&["fmt", "--all", "--check"]).run()?;

    step("Checking", "the direction of imports");
    layers::check()?;

    step("Linting", "the BPF programs");
    let ebpf = ebpf::Builder::new()?;
    ebpf.lint()?;
    ebpf.check()?;

    step("Linting", "the host's code");
    let mut clippy = cargo(&["clippy", "--quiet", "--workspace", "--all-targets", "--test", "machine"]);
    clippy.args(["--features", "limiter-fuzz/libfuzzer-sys", "--", "-Dwarnings"]).run()
}

fn test_without_real_time() -> Result<()> {
    step("Testing", "the units, the host's build of the packet path, and the loaded program");
    let targets = ["--lib", "--test", "host", "--test", "kernel", "--test", "seeded", "--no-fail-fast"];
    tests(&targets)?.args(["--", "--skip", TWO_CPUS]).run()
}

/// Builds the binaries that the tests run, which `cargo test` alone does not, and gives that command.
pub fn tests(arguments: &[&str]) -> Result<Command> {
    Built::dev(&["--bins"])?;
    let mut test = cargo(&["test"]);
    test.args(ALWAYS);
    if !is_root() {
        // Only the tests run as root, so the build leaves no files that the user cannot remove.
        test.args(["--config", "target.'cfg(unix)'.runner = 'sudo --preserve-env=LIMITER_RELEASED'"]);
    }
    test.args(arguments);
    Ok(test)
}
