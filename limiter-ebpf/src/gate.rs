//! The kernel's side of a circuit breaker: one line of words that the daemon writes.

use crate::{clock::Nanos, counters::RuleId, word::Word};

/// The most addresses of all dependencies together. Their gates follow those of the services, which go by number.
pub const MAX_ENDPOINTS: u32 = 1024;
pub const GATES: u32 = RuleId::COUNT + MAX_ENDPOINTS;

/// Every state but closed has a deadline on the coarse clock, which a living daemon keeps pushing back.
#[repr(C)]
#[derive(Debug, Default)]
pub struct Gate {
    /// Until then, only `probes` more calls get through: none while open, a few while half open.
    pub guarded_until: Word,
    /// Signed, since CPUs may take the last at once.
    pub probes: Word,
    pub shed_until: Word,
    /// The local port of the daemon's health check, plus one.
    pub check_port: Word,
    /// How the handshakes with a dependency have ended.
    pub ok: Word,
    pub slow: Word,
    pub failed: Word,
    /// Calls to a dependency that were not let out.
    pub refused: Word,
}

impl Gate {
    /// Whether a new call may go through.
    #[inline(always)]
    pub fn admits(&self, now: Nanos) -> bool {
        now.0 >= self.guarded_until.get() || self.probes.get() as i64 > 0 && self.probes.add(u64::MAX) as i64 > 0
    }

    #[inline(always)]
    pub fn is_check(&self, source_port: u16) -> bool {
        self.check_port.get() == u64::from(source_port) + 1
    }
}
