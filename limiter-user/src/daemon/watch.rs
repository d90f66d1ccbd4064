//! Asks the program for samples, and passes them on to `top` and `capture`.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use limiter_ebpf::{
    abi::sample::{MAX_CAPTURED, SampleRequest},
    base::time::Nanos,
};
use tokio::sync::broadcast;

use super::{
    control::{Caller, MAX_FOLLOWERS, TIMEOUT, line},
    core::Core,
};
use crate::{
    api::protocol::{Batch, Frames, Tap, samples},
    linux::{
        bpf::{Datapath, Sampler},
        host::Framing,
    },
    protect,
    types::error::Hinted,
};

/// The pause between batches.
pub const PAUSE: Duration = Duration::from_millis(50);
/// This is how long the program goes on sampling without word from the daemon.
const LEASE: Duration = Duration::from_secs(5);
/// All CPUs share two to this power of samples of passed packets in a quarter of a second, and as many of dropped ones.
/// A source with a thousandth of the traffic is then counted to within about a tenth after five seconds, even on one CPU of two.
const BUDGET_BITS: u16 = 14;
/// This is how many batches a reader may fall behind.
const BACKLOG: usize = 8;

pub struct Watchers {
    /// There is one for each kind of [`Frames`].
    feeds: [broadcast::Sender<Arc<[u8]>>; 3],
    cpu_bits: u16,
}

impl Watchers {
    pub fn new() -> Self {
        // SAFETY: it takes no pointer.
        let cpus = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1);
        Self { feeds: std::array::from_fn(|_| broadcast::Sender::new(BACKLOG)), cpu_bits: cpus.ilog2() as u16 }
    }

    pub fn count(&self) -> usize {
        self.feeds.iter().map(broadcast::Sender::receiver_count).sum()
    }

    pub fn subscribe(&self, frames: Frames) -> Result<broadcast::Receiver<Arc<[u8]>>> {
        let full = || Hinted::new(format!("{MAX_FOLLOWERS} copies of `top` and `capture` are already running"));
        ensure!(self.count() < MAX_FOLLOWERS, full().fix("stop one of them"));
        Ok(self.feeds[frames as usize].subscribe())
    }

    /// Asks the program for the samples that the readers want, or else for those that `[protect]` does.
    pub fn request(&self, sampler: &impl Sampler, now: Nanos) -> Result<()> {
        let wants = |frames: Frames| self.feeds[frames as usize].receiver_count() > 0;
        let wanted = [wants(Frames::All), wants(Frames::All) || wants(Frames::Dropped)];
        let captured = wanted.map(|is_whole| if is_whole { MAX_CAPTURED as u16 } else { protect::HEADERS });
        let bits = if self.count() > 0 { BUDGET_BITS } else { protect::BUDGET_BITS };
        // A flood may reach just one CPU of many.
        let budget_bits = bits - self.cpu_bits.min(bits.saturating_sub(8).max(4));
        sampler.request_samples(SampleRequest { budget_bits, padding: 0, captured }, now.after(LEASE))
    }

    /// Sends a batch, even an empty one.
    pub fn pass(&self, batch: &Batch, records: &[u8]) {
        if self.count() > 0 {
            let message = Arc::<[u8]>::from([&line(batch), records].concat());
            self.feeds.iter().for_each(|feed| _ = feed.send(message.clone()));
        }
    }
}

/// Gives what has been sampled since the last call.
pub fn take_samples(core: &Core<impl Datapath>) -> (Batch, Vec<u8>) {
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
    let batch = Batch {
        bytes: records.len(),
        gap: false,
        epoch: wall.wrapping_sub(core.kernel.now().fine.0),
        refusers: rules.map(|(name, place)| (place.id, describe(name))).collect(),
        interfaces: taps.collect(),
    };
    (batch, records)
}

/// Sends a reader its batches, or tells it why there are none.
pub fn stream(caller: Caller, feed: Result<broadcast::Receiver<Arc<[u8]>>>) {
    let gap = |_| line(&Batch { gap: true, ..Batch::default() }).into();
    match feed {
        Ok(feed) => tokio::spawn(caller.stream(Vec::new(), feed, gap, Some(TIMEOUT))),
        Err(error) => tokio::spawn(caller.answer::<()>(Err(error))),
    };
}
