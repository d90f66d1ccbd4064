//! The two clocks.

use core::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::Env;

/// A reading of one of the clocks. They do not share a zero.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct Nanos(pub u64);

impl Nanos {
    pub const MILLISECOND: u64 = 1_000_000;
    pub const SECOND: u64 = 1_000_000_000;

    pub fn after(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_nanos() as u64))
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Clock(u32);

impl Clock {
    /// The kernel's tick count: one load, in steps of 1 to 10 ms.
    pub const COARSE: Self = Self(0);
    /// The monotonic clock: exact, and dearer than all the rest of a packet's path.
    pub const FINE: Self = Self(1);

    #[inline(always)]
    pub fn read(self, env: &impl Env) -> Nanos {
        if env.settings().fine_clock.on() && self == Self::FINE { env.fine_now() } else { env.coarse_now() }
    }
}

/// Both clocks at one moment.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Moment {
    pub coarse: Nanos,
    pub fine: Nanos,
}

impl Moment {
    pub fn before(self, duration: Duration) -> Self {
        let earlier = |Nanos(time)| Nanos(time.saturating_sub(duration.as_nanos() as u64));
        Self { coarse: earlier(self.coarse), fine: earlier(self.fine) }
    }

    pub fn on(self, clock: Clock) -> Nanos {
        if clock == Clock::FINE { self.fine } else { self.coarse }
    }
}
