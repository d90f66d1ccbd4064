//! Running other programs.

use std::{
    env,
    ffi::OsStr,
    iter,
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

pub trait Run {
    /// Runs to the end on this terminal, and fails unless the program succeeds.
    fn run(&mut self) -> Result<()>;
    /// As `run`, but returns the standard output, trimmed.
    fn read(&mut self) -> Result<String>;
    /// The standard output, if the program exists and succeeds. Prints nothing.
    fn probe(&mut self) -> Option<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        finish(self).map(drop)
    }

    fn read(&mut self) -> Result<String> {
        finish(self.stdout(Stdio::piped()))
    }

    fn probe(&mut self) -> Option<String> {
        self.stderr(Stdio::null()).read().ok()
    }
}

fn finish(command: &mut Command) -> Result<String> {
    let words = iter::once(command.get_program()).chain(command.get_args());
    let line = words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ");
    let child = command.spawn().with_context(|| format!("cannot start `{line}`"))?;
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "`{line}` failed ({})", output.status);
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// A command that runs as root, through sudo if need be.
pub fn as_root(program: impl AsRef<OsStr>) -> Result<Command> {
    if is_root() {
        return Ok(Command::new(program));
    }
    let sudo =
        find("sudo").context("this step needs root, and there is no sudo\n  fix: install sudo, or run this as root")?;
    let mut command = Command::new(sudo);
    command.arg(program);
    Ok(command)
}

/// Looks on the path, and in the folders that are only on root's.
pub fn find(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    folders.map(|folder| folder.join(program)).find(|file| file.is_file())
}

/// Announces a step, in the manner of cargo.
pub fn step(verb: &str, what: &str) {
    eprintln!("{verb:>12} {what}");
}
