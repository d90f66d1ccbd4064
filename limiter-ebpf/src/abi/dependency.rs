//! How the hooks on this host's own calls name a dependency's address and a handshake with it.

use bytemuck::{Pod, Zeroable};

use crate::{
    base::time::Nanos,
    net::address::{Address, Family},
};

/// The most handshakes that are followed at once. Any more are no outcome.
pub const MAX_HANDSHAKES: u32 = 16_384;

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Endpoint {
    pub address: Address,
    pub family: Family,
    pub port: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Callee {
    pub gate: u64,
    /// A handshake that takes this many nanoseconds is slow.
    pub slow: u64,
}

/// A SYN that awaits its answer. An answer must echo the sequence number, so nobody off the path can spoof one.
///
/// ```text
///  63  48 47        32 31              0
/// | gate | local port | sequence number |
/// ```
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Handshake(pub u64);

impl Handshake {
    #[inline(always)]
    pub fn new(gate: u64, local_port: u16, sequence: u32) -> Self {
        Self(gate << 48 | u64::from(local_port) << 32 | u64::from(sequence))
    }

    pub fn gate(self) -> u32 {
        (self.0 >> 48) as u32
    }
}

/// When a handshake's first SYN left, and its latest, on the fine clock.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Attempt {
    pub began: Nanos,
    pub admitted: Nanos,
}

impl Attempt {
    /// This is longer than a packet waits in a queue, and shorter than the second after which a SYN is sent again.
    const LEAVING: u64 = 500 * Nanos::MILLISECOND;

    /// Says whether a SYN seen at `now` is the one that was last admitted. It meets the egress hook of each device that
    /// it crosses, such as a VLAN, the bond beneath that and a port of the bond, and is judged only by the first.
    #[inline(always)]
    pub fn is_still_leaving(self, now: Nanos) -> bool {
        now.0 < self.admitted.0.wrapping_add(Self::LEAVING)
    }
}
