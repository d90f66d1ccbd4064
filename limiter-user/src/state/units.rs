//! What a rule's state words count in, so that what a source has used can be carried over to another limit.

use limiter_ebpf::{
    abi::{meter::Meter, rule::CompiledRule},
    base::time::{Clock, Moment, Nanos},
    collections::{set::EvictionScore, table::Table},
};
use serde::{Deserialize, Serialize};

use crate::config::Limit;

/// It is pinned with the layout, so a limit that was changed while no daemon ran is carried over too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Units {
    /// What a key stands for, and whether it counts packets, bytes or connections.
    pub keys: String,
    /// A count, and the nanoseconds of its period.
    rate: [u64; 2],
    /// The burst, or the count of a window.
    at_once: u64,
    fine_clock: bool,
    /// The limit's [`Meter`] and that of the strikes, without their tables.
    meters: [Vec<u64>; 2],
}

/// A meter, and the clock that it runs on.
#[derive(Clone, Copy, Debug)]
pub struct Timed {
    pub meter: Meter,
    pub clock: Clock,
}

impl Units {
    pub fn of(limit: &Limit, rule: &CompiledRule, key_version: u32) -> Self {
        let keys = (key_version, limit.per, limit.prefixes, limit.rate.unit, limit.connections);
        Self {
            keys: serde_json::to_string(&keys).expect("plain data"),
            rate: [limit.rate.count, limit.rate.period.as_nanos() as u64],
            at_once: limit.admitting().algorithm.burst().unwrap_or(limit.rate.count),
            fine_clock: rule.clock() == Clock::Fine,
            meters: [&rule.meter, &rule.strikes].map(|meter| bytemuck::cast_slice(bytemuck::bytes_of(meter)).to_vec()),
        }
    }

    /// Says whether it admits more than `before` in some way, and less in none.
    pub fn is_looser_than(&self, before: &Self) -> bool {
        let terms = |own: &Self, other: &Self| (u128::from(own.rate[0]) * u128::from(other.rate[1]), own.at_once);
        let (new, old) = (terms(self, before), terms(before, self));
        new != old && new.0 >= old.0 && new.1 >= old.1
    }

    /// Gives the limit and the strikes, over these tables.
    pub(super) fn meters(&self, tables: [Table; 2]) -> Option<[Timed; 2]> {
        let timed = |number: usize, clock| {
            let meter: Meter = bytemuck::try_pod_read_unaligned(bytemuck::cast_slice(&self.meters[number])).ok()?;
            Some(Timed { meter: Meter { table: tables[number].evicting(meter.score(Nanos(0)), 0), ..meter }, clock })
        };
        Some([timed(0, if self.fine_clock { Clock::Fine } else { Clock::Coarse })?, timed(1, Clock::Coarse)?])
    }
}

impl Timed {
    pub fn score(&self, now: Moment) -> EvictionScore {
        self.meter.score(now.on(self.clock))
    }

    /// Says whether a state word means the same to both. A window's does not depend on its limit.
    pub fn reads_like(&self, other: &Self) -> bool {
        let form = |Self { meter: Meter { bucket, window, .. }, clock }: Self| {
            (clock, bucket, window.cell, window.span, window.ring, window.step)
        };
        form(*self) == form(*other)
    }
}
