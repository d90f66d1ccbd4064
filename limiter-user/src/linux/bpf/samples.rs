//! The queue of sampled verdicts. It exists only while the daemon wants samples.

use std::cell::RefCell;

use anyhow::Result;
use aya::maps::{Map, MapData, RingBuf};
use aya_obj::generated::bpf_map_type;
use limiter_ebpf::{abi::sample::SampleRequest, base::time::Nanos};

use super::{Kernel, Sampler, maps};

/// A twentieth of a second of full-sized frames, at the most that all CPUs together sample.
const QUEUE_BYTES: usize = 8 << 20;

pub struct SampleQueue {
    pub map: MapData,
    ring: RefCell<RingBuf<MapData>>,
}

impl SampleQueue {
    pub fn new() -> Result<Self> {
        let map = maps::create::<(), ()>("limiter_samples", bpf_map_type::BPF_MAP_TYPE_RINGBUF, QUEUE_BYTES, 0)?;
        let ring = Map::RingBuf(maps::duplicate(&map)?).try_into()?;
        Ok(Self { map, ring: RefCell::new(ring) })
    }
}

impl Sampler for Kernel {
    fn request_samples(&self, request: SampleRequest, until: Nanos) -> Result<()> {
        self.shared[0].sample_request.set(bytemuck::cast(request));
        self.shared[0].sample_until.set(until.0);
        Ok(())
    }

    fn take_samples(&self) -> Vec<u8> {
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
