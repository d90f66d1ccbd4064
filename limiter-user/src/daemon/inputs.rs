//! The inputs that the daemon also serves while a change is being built.
//!
//! The daemon's own code is synchronous. It runs the runtime, and so the tasks of its connections, only while it waits.

use std::{
    collections::VecDeque,
    os::fd::OwnedFd,
    rc::Rc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use tokio::{
    io::{Interest, unix::AsyncFd},
    runtime::Runtime,
    sync::{mpsc, oneshot},
    time::{Interval, MissedTickBehavior, interval, sleep_until},
};

use super::{Daemon, control::Call, core::Core, fleet::Note, health, scrapes::Scrape};
use crate::linux::bpf::Datapath;

/// The pause between batches of offences. It bounds the daemon's work in a flood, and adds this much to a ban's delay.
const OFFENCE_PAUSE: Duration = Duration::from_millis(10);

#[expect(clippy::large_enum_variant, reason = "there is one at a time")]
pub enum Input {
    Call(Call),
    Offences,
    Scrape(Scrape),
    Health,
    KernelLog,
    Second,
}

/// What the daemon is handed before it has opened the kernel's state.
pub struct Channels {
    pub runtime: Rc<Runtime>,
    pub calls: mpsc::Receiver<Call>,
    pub scrapes: mpsc::Receiver<Scrape>,
}

pub struct Inputs {
    channels: Channels,
    /// Commands that came during a build, and wait for its change to end.
    postponed: VecDeque<Call>,
    offences: AsyncFd<OwnedFd>,
    /// The last batch of offences may not have been all of them.
    more_offences: bool,
    kernel_log: AsyncFd<OwnedFd>,
    second: Interval,
    next_offences: Instant,
    next_health: Instant,
    errors: ErrorLog,
}

impl Inputs {
    pub fn new(channels: Channels, signals: [OwnedFd; 2]) -> Result<Self> {
        let [offences, kernel_log] = signals.map(readable);
        let mut second = interval(Duration::from_secs(1));
        second.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self {
            channels,
            postponed: VecDeque::new(),
            offences: offences?,
            more_offences: false,
            kernel_log: kernel_log?,
            second,
            next_offences: Instant::now(),
            next_health: Instant::now(),
            errors: ErrorLog::default(),
        })
    }

    pub fn take_postponed(&mut self) -> Option<Call> {
        self.postponed.pop_front()
    }

    /// Waits for the next input. The breakers are updated only if `has_health`.
    pub async fn next(&mut self, has_health: bool) -> Input {
        let offences = async {
            pause(self.next_offences).await;
            if !self.more_offences {
                until_readable(&self.offences).await;
            }
        };
        tokio::select! {
            Some(call) = self.channels.calls.recv() => Input::Call(call),
            Some(scrape) = self.channels.scrapes.recv() => Input::Scrape(scrape),
            () = offences => {
                self.next_offences = Instant::now() + OFFENCE_PAUSE;
                Input::Offences
            }
            () = pause(self.next_health), if has_health => {
                self.next_health = Instant::now() + health::INTERVAL;
                Input::Health
            }
            () = until_readable(&self.kernel_log) => Input::KernelLog,
            _ = self.second.tick() => Input::Second,
        }
    }

    /// Logs a failure of background work.
    pub fn log(&mut self, outcome: Result<()>) {
        outcome.unwrap_or_else(|error| self.errors.log(&error));
    }
}

impl<K: Datapath> Daemon<K> {
    /// Runs slow work on another thread. Meanwhile bans start, breakers are kept open, and questions are answered.
    pub(super) fn in_background<T: Send + 'static>(&mut self, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        // Before the first policy there is nothing to serve.
        if !self.has_started() {
            return Ok(work());
        }
        let (done, mut outcome) = oneshot::channel();
        let worker = thread::Builder::new().name("build".into()).spawn(|| _ = done.send(work()));
        worker.context("cannot start a thread")?;
        let runtime = self.inputs.channels.runtime.clone();
        loop {
            let has_health = self.health.is_active(&self.core.running.config);
            let next = wait(&runtime, async {
                tokio::select! {
                    biased;
                    outcome = &mut outcome => Err(outcome),
                    input = self.inputs.next(has_health) => Ok(input),
                }
            });
            match next {
                Err(outcome) => return outcome.context("the thread that builds a change has failed"),
                Ok(Input::Call(call)) if call.request.waits_for_changes() => self.inputs.postponed.push_back(call),
                Ok(input) => self.serve(input),
            }
        }
    }

    /// Does all that an input needs, except the periodic work that could start a change.
    pub(super) fn serve(&mut self, input: Input) {
        let outcome = match input {
            Input::Call(call) => return self.answer(call),
            Input::KernelLog => return self.core.kernel.flush_log(),
            Input::Scrape(scrape) => self.status().map(|status| _ = scrape.send(status)),
            Input::Health => self.health.update(&mut self.core),
            Input::Offences => {
                let (now, Core { kernel, events, .. }) = (self.core.now(), &mut self.core);
                let batch = self.bans.handle_offences(&mut self.lists, kernel, events, now);
                self.fleet.as_mut().and_then(|member| member.tell(batch.banned, Note::Made(None)));
                self.inputs.more_offences = batch.more;
                batch.saved
            }
            Input::Second => {
                notify(NotifyState::Watchdog);
                let (now, Core { kernel, events, .. }) = (self.core.now(), &mut self.core);
                self.bans.tick(&mut self.lists.bans, kernel, events, now);
                kernel.totals().map(|totals| self.rates.push(totals))
            }
        };
        self.inputs.log(outcome);
    }
}

/// Runs the runtime until `event` has come. The tasks get a turn even if it is ready at once.
pub fn wait<T>(runtime: &Runtime, event: impl Future<Output = T>) -> T {
    runtime.block_on(async {
        tokio::task::yield_now().await;
        event.await
    })
}

/// Tells systemd, if that started the daemon.
pub fn notify(state: NotifyState) {
    _ = sd_notify::notify(&[state]).inspect_err(|error| log::debug!("cannot notify systemd: {error}"));
}

pub fn readable(source: OwnedFd) -> Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open and the same until it is dropped.
    Ok(unsafe { AsyncFd::register_with_interest(source, Interest::READABLE) }.map_err(std::io::Error::from)?)
}

/// Waits for new data. The caller must then read all of it, since only more data ends the next wait.
pub async fn until_readable(source: &AsyncFd<OwnedFd>) {
    source.readable().await.expect("the runtime outlives its sources").clear_ready();
}

pub async fn pause(until: Instant) {
    if until > Instant::now() {
        sleep_until(until.into()).await;
    }
}

/// Logs the same error only once a minute.
#[derive(Default)]
struct ErrorLog(Option<(String, Instant)>);

impl ErrorLog {
    fn log(&mut self, error: &anyhow::Error) {
        let text = format!("{error:#}");
        if self.0.as_ref().is_none_or(|(last, at)| *last != text || at.elapsed() > Duration::from_secs(60)) {
            log::error!("{text}");
            self.0 = Some((text, Instant::now()));
        }
    }
}
