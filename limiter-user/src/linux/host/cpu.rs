//! How busy the CPUs are.

use std::fs;

/// Ticks since boot, of all CPUs together.
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuTime {
    idle: u64,
    all: u64,
}

impl CpuTime {
    pub fn now() -> Option<Self> {
        let text = fs::read_to_string("/proc/stat").ok()?;
        // User, nice, system, idle, waiting for I/O, interrupts, soft interrupts, stolen. Guests are within the first
        // two.
        let ticks: Vec<u64> =
            text.lines().next()?.split_whitespace().skip(1).take(8).map_while(|field| field.parse().ok()).collect();
        Some(Self { idle: ticks.get(3..5)?.iter().sum(), all: ticks.iter().sum() })
    }

    /// Gives the busy share of the time, from 0 to 1.
    pub fn busy_since(self, earlier: Self) -> Option<f64> {
        let all = self.all.checked_sub(earlier.all).filter(|&all| all > 0)?;
        Some(1.0 - self.idle.saturating_sub(earlier.idle) as f64 / all as f64)
    }
}
