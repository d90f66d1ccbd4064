//! Every check, the quickest first.

use anyhow::Result;
use std::process::Command;

use crate::{
    cargo::{Built, cargo},
    ebpf, layers,
    process::{Run, is_root, step},
    vm,
};

pub fn run(kernel: &vm::Kernel) -> Result<()> {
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
    clippy.args(["--features", "limiter-fuzz/libfuzzer-sys", "--", "-Dwarnings"]).run()?;

    step("Testing", "on this kernel");
    tests(&["--no-fail-fast"])?.run()?;

    vm::run(kernel, &vm::Selection::default())?;
    step("Passed", "every check");
    Ok(())
}

/// Builds the binaries that the tests run, which `cargo test` alone does not, and gives that command.
pub fn tests(arguments: &[&str]) -> Result<Command> {
    Built::dev(&["--bins"])?;
    let mut test = cargo(&["test", "--workspace"]);
    if !is_root() {
        // Only the tests run as root, so the build leaves no files that the user cannot remove.
        test.args(["--config", "target.'cfg(unix)'.runner = 'sudo --preserve-env=LIMITER_RELEASED'"]);
    }
    test.args(arguments);
    Ok(test)
}
