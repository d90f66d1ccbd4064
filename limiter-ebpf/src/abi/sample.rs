//! The samples that the program sends to the daemon, for `[protect]`, `top` and `capture`.

use bytemuck::{Pod, Zeroable};

use super::verdict::{Reason, RuleId};
use crate::{base::time::Nanos, net::packet::Packet};

/// The most bytes of a frame that follow its sample.
pub const MAX_CAPTURED: u32 = 2048;

/// What the daemon asks for, as one word of [`super::state::GlobalState`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct SampleRequest {
    /// Each CPU takes two to this power of samples in a period.
    pub budget_bits: u16,
    pub padding: u16,
    /// The most bytes to copy of a frame that passes, and of one that is dropped. Neither is zero.
    pub captured: [u16; 2],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Sample {
    /// The time on the fine clock.
    pub time: Nanos,
    /// Its state is always looked up. Its source is zero if none could be read.
    pub packet: Packet,
    /// The number of a [`Reason`].
    pub reason: u32,
    /// The rule that refused it, or [`RuleId::NONE`].
    pub rule: RuleId,
    /// The number of packets that it stands for.
    pub weight: u32,
    /// The number of samples before this one that found the queue full.
    pub missed: u32,
    pub interface: u32,
    pub frame_length: u32,
    /// The number of the frame's bytes that follow.
    pub captured: u64,
}

impl Sample {
    pub fn refuser(&self) -> Option<RuleId> {
        self.rule.some()
    }

    pub fn reason(&self) -> Option<Reason> {
        Reason::from_repr(self.reason.into())
    }

    pub fn passes(&self) -> bool {
        self.reason < Reason::Limited as u32
    }
}
