//! Every check, the quickest first.

use anyhow::Result;

use crate::{
    cargo::{Built, cargo},
    ebpf,
    process::{Run, is_root, step},
    vm,
};

pub fn run(kernel: &vm::Kernel) -> Result<()> {
    step("Checking", "the formatting");
    cargo(&["fmt", "--all", "--check"]).run()?;

    step("Linting", "the BPF programs");
    let ebpf = ebpf::Builder::new()?;
    ebpf.lint()?;
    ebpf.check()?;

    step("Linting", "the host's code");
    let mut clippy = cargo(&["clippy", "--quiet", "--workspace", "--all-targets", "--test", "machine"]);
    clippy.args(["--features", "limiter-fuzz/libfuzzer-sys", "--", "-Dwarnings"]).run()?;

    step("Testing", "on this kernel");
    // The tests run the binaries, which `cargo test` alone does not build.
    Built::dev(&["--bins"])?;
    let mut test = cargo(&["test", "--workspace", "--no-fail-fast"]);
    if !is_root() {
        // Only the tests run as root, so the build leaves no files that the user cannot remove.
        test.args(["--config", "target.'cfg(unix)'.runner = 'sudo'"]);
    }
    test.run()?;

    vm::run(kernel, &vm::Selection::default())?;
    step("Passed", "every check");
    Ok(())
}
