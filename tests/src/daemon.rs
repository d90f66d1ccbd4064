//! A running `limiter run`.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    instance::Instance,
    process::{Outcome, Process, Signal, field, wait_for},
};

/// Killed on drop, which leaves its limits in force until the instance is dropped.
#[must_use = "dropping it kills the daemon"]
pub struct Daemon(Process);

impl Daemon {
    pub(crate) fn start(instance: &Instance, mut command: Command) -> Result<Self> {
        let mut process = Process::spawn(&mut command)?;
        wait_for("the daemon to answer", || {
            if !process.is_running()? {
                bail!("the daemon ended: {}", process.wait()?);
            }
            let answers = instance.socket().exists() && instance.attempt("status --json")?.status.success();
            Ok(answers.then_some(()))
        })?;
        Ok(Self(process))
    }

    pub fn pid(&self) -> u32 {
        self.0.pid()
    }

    pub fn log(&self) -> Result<String> {
        self.0.stderr()
    }

    /// Asserts that the log holds each of `texts`, in this order.
    #[track_caller]
    pub fn assert_logged(&self, texts: &[&str]) {
        let log = self.log().expect("the log can be read");
        texts.iter().fold(log.as_str(), |rest, text| match rest.split_once(text) {
            Some((_, after)) => after,
            None => panic!("{text:?} is missing or out of order in:\n{log}"),
        });
    }

    /// A path as the daemon sees it, with its own mounts.
    pub fn view(&self, path: &Path) -> PathBuf {
        format!("/proc/{}/root{}", self.pid(), path.display()).into()
    }

    pub fn await_logged(&self, text: &str) -> Result<()> {
        wait_for(&format!("{text:?} in the log"), || Ok(self.log()?.contains(text).then_some(())))
    }

    /// A number in its `/proc/PID/status`.
    pub fn statistic(&self, name: &str) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid()))?;
        field(&status, name).with_context(|| format!("the daemon has no {name}"))
    }

    pub fn cpu_time(&self) -> Result<Duration> {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: each call writes only to the local that it is given.
        let read = unsafe {
            libc::clock_getcpuclockid(self.pid().cast_signed(), &raw mut clock) == 0
                && libc::clock_gettime(clock, &raw mut time) == 0
        };
        ensure!(read, "cannot read the daemon's CPU time");
        Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        self.0.signal(signal)
    }

    /// Waits for the daemon to end.
    pub fn wait(mut self) -> Result<Outcome> {
        self.0.wait()
    }

    /// Sends a signal that ends the daemon, and waits for that.
    pub fn stop(mut self, signal: Signal) -> Result<Outcome> {
        self.signal(signal)?;
        self.wait()
    }

    /// `kill -9`.
    pub fn kill(self) -> Result<()> {
        self.stop(Signal::KILL).map(drop)
    }
}
