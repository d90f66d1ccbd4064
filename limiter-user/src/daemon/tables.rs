//! Has the tables follow the traffic: they grow under pressure, and shrink again once it has passed.

use std::time::Instant;

use anyhow::{Context, Result};

use super::{Daemon, change::Next};
use crate::{
    linux::bpf::Datapath,
    state::{
        growth::{Growth, REVIEW},
        layout::Layout,
    },
    types::text::{grouped, quoted},
};

pub struct TableMonitor {
    growth: Growth,
    /// No review comes before this.
    pub next_review: Instant,
}

impl TableMonitor {
    pub fn new() -> Self {
        Self { growth: Growth::default(), next_review: Instant::now() }
    }
}

impl<K: Datapath> Daemon<K> {
    pub(super) fn has_evicted(&self) -> bool {
        self.core.kernel.shared().has_evicted.get() != 0
    }

    /// Runs once a second, and soon after an eviction.
    pub(super) fn review_tables(&mut self) -> Result<()> {
        let started = Instant::now();
        if started < self.tables.next_review {
            return Ok(());
        }
        let resized = self.resize_tables();
        // To look in vain, or to try what the kernel refuses, takes a hundredth of the time.
        let rest = if matches!(resized, Ok(true)) { REVIEW } else { REVIEW.max(100 * started.elapsed()) };
        self.tables.next_review = Instant::now() + rest;
        resized.map(drop).context("cannot resize the tables")
    }

    fn resize_tables(&mut self) -> Result<bool> {
        let kernel = &self.core.kernel;
        kernel.shared().has_evicted.set(0);
        let needs = self.tables.growth.review(kernel.layout(), kernel.totals()?, kernel.now(), || kernel.memory())?;
        if needs.is_none() && !kernel.holds_old_state() {
            return Ok(false);
        }
        let before = kernel.layout().clone();
        self.apply(Next { needs: needs.unwrap_or_default(), ..Next::default() })?;
        self.announce_sizes(&before);
        Ok(true)
    }

    fn announce_sizes(&mut self, before: &Layout) {
        let rules = &self.core.kernel.layout().rules;
        for ((name, place), was) in rules.iter().zip(before.rules.values()) {
            let (rule, slots) = (quoted(name), grouped(place.slots().into()));
            if place.shapes.overflows && !was.shapes.overflows {
                let message =
                    format!("rule {rule} has more sources than its {slots} slots, and no memory to grow into");
                log::warn!("{message}");
                self.core.events.publish_unlogged("table-full", name, message);
            } else if place.slots() != was.slots() && place.keys != was.keys {
                log::info!("the table of rule {rule} now has {slots} slots");
            }
        }
    }
}
