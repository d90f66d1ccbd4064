//! The stages of the [pipeline](crate::pipeline). None imports another.

pub mod answer;
pub mod bans;
pub mod challenge;
pub mod classify;
pub mod count;
pub mod delay;
pub mod exemptions;
pub mod fragments;
pub mod limits;
pub mod lists;
pub mod parse;
pub mod replies;
pub mod services;
pub mod state;

use core::ops::ControlFlow;

use crate::{abi::verdict::Verdict, base::verifier};

/// A stage either ends the packet's path with a verdict, or lets it go on with what it has found.
pub type Flow<T = ()> = ControlFlow<Verdict, T>;

/// Ends the path with an internal error if an index was out of range.
#[inline(always)]
fn in_range<T>(found: Option<T>) -> Flow<T> {
    let Some(found) = found else {
        verifier::rare();
        return Flow::Break(Verdict::INTERNAL_ERROR);
    };
    Flow::Continue(found)
}

/// What stands against a source. The later ones have more exemptions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denial {
    ForcedBlock,
    Block,
    FileBlock,
    Ban,
    /// Anyone could have sent the packets that earned this ban.
    SpoofableBan,
}
