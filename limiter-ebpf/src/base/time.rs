//! The two clocks.

use core::time::Duration;

use bytemuck::{Pod, Zeroable};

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clock {
    /// The kernel's tick count. It takes one load to read, and moves in steps of 1 to 10 ms.
    Coarse,
    /// The monotonic clock. It is exact, and costs more than all the rest of a packet's path.
    Fine,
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
        if clock == Clock::Fine { self.fine } else { self.coarse }
    }
}
