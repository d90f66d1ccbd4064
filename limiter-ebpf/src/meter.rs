//! An algorithm together with the table of its states.

use bytemuck::{Pod, Zeroable};

use crate::{
    Machine,
    bucket::{self, Bucket},
    clock::Nanos,
    share::Share,
    table::{Gauge, Slot, Table},
    window::Window,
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
    fn is_window(&self, machine: &impl Machine) -> bool {
        machine.settings().windows.on() && self.window.cell != 0
    }

    #[inline(always)]
    pub fn gauge(&self, machine: &impl Machine, now: Nanos) -> Gauge {
        if self.is_window(machine) { self.window.gauge(now) } else { self.bucket.gauge(now) }
    }

    #[inline(always)]
    pub fn take(&self, machine: &impl Machine, slot: &Slot, now: u64, demand: Demand) -> bool {
        if self.is_window(machine) {
            let limit = demand.share.fewer(self.window.limit);
            self.window.take(machine, &self.table, slot, now, demand.amount, limit)
        } else {
            self.bucket.take(slot.state, now, demand.cost(&self.bucket))
        }
    }

    #[inline(always)]
    pub fn refund(&self, machine: &impl Machine, slot: &Slot, now: Nanos, demand: Demand) {
        if self.is_window(machine) {
            self.window.refund(slot.state, self.window.gauge(now).now, demand.amount);
        } else {
            bucket::refund(slot.state, demand.cost(&self.bucket));
        }
    }
}
