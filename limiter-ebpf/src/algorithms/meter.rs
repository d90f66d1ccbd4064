//! An algorithm together with the table of its states.

use bytemuck::{Pod, Zeroable};

use super::{
    gcra::{self, Bucket},
    share::Share,
    window::Window,
};
use crate::{
    Env,
    base::time::Nanos,
    collections::table::{EvictionScore, Slot, Table},
};

/// A window if `window.cell` is set, else a bucket.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Meter {
    pub table: Table,
    pub bucket: Bucket,
    pub window: Window,
}

/// What one packet asks of a meter.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    /// One, or the packet's length.
    pub amount: u64,
    pub share: Share,
}

impl Demand {
    #[inline(always)]
    pub fn cost(&self, bucket: &Bucket) -> u64 {
        self.share.dearer(self.amount.wrapping_mul(bucket.cost))
    }
}

impl Meter {
    #[inline(always)]
    fn is_window(&self, env: &impl Env) -> bool {
        env.settings().windows.on() && self.window.cell != 0
    }

    #[inline(always)]
    pub fn score(&self, env: &impl Env, now: Nanos) -> EvictionScore {
        if self.is_window(env) { self.window.score(now) } else { self.bucket.score(now) }
    }

    #[inline(always)]
    pub fn take(&self, env: &impl Env, slot: &Slot, now: u64, demand: Demand) -> bool {
        if self.is_window(env) {
            let limit = demand.share.fewer(self.window.limit);
            self.window.take(env, &self.table, slot, now, demand.amount, limit)
        } else {
            self.bucket.take(slot.state, now, demand.cost(&self.bucket))
        }
    }

    #[inline(always)]
    pub fn refund(&self, env: &impl Env, slot: &Slot, now: Nanos, demand: Demand) {
        if self.is_window(env) {
            self.window.refund(slot.state, self.window.score(now).now, demand.amount);
        } else {
            gcra::refund(slot.state, demand.cost(&self.bucket));
        }
    }
}
