//! Tells a few nanoseconds apart in sends that take thousands.
//!
//! A send across a veth returns once the other side has handled the packet. Subjects take turns at batches so short
//! that neighbours meet the same load on the machine, and the median of their differences leaves out the interrupted
//! ones.

use std::time::Instant;

use anyhow::{Context, Result};
use aya::programs::{Xdp, XdpMode};
use limiter_tests::{
    figures::Summary,
    interrupt,
    namespace::Namespace,
    network::{DEVICE, Network},
    traffic::Wire,
};

use crate::{cpus, flood::Frames, guards::Guard, programs::Judge};
use std::ffi::CString;

/// Packets. The change from one subject to the next costs a few cache misses, which a batch must make small.
const BATCH: u32 = 250;

/// The nanoseconds per packet of each turn's batch, by subject.
pub struct Turns(Vec<Vec<f64>>);

impl Turns {
    /// Sends about `packets` into each network.
    pub fn of_networks(networks: &[&Network], frames: &mut Frames, packets: u32) -> Result<Self> {
        let wires = networks.iter().map(|network| Wire::out_of(&network.client, DEVICE));
        let wires = wires.collect::<Result<Vec<_>>>()?;
        Self::take(&networks[0].client, wires.len(), frames, packets, |subject| Ok(&wires[subject]))
    }

    /// Sends about `packets` to the XDP program on each namespace's veth. nftables drops what they pass.
    ///
    /// With XDP, two veths that are set up alike can differ by more than a program costs. So all take turns on one.
    /// That change is quick only because each program also stays attached where it is.
    pub fn of_programs(homes: &[&Namespace], frames: &mut Frames, packets: u32) -> Result<Self> {
        let mut programs = homes.iter().map(|home| Ok(Judge::new(home)?.0)).collect::<Result<Vec<Xdp>>>()?;
        let network = Network::new()?;
        Guard::Limiter.discard(&network.server, true)?;
        let wire = Wire::out_of(&network.client, DEVICE)?;
        let id = network.server.enter(|| Ok(programs[0].attach(&CString::new(DEVICE)?, XdpMode::Driver)?))?;
        let mut link = Some(programs[0].take_link(id)?);
        Self::take(&network.client, homes.len(), frames, packets, |subject| {
            let id = programs[subject].attach_to_link(link.take().context("the link has gone")?)?;
            link = Some(programs[subject].take_link(id)?);
            Ok(&wire)
        })
    }

    fn take<'a>(
        client: &Namespace,
        subjects: usize,
        frames: &mut Frames,
        packets: u32,
        mut way_to: impl FnMut(usize) -> Result<&'a Wire> + Send,
    ) -> Result<Self> {
        let mut order: Vec<_> = (0..subjects).collect();
        let turn = |_| {
            interrupt::check()?;
            let mut times = vec![0.0; subjects];
            fastrand::shuffle(&mut order);
            for &subject in &order {
                let (wire, start) = (way_to(subject)?, Instant::now());
                (0..BATCH).try_for_each(|_| wire.send(frames.any(), 1))?;
                times[subject] = start.elapsed().as_nanos() as f64 / f64::from(BATCH);
            }
            Ok(times)
        };
        // On a thread of its own, which alone is pinned.
        client.enter(|| {
            cpus::pin(cpus::choose(1)?[0])?;
            (0..packets.div_ceil(BATCH)).map(turn).collect::<Result<_>>().map(Self)
        })
    }

    pub fn whole(&self, subject: usize) -> f64 {
        Summary::of(self.0.iter().map(|times| times[subject])).median
    }

    /// By how much one subject exceeds another. Only one against one is fair: the mean of several is interrupted more
    /// often than a single batch, which would move the median.
    pub fn excess(&self, subject: usize, other: usize) -> f64 {
        Summary::of(self.0.iter().map(|times| times[subject] - times[other])).median
    }
}
