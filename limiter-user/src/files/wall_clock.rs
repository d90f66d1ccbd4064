//! How the wall clock is set.

use std::{fs, time::SystemTime};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// The wall clock, against one that nobody can set.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockSetting {
    /// Names that other clock: the boot, and the time namespace.
    boot: String,
    /// This is when it began, in milliseconds since 1970.
    booted: i64,
}

/// Milliseconds by which the clock has moved, or zero if no more than a held-up reading could explain.
pub fn jump(milliseconds: i64) -> i64 {
    if milliseconds.unsigned_abs() > 2000 { milliseconds } else { 0 }
}

impl ClockSetting {
    /// Gives `None` without /proc.
    pub fn now() -> Option<Self> {
        let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        let namespace = fs::read_link("/proc/self/ns/time").unwrap_or_default();
        let (wall, up) = (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), clock_gettime(ClockId::Boottime));
        Some(Self {
            boot: format!("{} {}", id.trim(), namespace.display()),
            booted: wall.as_millis() as i64 - (up.tv_sec * 1000 + up.tv_nsec / 1_000_000),
        })
    }

    /// Gives the [`jump`] since `earlier`, unless that was in another boot.
    pub fn since(&self, earlier: &Self) -> Option<i64> {
        (self.boot == earlier.boot).then(|| jump(self.booted.saturating_sub(earlier.booted)))
    }
}
