//! The daemon's life: start, the loop, and the two ways to end.

use std::{
    fs,
    os::fd::OwnedFd,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::{
    io::{Interest, unix::AsyncFd},
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    time::{MissedTickBehavior, interval, sleep_until},
};

use super::{
    Daemon, Origin, Running,
    control::{self, Call, Caller},
    fleet, health,
    lists::describe,
    scrapes::Endpoint,
    watch,
};
use crate::{
    guard::entries::Kind,
    host::{self, Interface, Mode, protected, requirements},
    instance::Instance,
    kernel,
    protocol::{Done, Request},
};

/// The pause between batches of offences. It bounds the daemon's work in a flood, and adds this much to a ban's delay.
const OFFENCE_PAUSE: Duration = Duration::from_millis(10);

enum Ending {
    /// Take the limits away, and then tell whoever asked.
    Detach(Option<Caller>),
    /// Leave them in force for the next daemon.
    HandOver,
}

pub fn run(instance: &Instance, origin: Origin, mode: Option<Mode>) -> Result<()> {
    map_large_blocks();
    let running = Running::load(origin.clone())?;
    // One that the file names may come later, as at boot. One that has just been typed is more likely a mistake.
    origin.interfaces.iter().try_for_each(|name| Interface::require(name).map(drop))?;
    requirements::kernel()?;
    requirements::privileges()?;
    let lock = instance.lock()?.ok_or_else(|| {
        let command = instance.command();
        anyhow!(
            "a daemon is already running for instance {instance}\n  \
             fix: change its rules with `{command} set`, or stop it with `{command} detach`\n   \
             or: give this one a name of its own with --instance"
        )
    })?;
    raise_descriptor_limit();
    requirements::bpf_file_system()?;

    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let ending = serve(instance, running, mode).await;
        notify(NotifyState::Stopping);
        _ = fs::remove_file(instance.socket());
        match ending {
            Ok(Ending::HandOver) => log::info!("leaving the limits in force for the next daemon"),
            Ok(Ending::Detach(caller)) => {
                kernel::detach(&instance.pins())?;
                log::info!("detached");
                drop(lock);
                if let Some(caller) = caller {
                    caller.answer(Ok(Done::new("detached, and stopped the daemon"))).await;
                }
            }
            // What was in force stays so. If nothing was, nothing is left behind.
            Err(error) => {
                if kernel::in_force(&instance.pins())? == 0 {
                    kernel::detach(&instance.pins())?;
                } else {
                    log::warn!("this daemon is giving up, and the limits are still in force");
                }
                return Err(error);
            }
        }
        Ok(())
    })
}

async fn serve(instance: &Instance, running: Running, mode: Option<Mode>) -> Result<Ending> {
    // Before anything is attached, so that a signal during the start is not lost.
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let (mut hang_up, mut hand_over) = (signal(SignalKind::hangup())?, signal(SignalKind::user_defined2())?);
    let host_changes = readable(host::changes()?)?;

    let (asker, mut scrapes) = mpsc::channel(1);
    let mut daemon = Daemon::start(instance, running, mode, Endpoint::new(asker))?;
    log::info!("running with {}", daemon.sources.summary(&daemon.running.config));
    let mut calls = control::listen(&instance.socket())?;
    let [offences, messages] = daemon.kernel.signals()?.map(readable);
    let (offences, messages) = (offences?, messages?);
    release_memory();
    notify(NotifyState::Ready);

    let mut second = interval(Duration::from_secs(1));
    second.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut servers = protected::named_in_files();
    // Each kind of work that the outside can cause waits a while after its last turn.
    let [mut next_offences, mut next_host, mut next_expiry, mut next_samples, mut next_beat] = [Instant::now(); 5];
    let mut complaints = Complaints::default();
    let ending = loop {
        let expiry = daemon.running.next_expiry().map(|expiry| expiry.max(next_expiry));
        let outcome = tokio::select! {
            _ = interrupt.recv() => break Ending::Detach(None),
            _ = terminate.recv() => break Ending::Detach(None),
            _ = hand_over.recv() => return daemon.ledger.store.sync().map(|()| Ending::HandOver),
            _ = hang_up.recv() => {
                _ = reload(&mut daemon).inspect_err(|error| log::error!("the running rules stay: {error:#}"));
                Ok(())
            }
            Some(call) = calls.recv() => match answer(&mut daemon, call) {
                Some(ending) => break ending,
                None => Ok(()),
            },
            ready = async { pause(next_offences).await; offences.readable().await } => {
                next_offences = Instant::now() + OFFENCE_PAUSE;
                let heard = daemon.hear_offences();
                if matches!(heard, Ok(false)) {
                    ready?.clear_ready();
                }
                heard.map(drop)
            }
            Some(message) = fleet::message(&mut daemon.fleet) => daemon.hear_fleet(message),
            Some(scrape) = scrapes.recv() => daemon.status().map(|status| _ = scrape.send(status)),
            () = pause(next_samples), if daemon.kernel.is_sampling() => {
                let passed = daemon.pass_samples();
                next_samples = Instant::now() + if passed.is_ok() { watch::PAUSE } else { Duration::from_secs(1) };
                passed
            }
            () = pause(next_beat), if daemon.has_health() => {
                next_beat = Instant::now() + health::BEAT;
                daemon.beat()
            }
            ready = messages.readable() => {
                ready?.clear_ready();
                daemon.kernel.flush_log();
                Ok(())
            }
            ready = async { pause(next_host).await; host_changes.readable().await } => {
                ready?.clear_ready();
                while rustix::io::read(host_changes.get_ref(), &mut [0; 1]).is_ok() {}
                let started = Instant::now();
                let followed = daemon.follow_host();
                // A router's table is slow to read and never still, so looking in vain takes a fiftieth of the time.
                if !matches!(followed, Ok(true)) {
                    next_host = Instant::now() + 50 * started.elapsed();
                }
                followed.map(drop)
            }
            () = pause(expiry.unwrap_or(next_expiry)), if expiry.is_some() => {
                daemon.expire_overrides().inspect_err(|_| next_expiry = Instant::now() + Duration::from_secs(1))
            }
            _ = second.tick() => {
                notify(NotifyState::Watchdog);
                let changed =
                    daemon.is_guarded() && std::mem::replace(&mut servers, protected::named_in_files()) != servers;
                daemon.tick().and_then(|()| if changed { daemon.follow_host().map(drop) } else { Ok(()) })
            }
        };
        outcome.unwrap_or_else(|error| complaints.log(&error));
    };
    daemon.fleet.take().into_iter().for_each(fleet::Member::leave);
    Ok(ending)
}

