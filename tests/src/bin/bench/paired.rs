//! Tells a few nanoseconds apart in sends that take thousands.
//!
//! A send across a veth returns once the other side has handled the packet. Networks take turns at batches so short
//! that neighbours share the machine's mood, and the median of their differences leaves out those that were interrupted.

use std::time::Instant;

use anyhow::Result;
use limiter_tests::{
    figures::Summary,
    interrupt,
    network::{DEVICE, Network},
    traffic::Wire,
};

use crate::{cpus, flood::Frames};

/// Packets. The change from one network to the next costs a few cache misses, which a batch must make small.
const BATCH: u32 = 250;

/// The nanoseconds per packet of each turn's batch, by network.
pub struct Turns(Vec<Vec<f64>>);

impl Turns {
    /// Sends about `packets` into each network.
    pub fn take(networks: &[&Network], frames: &mut Frames, packets: u32) -> Result<Self> {
        let wires = networks.iter().map(|network| Wire::out_of(&network.client, DEVICE));
        let wires = wires.collect::<Result<Vec<_>>>()?;
        let mut order: Vec<_> = (0..wires.len()).collect();
        let mut turn = |_| {
            interrupt::check()?;
            let mut times = vec![0.0; wires.len()];
            fastrand::shuffle(&mut order);
            for &network in &order {
                let start = Instant::now();
                (0..BATCH).try_for_each(|_| wires[network].send(frames.any(), 1))?;
                times[network] = start.elapsed().as_nanos() as f64 / f64::from(BATCH);
            }
            Ok(times)
        };
        // On a thread of its own, which alone is pinned.
        networks[0].client.enter(|| {
            cpus::pin(cpus::choose(1)?[0])?;
            (0..packets.div_ceil(BATCH)).map(&mut turn).collect::<Result<_>>().map(Self)
        })
    }

    /// The median, over the turns, of a figure that is worked out from one turn's times.
    pub fn median(&self, figure: impl Fn(&[f64]) -> f64) -> f64 {
        Summary::of(self.0.iter().map(|times| figure(times))).median
    }
}
