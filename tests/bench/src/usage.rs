//! The time and the peak memory that a user's command takes.

use std::{
    fs::{self, File},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use limiter_tests::{daemon::Daemon, instance::Instance, network::Network};

use crate::control::{megabytes, timed};

#[derive(Clone, Copy)]
pub struct Usage {
    pub milliseconds: f64,
    /// The peaks of the command and of the daemon, together.
    pub megabytes: f64,
}

/// A limiter, and what has been measured of it.
pub struct Session {
    daemon: Option<Daemon>,
    pub instance: Instance,
    pub network: Network,
    pub measured: Vec<(&'static str, Usage)>,
}

impl Session {
    pub fn new() -> Result<Self> {
        let network = Network::new()?;
        Ok(Self { daemon: None, instance: Instance::new(&network.server)?, network, measured: Vec::new() })
    }

    /// Starts the daemon on its file, in place of any that runs.
    pub fn start(&mut self) -> Result<()> {
        self.daemon = None;
        self.daemon = Some(self.instance.restart()?);
        Ok(())
    }

    pub fn measure_start(&mut self, name: &'static str) -> Result<()> {
        self.daemon = None;
        self.measure(name, |session| session.start().map(|()| 0.0))
    }

    /// `input` is a file in the instance's folder, for its standard input.
    pub fn measure_command(&mut self, name: &'static str, words: &str, input: Option<&str>) -> Result<()> {
        const PEAK: &str = "peak.txt";
        let (folder, inner) = (self.instance.folder(), self.instance.command(words));
        // The kernel counts a parent's memory in its child's peak, so a small program stands between.
        let mut command = self.network.server.command("time");
        command.args(["--format=%M", "--output", PEAK]).arg(inner.get_program()).args(inner.get_args());
        command.current_dir(folder).stdout(Stdio::null());
        if let Some(input) = input {
            command.stdin(File::open(folder.join(input))?);
        }
        self.measure(name, |session| {
            let output = command.output()?;
            ensure!(output.status.success(), "{words}: {}", String::from_utf8_lossy(&output.stderr));
            Ok(session.instance.read(PEAK)?.trim().parse::<f64>()? * 1024e-6)
        })
    }

    /// For work that the daemon does by itself. Its CPU time counts, as the clock would time whatever feeds it.
    pub fn measure_daemon(&mut self, name: &'static str, work: impl FnOnce(&Instance) -> Result<()>) -> Result<()> {
        let cpu_time = |session: &Self| session.daemon.as_ref().context("no daemon runs")?.cpu_time();
        let before = cpu_time(self)?;
        let usage = self.usage(|session| work(&session.instance).map(|()| 0.0))?;
        let milliseconds = (cpu_time(self)? - before).as_secs_f64() * 1e3;
        self.measured.push((name, Usage { milliseconds, ..usage }));
        Ok(())
    }

    fn measure(&mut self, name: &'static str, work: impl FnOnce(&mut Self) -> Result<f64>) -> Result<()> {
        self.usage(work).map(|usage| self.measured.push((name, usage)))
    }

    /// `work` gives the megabytes that it took outside the daemon.
    fn usage(&mut self, work: impl FnOnce(&mut Self) -> Result<f64>) -> Result<Usage> {
        /// What to write to `clear_refs` for a peak to start again from the present size.
        const FORGET_PEAK: &str = "5";
        if let Some(daemon) = &self.daemon {
            fs::write(format!("/proc/{}/clear_refs", daemon.pid()), FORGET_PEAK)?;
        }
        let (outside, milliseconds) = timed(|| work(self))?;
        let inside = self.daemon.as_ref().map_or(Ok(0.0), |daemon| megabytes(daemon, "VmHWM"))?;
        Ok(Usage { milliseconds, megabytes: outside + inside })
    }
}