/// Tells systemd, if that started the daemon.
fn notify(state: NotifyState) {
    _ = sd_notify::notify(&[state]).inspect_err(|error| log::debug!("cannot notify systemd: {error}"));
}

fn readable(source: OwnedFd) -> Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open and the same until it is dropped.
    Ok(unsafe { AsyncFd::register_with_interest(source, Interest::READABLE) }.map_err(std::io::Error::from)?)
}

async fn pause(until: Instant) {
    if until > Instant::now() {
        sleep_until(until.into()).await;
    }
}

fn answer(daemon: &mut Daemon, Call { request, caller }: Call) -> Option<Ending> {
    let (kind, subject, done) = match request {
        Request::Detach => return Some(Ending::Detach(Some(caller))),
        Request::Status => return send(caller, daemon.status()),
        Request::Config => return send(caller, daemon.running.printed()),
        Request::List { all, from } => return send(caller, Ok(daemon.list(all, from))),
        Request::Sanctions { most } => return send(caller, Ok(daemon.sanctions(most))),
        Request::Why(question) => return send(caller, daemon.why(&question)),
        Request::Events { recent } => {
            daemon.events.follow(caller, recent);
            return None;
        }
        Request::Samples { frames } => {
            daemon.watch(caller, frames);
            return None;
        }
        Request::Breaker { name, state, lasting } => {
            return send(caller, daemon.command_breaker(&name, state, lasting));
        }
        Request::Report { name, calls } => return send(caller, daemon.report(&name, calls)),
        Request::Degrade { level, lasting } => {
            ("degrade", level.map_or("auto".into(), |level| level.to_string()), daemon.degrade(level, lasting))
        }
        Request::Roster => return send_later(caller, daemon.roster()),
        Request::Publish { text } => return send_later(caller, daemon.publish(text)),
        Request::Forget { hosts } => return send_later(caller, daemon.forget(hosts)),
        Request::Reload => return send(caller, reload(daemon)),
        Request::Set { name, keys, lasting } => ("rule", name.clone(), daemon.edit(&name, Some(&keys), lasting)),
        Request::Unset { name, lasting } => ("rule", name.clone(), daemon.edit(&name, None, lasting)),
        Request::Add(addition) => (addition.kind.name(), describe(&addition.ranges), daemon.add(addition)),
        Request::Remove { kind, ranges, owner } => (
            if kind == Kind::Block { "unblock" } else { "disallow" },
            describe(&ranges),
            daemon.remove(kind, ranges, owner),
        ),
    };
    send(caller, published(daemon, kind, &subject, done))
}

fn reload(daemon: &mut Daemon) -> Result<Done> {
    let done = daemon.reload();
    if let Err(error) = &done {
        daemon.events.publish_unlogged("reload-failed", "configuration", format_args!("not reloaded: {error:#}"));
    }
    published(daemon, "reload", "configuration", done)
}

/// Answers in the background, and goes on.
fn send<T: serde::Serialize + 'static>(caller: Caller, result: Result<T>) -> Option<Ending> {
    let sent = caller.answer(result);
    tokio::spawn(async {
        sent.await;
        release_memory();
    });
    None
}

/// Answers once the work is done, and goes on meanwhile.
fn send_later<T: serde::Serialize + Send + 'static>(
    caller: Caller,
    work: Result<impl Future<Output = Result<T>> + Send + 'static>,
) -> Option<Ending> {
    tokio::spawn(async { caller.answer(async { work?.await }.await).await });
    None
}

fn published(daemon: &mut Daemon, kind: &str, subject: &str, done: Result<Done>) -> Result<Done> {
    done.inspect(|done| {
        daemon.events.publish(kind, subject, &done.message);
        done.warnings.iter().for_each(|warning| log::warn!("{warning}"));
    })
}

/// Each health check needs a socket.
fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// Has each large block go back to the system when it is freed, which lowers the peak while a list is rebuilt.
fn map_large_blocks() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and no other thread runs yet.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
    }
}

/// Gives back what compiling a policy or reading a list has freed, which glibc would keep.
pub(super) fn release_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and leaves every live allocation alone.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Logs a fault of the background work, but the same one only once a minute.
#[derive(Default)]
struct Complaints(Option<(String, Instant)>);

impl Complaints {
    fn log(&mut self, error: &anyhow::Error) {
        let text = format!("{error:#}");
        if self.0.as_ref().is_none_or(|(last, at)| *last != text || at.elapsed() > Duration::from_secs(60)) {
            log::error!("{text}");
            self.0 = Some((text, Instant::now()));
        }
    }
}
