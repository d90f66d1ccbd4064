//! What counts a rule's packets, or its refusals.

use bytemuck::{Pod, Zeroable};

use crate::{
    algorithms::{gcra::Bucket, window::Window},
    base::time::Nanos,
    collections::{set::EvictionScore, table::Table},
};

/// An algorithm, with the table of its states. It is a window if `window.cell` is set, and otherwise a bucket.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Meter {
    pub table: Table,
    pub bucket: Bucket,
    pub window: Window,
}

impl Meter {
    #[inline(always)]
    pub fn is_window(&self) -> bool {
        self.window.cell != 0
    }

    #[inline(always)]
    pub fn score(&self, now: Nanos) -> EvictionScore {
        if self.is_window() { self.window.score(now) } else { self.bucket.score(now) }
    }
}
