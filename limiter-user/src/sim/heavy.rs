//! The heaviest sources of a stream of packets, in bounded memory.
//!
//! When the table is full its lighter half is forgotten. A source that comes back may have lost as much as the
//! heaviest of those, so it is ranked as if it had. That loss stays below the stream's packets over [`KEPT`], and no
//! source with more is ever missing.

use std::{cmp::Reverse, collections::HashMap};

use limiter_ebpf::net::address::{Address, Family, SourceKind};
use rustc_hash::FxSeededState;

use crate::{
    config::HOST_PREFIXES,
    types::{addresses::AddressRange, random},
};

/// Twice this many fill a table of 8,192 places, which stays in the cache.
const KEPT: usize = 3500;

/// One host: an IPv4 address, or an IPv6 /64 unless unrelated hosts share that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Source(Family, [u64; 2]);

impl Source {
    pub fn new(family: Family, address: Address) -> Self {
        let shared = SourceKind::of(family, address) == SourceKind::V6_SHARED;
        Self(family, [address.high, if shared { address.low } else { 0 }])
    }

    pub fn range(self) -> AddressRange {
        let Self(family, [high, low]) = self;
        AddressRange::source(family, Address { high, low }, HOST_PREFIXES)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally<T> {
    pub passed: u64,
    pub dropped: u64,
    /// The most packets that may have been forgotten.
    pub slack: u64,
    /// Whatever else the caller keeps.
    pub more: T,
}

impl<T> Tally<T> {
    pub fn packets(&self) -> u64 {
        self.passed + self.dropped
    }
}

pub struct Heavy<T> {
    /// The seed is secret, as senders choose the keys.
    tallies: HashMap<Source, Tally<T>, FxSeededState>,
    floor: u64,
    packets: u64,
}

impl<T> Default for Heavy<T> {
    fn default() -> Self {
        Self {
            tallies: HashMap::with_hasher(FxSeededState::with_seed(random::secret()[0] as usize)),
            floor: 0,
            packets: 0,
        }
    }
}

impl<T: Default> Heavy<T> {
    pub fn count(&mut self, source: Source, dropped: bool, packets: u64) -> &mut T {
        if self.tallies.len() >= 2 * KEPT {
            let mut bounds: Vec<_> = self.tallies.values().map(|tally| tally.packets() + tally.slack).collect();
            self.floor = *bounds.select_nth_unstable(KEPT).1;
            // To empty the table and fill it again is quicker than to leave it full of tombstones.
            let kept: Vec<_> =
                self.tallies.drain().filter(|(_, tally)| tally.packets() + tally.slack > self.floor).collect();
            self.tallies.extend(kept);
        }
        self.packets += packets;
        let tally = self.tallies.entry(source).or_insert_with(|| Tally { slack: self.floor, ..Tally::default() });
        *if dropped { &mut tally.dropped } else { &mut tally.passed } += packets;
        &mut tally.more
    }

    /// Gives the packets of all sources, evicted or not.
    pub fn packets(&self) -> u64 {
        self.packets
    }

    pub fn get(&self, source: Source) -> Option<&Tally<T>> {
        self.tallies.get(&source)
    }

    /// Gives the first `count` by some measure, the greatest first.
    pub fn top<K: Ord>(&self, count: usize, measure: impl Fn(&Tally<T>) -> K) -> Vec<(Source, &Tally<T>)> {
        let mut all: Vec<_> = self.tallies.iter().map(|(&source, tally)| (source, tally)).collect();
        let order = |(source, tally): &(Source, &Tally<T>)| (Reverse(measure(tally)), *source);
        if all.len() > count {
            all.select_nth_unstable_by_key(count, order);
            all.truncate(count);
        }
        all.sort_unstable_by_key(order);
        all
    }
}
