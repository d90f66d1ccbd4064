//! The kernel's side of a circuit breaker: one line of words that the daemon writes.

use super::verdict::RuleId;
use crate::base::{
    time::Nanos,
    word::{AtomicWords, Word},
};

/// The most addresses of all dependencies together. Their gates follow those of the services, which go by number.
pub const MAX_ENDPOINTS: u32 = 1024;
pub const GATES: u32 = RuleId::COUNT + MAX_ENDPOINTS;

/// Every state but closed has a deadline on the coarse clock, which a living daemon keeps pushing back.
#[repr(C)]
#[derive(Clone, Debug, Default)]
pub struct Gate {
    /// Until then, only `probes` more calls get through: none while open, a few while half open.
    pub guarded_until: Word,
    /// This is signed, since CPUs may take the last at once.
    pub probes: Word,
    pub shed_until: Word,
    /// A part of one bitmap over all gates: the local ports of the daemon's health checks. See [`check_bit`].
    pub check_ports: Word,
    /// These three count how the handshakes with a dependency have ended.
    pub ok: Word,
    pub slow: Word,
    pub failed: Word,
    /// Calls to a dependency that were not let out.
    pub refused: Word,
}

// SAFETY: it is a `repr(C)` struct of words.
unsafe impl AtomicWords for Gate {}

impl Gate {
    /// Says whether a new call may go through.
    #[inline(always)]
    pub fn admits(&self, now: Nanos) -> bool {
        now.0 >= self.guarded_until.get() || self.probes.get() as i64 > 0 && self.probes.add(u64::MAX) as i64 > 0
    }
}

/// Gives the gate and the bit that stand for a local port. A check may cross gates other than its own, and passes them
/// all.
#[inline(always)]
pub fn check_bit(port: u16) -> (u32, u64) {
    ((port / 64).into(), 1 << (port % 64))
}
