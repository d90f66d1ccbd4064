//! How much work is shed: up quickly, down in steps.

use std::{fmt, time::Duration};

use limiter_ebpf::base::time::Nanos;
use serde::{Deserialize, Serialize};

use crate::config::{Priority, Triggers};

/// A trigger must hold this long for each step up, so that one spike sheds nothing.
const RISE: Duration = Duration::from_millis(500);
/// Load must stay under this share of every trigger for a step down.
const CALM: f64 = 0.8;
/// A level is held for this long, at first and at most. It doubles each time that a step down brings the load straight
/// back.
const HOLD: (Duration, Duration) = (Duration::from_secs(3), Duration::from_secs(120));

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    #[default]
    Off,
    /// Low-priority services are shed.
    Low,
    /// All but the critical ones are.
    Normal,
}

impl Level {
    pub fn sheds(self, priority: Priority) -> bool {
        self as u8 > priority as u8
    }
}

impl fmt::Display for Level {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(["off", "low", "normal"][*self as usize])
    }
}

/// The same measures as the triggers, as they are now.
pub type Load = Triggers;

#[derive(Clone, Debug, Default)]
pub struct Degrader {
    automatic: Level,
    /// A level that was given by command, and when that ends.
    commanded: Option<(Level, Option<Nanos>)>,
    cause: String,
    /// This says whether the load is over a trigger or calm, and since when.
    trend: Option<(bool, Nanos)>,
    lowered: Option<Nanos>,
    relapses: u32,
}

impl Degrader {
    pub fn level(&self) -> Level {
        self.commanded.map_or(self.automatic, |(level, _)| level)
    }

    pub fn cause(&self) -> &str {
        if self.cause.is_empty() { "since the start" } else { &self.cause }
    }

    /// Says when a command ends.
    pub fn until(&self) -> Option<Nanos> {
        self.commanded?.1
    }

    /// Sets the level, or with none gives it back to the triggers, which start from `off`. Says whether that is new.
    pub fn command(&mut self, level: Option<Level>, until: Option<Nanos>) -> bool {
        let is_new = level.map(|level| (level, until)) != self.commanded;
        if is_new {
            let cause = if level.is_some() { "by command" } else { "the command is over" };
            *self = Self { commanded: level.map(|level| (level, until)), cause: cause.into(), ..Self::default() };
        }
        is_new
    }

    /// Takes a measurement, and says whether the level changed.
    pub fn observe(&mut self, triggers: &Triggers, load: &Load, now: Nanos) -> bool {
        if let Some((_, until)) = self.commanded {
            return until.is_some_and(|until| until <= now).then(|| self.command(None, None)).is_some();
        }
        let millis = |latency: Option<Duration>| latency.map(|latency| latency.as_secs_f64() * 1000.0);
        let percent = |share: Option<f64>| share.map(|share| share * 100.0);
        let measures = [
            ("CPU use", percent(load.cpu), percent(triggers.cpu), "%"),
            ("check latency", millis(load.latency), millis(triggers.latency), "ms"),
            ("the packet rate", load.packets, triggers.packets, "/s"),
        ];
        let measured = measures
            .into_iter()
            .filter_map(|(name, value, limit, unit)| Some((value? / limit?, name, value?, limit?, unit)));
        let worst = measured.max_by(|a, b| a.0.total_cmp(&b.0));
        let strain = worst.map_or(0.0, |worst| worst.0);
        if (CALM..1.0).contains(&strain) {
            self.trend = None;
            return false;
        }
        let over = strain >= 1.0;
        let since = self.trend.filter(|&(was_over, _)| was_over == over).map_or(now, |(_, since)| since);
        self.trend = Some((over, since));
        let hold = (HOLD.0 * 2u32.pow(self.relapses.min(8))).min(HOLD.1);

        match (worst, self.automatic) {
            // The second step waits longer, for the first to take effect.
            (Some((_, name, value, limit, unit)), level @ (Level::Off | Level::Low))
                if over && now.since(since) >= RISE * if level == Level::Off { 1 } else { 3 } =>
            {
                if let Some(lowered) = self.lowered.take() {
                    self.relapses = if now.since(lowered) < 2 * hold { self.relapses + 1 } else { 0 };
                }
                self.automatic = if level == Level::Off { Level::Low } else { Level::Normal };
                self.cause = format!("{name} is {value:.0}{unit}, and the trigger {limit:.0}{unit}");
            }
            (_, level @ (Level::Low | Level::Normal)) if !over && now.since(since) >= hold => {
                self.automatic = if level == Level::Low { Level::Off } else { Level::Low };
                self.cause = format!("the load has been low for {}", humantime::format_duration(hold));
                self.lowered = Some(now);
            }
            _ => return false,
        }
        self.trend = Some((over, now));
        true
    }
}

#[cfg(test)]
mod tests;
