//! Turns sampling on while `top` or `capture` is connected, and passes the samples on.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use limiter_ebpf::{abi::sample::SampleRequest, base::time::Nanos};
use tokio::sync::broadcast;

use super::{
    control::{Caller, MAX_FOLLOWERS, TIMEOUT, line},
    core::Core,
};
use crate::{
    api::protocol::{Batch, Tap, samples},
    linux::{
        bpf::{Datapath, Sampler},
        host::Framing,
    },
    types::error::Hinted,
};

/// The pause between batches.
pub const PAUSE: Duration = Duration::from_millis(50);
/// This is how long the program goes on sampling without word from the daemon.
const LEASE: Duration = Duration::from_secs(5);
/// Samples of passed packets, and of dropped ones, that all CPUs share in a quarter of a second. A source with a
/// thousandth of the traffic is then counted to within about a tenth after five seconds, even on one CPU of two.
const BUDGET: u32 = 16384;
const LEAST_BUDGET: u32 = 256;
/// This is how many batches a reader may fall behind.
const BACKLOG: usize = 8;

pub struct Watchers {
    sources: broadcast::Sender<Arc<[u8]>>,
    frames: broadcast::Sender<Arc<[u8]>>,
    budget: u32,
}

impl Watchers {
    pub fn new() -> Self {
        // SAFETY: it takes no pointer.
        let cpus = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as u32;
        let (sources, frames) = (broadcast::Sender::new(BACKLOG), broadcast::Sender::new(BACKLOG));
        Self { sources, frames, budget: (BUDGET / cpus).max(LEAST_BUDGET) }
    }

    pub fn count(&self) -> usize {
        self.sources.receiver_count() + self.frames.receiver_count()
    }

    /// Adds a reader. With `frames`, dropped packets bring their bytes.
    pub fn subscribe(&self, frames: bool) -> Result<broadcast::Receiver<Arc<[u8]>>> {
        let full = || Hinted::new(format!("{MAX_FOLLOWERS} copies of `top` and `capture` are already running"));
        ensure!(self.count() < MAX_FOLLOWERS, full().fix("stop one of them"));
        Ok(if frames { &self.frames } else { &self.sources }.subscribe())
    }

    /// Asks the program for the samples that the readers want, and says whether there are any readers.
    pub fn request(&self, sampler: &impl Sampler, now: Nanos) -> Result<bool> {
        let [passes, frames] = [&self.sources, &self.frames].map(|feed| u16::from(feed.receiver_count() > 0));
        let until = if self.count() > 0 { now.after(LEASE) } else { Nanos(0) };
        sampler.request_samples(SampleRequest { budget: self.budget, passes, frames }, until)?;
        Ok(self.count() > 0)
    }

    /// Sends what has been sampled since the last call, even if that is nothing.
    pub fn pass_samples(&self, core: &Core<impl Datapath>) {
        let records = core.kernel.take_samples();
        let named: BTreeSet<_> = samples(&records).filter_map(|(sample, _)| Some(sample.refuser()?.number())).collect();
        let rules = core.kernel.layout().rules.iter().filter(|(_, place)| named.contains(&place.id));
        let describe = |key: &String| match core.running.config.services.iter().find(|service| service.key() == *key) {
            Some(service) => format!("service {}", service.name),
            None => format!("rule {key}"),
        };
        let taps = core.bindings.present().into_iter().map(|interface| Tap {
            index: interface.index,
            bare: interface.framing == Framing::Bare,
            name: interface.name,
        });
        let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let mut message = line(&Batch {
            bytes: records.len(),
            gap: false,
            epoch: wall.wrapping_sub(core.kernel.now().fine.0),
            refusers: rules.map(|(name, place)| (place.id, describe(name))).collect(),
            interfaces: taps.collect(),
        });
        message.extend(records);
        let message = Arc::<[u8]>::from(message);
        for feed in [&self.sources, &self.frames] {
            _ = feed.send(message.clone());
        }
    }
}

/// Sends a reader its batches, or tells it why there are none.
pub fn stream(caller: Caller, feed: Result<broadcast::Receiver<Arc<[u8]>>>) {
    let gap = |_| line(&Batch { gap: true, ..Batch::default() }).into();
    match feed {
        Ok(feed) => tokio::spawn(caller.stream(Vec::new(), feed, gap, Some(TIMEOUT))),
        Err(error) => tokio::spawn(caller.answer::<()>(Err(error))),
    };
}
