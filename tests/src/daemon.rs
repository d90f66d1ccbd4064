//! A running `limiter run`.

use anyhow::{Result, bail};

use crate::{
    instance::Instance,
    process::{Outcome, Process, Signal, wait_for},
};

/// Killed on drop, which leaves its limits in force until the instance is dropped.
#[must_use = "dropping it kills the daemon"]
pub struct Daemon(Process);

impl Daemon {
    pub(crate) fn start(instance: &Instance, words: &str) -> Result<Self> {
        let mut process = Process::spawn(&mut instance.command(&format!("run {words}")))?;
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
