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
    Daemon,
    change::Next,
    control::{Caller, MAX_FOLLOWERS, TIMEOUT, line},
};
use crate::{
    api::protocol::{Batch, Tap, samples},
    linux::host::Framing,
    types::error::Hinted,
};

/// Between batches.
pub const PAUSE: Duration = Duration::from_millis(50);
/// How long the program goes on sampling without word from the daemon.
const LEASE: Duration = Duration::from_secs(5);
/// Samples of passed packets, and of dropped ones, that all CPUs share in a quarter of a second. A source with a
/// thousandth of the traffic is then counted to within about a tenth after five seconds, even on one CPU of two.
const BUDGET: u32 = 16384;
const LEAST_BUDGET: u32 = 256;
/// How many batches a reader may fall behind.
const BACKLOG: usize = 8;

pub struct Watchers {
    sources: broadcast::Sender<Arc<[u8]>>,
    frames: broadcast::Sender<Arc<[u8]>>,
    budget: u32,
}

impl Watchers {
    pub fn new() -> Self {
        let cpus = aya::util::online_cpus().map_or(1, |cpus| cpus.len() as u32);
        let (sources, frames) = (broadcast::Sender::new(BACKLOG), broadcast::Sender::new(BACKLOG));
        Self { sources, frames, budget: (BUDGET / cpus).max(LEAST_BUDGET) }
    }

    pub fn count(&self) -> usize {
        self.sources.receiver_count() + self.frames.receiver_count()
    }
}

impl Daemon {
    /// Starts a stream of samples. With `frames`, dropped packets bring their bytes.
    pub(super) fn watch(&mut self, caller: Caller, frames: bool) {
        let feed = if frames { &self.watchers.frames } else { &self.watchers.sources }.subscribe();
        let mut start = || {
            ensure!(
                self.watchers.count() <= MAX_FOLLOWERS,
                Hinted::new(format!("{MAX_FOLLOWERS} copies of `top` and `capture` are already running"))
                    .fix("stop one of them")
            );
            self.follow_watchers()
        };
        let gap = |_| line(&Batch { gap: true, ..Batch::default() }).into();
        match start() {
            Ok(()) => tokio::spawn(caller.stream(Vec::new(), feed, gap, Some(TIMEOUT))),
            Err(error) => tokio::spawn(caller.answer::<()>(Err(error))),
        };
    }

    /// Renews the order for samples, and loads a program with or without sampling if that has changed.
    fn follow_watchers(&mut self) -> Result<()> {
        let Watchers { sources, frames, budget } = &self.watchers;
        let [passes, frames] = [sources, frames].map(|feed| u16::from(feed.receiver_count() > 0));
        let watched = self.watchers.count() > 0;
        let until = if watched { self.now().after(LEASE) } else { Nanos(0) };
        self.kernel.request_samples(SampleRequest { budget: *budget, passes, frames }, until)?;
        if watched != self.kernel.is_sampling() {
            self.apply(Next::default())?;
        }
        Ok(())
    }

    /// Sends what has been sampled since the last call, even if that is nothing.
    pub(super) fn pass_samples(&mut self) -> Result<()> {
        let records = self.kernel.take_samples();
        let named: BTreeSet<_> = samples(&records).filter_map(|(sample, _)| Some(sample.refuser()?.number())).collect();
        let rules = self.kernel.layout().rules.iter().filter(|(_, place)| named.contains(&place.id));
        let describe = |key: &String| match self.running.config.services.iter().find(|service| service.key() == *key) {
            Some(service) => format!("service {}", service.name),
            None => format!("rule {key}"),
        };
        let taps = self.bindings.present().into_iter().map(|interface| Tap {
            index: interface.index,
            bare: interface.framing == Framing::Bare,
            name: interface.name,
        });
        let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let mut message = line(&Batch {
            bytes: records.len(),
            gap: false,
            epoch: wall.wrapping_sub(self.kernel.now().fine.0),
            refusers: rules.map(|(name, place)| (place.id, describe(name))).collect(),
            interfaces: taps.collect(),
        });
        message.extend(records);
        let message = Arc::<[u8]>::from(message);
        for feed in [&self.watchers.sources, &self.watchers.frames] {
            _ = feed.send(message.clone());
        }
        self.follow_watchers()
    }
}
