//! The queue of sampled verdicts. It exists only while someone watches.

use std::{cell::RefCell, os::fd::AsFd};

use anyhow::{Context, Result};
use aya::maps::{Map, MapData, RingBuf};
use aya_obj::generated::bpf_map_type;
use limiter_ebpf::{
    abi::{sample::SampleRequest, state::GlobalState},
    base::time::Nanos,
};

use super::{
    Kernel,
    maps::{self, Mapped},
};

/// A twentieth of a second of full-sized frames, at the most that all CPUs together sample.
const QUEUE_BYTES: usize = 8 << 20;

pub struct Queue {
    pub map: MapData,
    ring: RefCell<RingBuf<MapData>>,
}

impl Queue {
    pub fn new() -> Result<Self> {
        let map = maps::create::<(), ()>("limiter_samples", bpf_map_type::BPF_MAP_TYPE_RINGBUF, QUEUE_BYTES, 0)?;
        let ring = Map::RingBuf(MapData::from_fd(map.fd().as_fd().try_clone_to_owned()?)?).try_into()?;
        Ok(Self { map, ring: RefCell::new(ring) })
    }
}

impl Kernel {
    /// Whether the program in force has the code that samples.
    pub fn is_sampling(&self) -> bool {
        self.loaded.as_ref().is_some_and(|loaded| loaded.samples.is_some())
    }

    /// Has such a program sample until a time on the coarse clock, so that it stops by itself if the daemon dies.
    pub fn request_samples(&self, order: SampleRequest, until: Nanos) -> Result<()> {
        let shared = Mapped::<GlobalState>::new(&self.state.shared).context("cannot ask for samples")?;
        shared[0].sample_request.set(bytemuck::cast(order));
        shared[0].sample_until.set(until.0);
        Ok(())
    }

    /// The records that are waiting, end to end: each a [`limiter_ebpf::abi::sample::Sample`] and its bytes.
    pub fn take_samples(&self) -> Vec<u8> {
        let mut records = Vec::new();
        if let Some(queue) = self.loaded.as_ref().and_then(|loaded| loaded.samples.as_ref()) {
            let mut ring = queue.ring.borrow_mut();
            while records.len() < QUEUE_BYTES
                && let Some(record) = ring.next()
            {
                records.extend_from_slice(&record);
            }
        }
        records
    }
}
