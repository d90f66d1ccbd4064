//! The tasks that build a program and then hand over to it, as root.

use std::{ffi::OsString, os::unix::process::CommandExt, path::Path, process::Command};

use anyhow::{Context, Result};

use crate::{
    architecture::Architecture,
    cargo::Built,
    ebpf, folders, packages,
    process::{Run, as_root},
};

pub fn limiter(arguments: &[OsString]) -> Result<()> {
    let limiter = Built::release(Architecture::HOST)?.program("limiter")?;
    // The binary knows its own verbs, and `--instance NAME` goes before them.
    let before = match arguments.first().and_then(|word| word.to_str()) {
        Some("--instance") => 2.min(arguments.len()),
        Some(word) if word.starts_with("--instance=") => 1,
        _ => 0,
    };
    let (global, rest) = arguments.split_at(before);
    let is_verb = |word: &OsString| {
        !word.to_string_lossy().starts_with('-') && Command::new(&limiter).arg("help").arg(word).probe().is_some()
    };
    let verb = if rest.first().is_some_and(is_verb) { None } else { Some("run") };
    hand_over(as_root(&limiter)?.args(global).args(verb).args(rest))
}

pub fn demo(scene: Option<&str>) -> Result<()> {
    packages::install(&[packages::NETWORK])?;
    let built = Built::dev(&["--bin", "limiter", "--bin", "demo"])?;
    hand_over(driving(&built.program("limiter")?, &built.program("demo")?)?.args(scene))
}

pub fn bench(arguments: &[OsString]) -> Result<()> {
    packages::install(&[packages::NETWORK, packages::RIVALS, packages::USAGE, packages::FLEET])?;
    let object = ebpf::Builder::new()?.build("limiter-bench")?;
    let limiter = Built::release(Architecture::HOST)?.program("limiter")?;
    let bench = Built::dev(&["--bin", "bench"])?.program("bench")?;
    let drawing = folders::workspace().join("docs/speed.svg");
    hand_over(driving(&limiter, &bench)?.arg("--object").arg(object).arg("--drawing").arg(drawing).args(arguments))
}

/// `driver` as root, told where `limiter` is. The variable is set inside sudo, which would drop it.
fn driving(limiter: &Path, driver: &Path) -> Result<Command> {
    let mut variable = OsString::from("LIMITER_BIN=");
    variable.push(limiter);
    let mut command = as_root("env")?;
    command.arg(variable).arg(driver);
    Ok(command)
}

/// Replaces this process, so that signals and the exit status are the program's own.
fn hand_over(command: &mut Command) -> Result<()> {
    Err(command.exec()).with_context(|| format!("cannot start {}", command.get_program().display()))
}
