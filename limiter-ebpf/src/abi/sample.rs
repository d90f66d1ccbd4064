//! The samples that the program sends to the daemon, for `top` and `capture`.

use bytemuck::{Pod, Zeroable};

use super::verdict::{Reason, RuleId};
use crate::{
    base::time::Nanos,
    net::{
        address::{Address, Family},
        packet::Selector,
    },
};

/// The most bytes of a frame that follow its sample.
pub const MAX_CAPTURED: u32 = 2048;

/// What the daemon asks for, as one word of [`super::state::GlobalState`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct SampleRequest {
    /// The number of samples for each CPU in a period.
    pub budget: u32,
    /// This is nonzero to sample passed packets too.
    pub passes: u16,
    /// This is nonzero to copy the bytes of dropped frames.
    pub frames: u16,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Sample {
    /// The time on the fine clock.
    pub time: Nanos,
    /// The source is zero if none could be read.
    pub source: Address,
    pub family: Family,
    pub selector: Selector,
    /// The number of a [`Reason`].
    pub reason: u32,
    /// The rule that refused it, or [`RuleId::NONE`].
    pub rule: RuleId,
    /// The number of packets that it stands for.
    pub weight: u32,
    /// The number of samples before this one that found the queue full.
    pub missed: u32,
    pub interface: u32,
    /// The length of the IP packet.
    pub length: u32,
    pub frame_length: u32,
    /// The number of the frame's bytes that follow.
    pub captured: u32,
}

impl Sample {
    pub fn refuser(&self) -> Option<RuleId> {
        self.rule.some()
    }

    pub fn reason(&self) -> Option<Reason> {
        Reason::from_repr(self.reason)
    }
}
