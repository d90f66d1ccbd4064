//! `limiter breaker`, `report` and `degrade`.

use std::time::Duration;

use clap::{ArgGroup, Args, ValueEnum};

use super::flags::duration;
use crate::{
    api::protocol::Request,
    breakers::{
        breaker::{BreakerState, Calls},
        degrade::Level,
    },
};

#[derive(Debug, Args)]
pub struct BreakerArgs {
    /// A service, a dependency, or one address of a dependency
    name: String,
    position: Position,
    /// Go back to `auto` after this long
    #[arg(long = "for", value_name = "DURATION", value_parser = duration)]
    duration: Option<Duration>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Position {
    /// Refuse new calls, whatever their outcomes
    Open,
    /// Let calls through, whatever their outcomes
    #[value(alias = "closed")]
    Close,
    /// Follow the outcomes
    Auto,
}

impl BreakerArgs {
    pub fn request(self) -> Request {
        let state = [Some(BreakerState::Open), Some(BreakerState::Closed), None][self.position as usize];
        Request::Breaker { name: self.name, state, duration: self.duration }
    }
}

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("calls").required(true).multiple(true))]
pub struct ReportArgs {
    /// A service, a dependency, or one address of a dependency
    name: String,
    /// Calls that succeeded in time
    #[arg(long, value_name = "N", group = "calls")]
    ok: Option<u64>,
    /// Calls that failed
    #[arg(long, value_name = "N", group = "calls")]
    failed: Option<u64>,
    /// Calls that succeeded, but slowly
    #[arg(long, value_name = "N", group = "calls")]
    slow: Option<u64>,
}

impl ReportArgs {
    pub fn request(self) -> Request {
        let [ok, failed, slow] = [self.ok, self.failed, self.slow].map(Option::unwrap_or_default);
        Request::Report { name: self.name, calls: Calls { ok, failed, slow } }
    }
}

#[derive(Debug, Args)]
pub struct Degrade {
    level: Setting,
    /// Go back to `auto` after this long
    #[arg(long = "for", value_name = "DURATION", value_parser = duration)]
    duration: Option<Duration>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Setting {
    /// Refuse new work for low-priority services
    Low,
    /// Refuse new work for all but critical services
    Normal,
    /// Shed nothing, whatever the load
    Off,
    /// Follow the `[degrade]` triggers
    Auto,
}

impl Degrade {
    pub fn request(self) -> Request {
        let level = [Some(Level::Low), Some(Level::Normal), Some(Level::Off), None][self.level as usize];
        Request::Degrade { level, duration: self.duration }
    }
}
