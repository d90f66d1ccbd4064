//! Runs the targets in `fuzz` under libFuzzer.

use std::{fs, process::Command};

use anyhow::{Context, Result};

use crate::{
    cargo::{Built, cargo},
    folders::workspace,
    packages,
    process::{Run, step},
};

const TARGETS: [&str; 7] = ["packet", "tunnel", "fleet", "config", "list", "capture", "control"];
/// What cargo-fuzz passes, less the sanitizer, which needs a nightly compiler.
const COVERAGE: [&str; 5] = [
    "-Cpasses=sancov-module",
    "-Cllvm-args=-sanitizer-coverage-level=4",
    "-Cllvm-args=-sanitizer-coverage-inline-8bit-counters",
    "-Cllvm-args=-sanitizer-coverage-pc-table",
    "-Cllvm-args=-sanitizer-coverage-trace-compares",
];

#[derive(clap::Args)]
pub struct Fuzz {
    /// [default: each in turn]
    #[arg(value_parser = TARGETS)]
    target: Option<String>,
    /// For each target
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..))]
    minutes: u16,
}

impl Fuzz {
    pub fn run(self) -> Result<()> {
        packages::install(&[packages::CXX])?;
        // With a target named, the flags spare build scripts. The dev profile checks for overflow.
        let mut build = cargo(&["build", "--package", "limiter-fuzz", "--bin", "fuzz", "--target", "host-tuple"]);
        build
            .args(["--features", "libfuzzer-sys/link_libfuzzer"])
            .env("CARGO_ENCODED_RUSTFLAGS", COVERAGE.join("\x1f"));
        let fuzzer = Built::new(&mut build)?.program("fuzz")?;

        for target in TARGETS.into_iter().filter(|&target| self.target.as_deref().is_none_or(|only| only == target)) {
            step("Fuzzing", target);
            let corpus = workspace().join("target/fuzz").join(target);
            fs::create_dir_all(&corpus)?;
            Command::new(&fuzzer)
                .env("LIMITER_FUZZ_TARGET", target)
                .env("LIMITER_FUZZ_CORPUS", &corpus)
                .args(["-max_len=4096", "-timeout=30", "-print_final_stats=1"])
                .arg(format!("-max_total_time={}", 60 * u32::from(self.minutes)))
                .arg(format!("-artifact_prefix={}-", corpus.display()))
                .arg(&corpus)
                .run()
                .with_context(|| {
                    format!("an input broke {target}\n  fix: add it to fuzz/tests/seeded.rs, and mend the fault")
                })?;
        }
        Ok(())
    }
}
