//! Child processes that cannot hang a test or outlive it.

use std::{
    fmt, fs,
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use tempfile::NamedTempFile;

/// Long enough for an emulated machine under load. Only a failing test waits this long.
const TIMEOUT: Duration = Duration::from_secs(180);

/// Polls until `poll` has an answer, and fails if that takes too long.
pub fn wait_for<T>(what: &str, mut poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    while start.elapsed() < TIMEOUT {
        if let Some(answer) = poll()? {
            return Ok(answer);
        }
        // A short wait ends promptly, and a long one does not spin.
        let pause = start.elapsed() / 20;
        thread::sleep(pause.clamp(Duration::from_micros(200), Duration::from_millis(50)));
    }
    bail!("waited {TIMEOUT:?} for {what}")
}

/// A running program, killed on drop. It writes to files, so it never blocks on a full pipe.
pub struct Process {
    child: Child,
    line: String,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let (stdout, stderr) = (NamedTempFile::new()?, NamedTempFile::new()?);
        let arguments: Vec<_> = command.get_args().map(|word| word.to_string_lossy()).collect();
        let line = format!("`{} {}`", command.get_program().display(), arguments.join(" "));
        command.stdin(Stdio::null()).stdout(stdout.reopen()?).stderr(stderr.reopen()?);
        let child = command.spawn().with_context(|| format!("cannot start {line}"))?;
        Ok(Self { child, line, stdout, stderr })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&mut self) -> Result<bool> {
        Ok(self.child.try_wait()?.is_none())
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        // The id of a child that has been waited for may be another process's by now.
        ensure!(self.is_running()?, "{} has already ended:\n{}", self.line, self.stderr()?);
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    pub fn stdout(&self) -> Result<String> {
        read(&self.stdout)
    }

    pub fn stderr(&self) -> Result<String> {
        read(&self.stderr)
    }

    pub fn wait(&mut self) -> Result<Outcome> {
        let status = wait_for(&format!("{} to end", self.line), || Ok(self.child.try_wait()?))?;
        Ok(Outcome { line: self.line.clone(), status, stdout: self.stdout()?, stderr: self.stderr()? })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn read(file: &NamedTempFile) -> Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(file)?).into_owned())
}

/// Runs a program to its end, whatever its exit status.
pub fn run(command: &mut Command) -> Result<Outcome> {
    Process::spawn(command)?.wait()
}

/// How a program ended, and what it printed.
#[derive(Debug)]
pub struct Outcome {
    line: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// The standard output of a program that must have succeeded.
    pub fn success(self) -> Result<String> {
        ensure!(self.status.success(), "{self}");
        Ok(self.stdout)
    }

    /// Asserts the exit status, and that the error holds each of `words`, in any case.
    #[track_caller]
    pub fn assert_fails(&self, code: i32, words: &[&str]) {
        assert_eq!(self.status.code(), Some(code), "{self}");
        let error = self.stderr.to_lowercase();
        for word in words {
            assert!(error.contains(&word.to_lowercase()), "no {word:?} in the error of {self}");
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} ({})\n{}{}", self.line, self.status, self.stdout, self.stderr)
    }
}

/// The number after `name:` in a file of /proc.
pub fn field(text: &str, name: &str) -> Option<u64> {
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    value.split_whitespace().next()?.parse().ok()
}
