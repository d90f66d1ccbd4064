//! The daemon's life: start, the loop, and the two ways to end.

use std::{
    fs,
    rc::Rc,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use limiter_ebpf::abi::features::Features;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::{
    runtime::Runtime,
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

use super::{
    Daemon, Origin, Setup,
    control::{self, Call, Caller},
    fleet,
    inputs::{Channels, Input, notify, pause, readable, until_readable, wait},
    rules::Running,
    scrapes::MetricsServer,
    watch,
};
use crate::linux::allocator;
use crate::{
    api::protocol::{Done, Request},
    linux::{
        bpf::{self, Datapath, Kernel},
        host::{self, Interface, Mode, protected, requirements},
        instance::Instance,
    },
    protect,
    types::error::Hinted,
};

enum Ending {
    /// Take the limits away, and then tell whoever asked.
    Detach(Option<Caller>),
    /// Leave them in force for the next daemon.
    HandOver,
}

/// What the loop wakes for. All but an [`Input`] can start a change, and so wait while one is being built.
enum Wakeup {
    Input(Input),
    Stop,
    HandOver,
    Reload,
    Fleet(fleet::Message),
    SamplesDue,
    Evictions,
    HostChanged,
    OverrideExpired,
}

pub fn run(instance: &Instance, origin: Origin, mode: Option<Mode>) -> Result<()> {
    allocator::tune_allocator();
    let running = Running::load(origin.clone())?;
    // One that the file names may come later, as at boot. One that has just been typed is more likely a mistake.
    origin.interfaces.iter().try_for_each(|name| Interface::require(name).map(drop))?;
    requirements::kernel()?;
    requirements::privileges()?;
    let lock = instance.lock()?.ok_or_else(|| {
        let command = instance.command();
        anyhow!(
            Hinted::new(format!("a daemon is already running for instance {instance}"))
                .fix(format!("change its rules with `{command} set`, or stop it with `{command} detach`"))
                .fix("give this one a name of its own with --instance")
        )
    })?;
    raise_descriptor_limit();
    requirements::bpf_file_system()?;

    let runtime = Rc::new(tokio::runtime::Builder::new_current_thread().enable_all().build()?);
    let _context = runtime.enter();
    let ending = serve(&runtime, instance, running, mode);
    notify(NotifyState::Stopping);
    _ = fs::remove_file(instance.socket());
    match ending {
        Ok(Ending::HandOver) => log::info!("leaving the limits in force for the next daemon"),
        Ok(Ending::Detach(caller)) => {
            bpf::detach(&instance.pins())?;
            log::info!("detached");
            drop(lock);
            if let Some(caller) = caller {
                runtime.block_on(caller.answer(Ok(Done::new("detached, and stopped the daemon", true))));
            }
        }
        // What was in force stays so. If nothing was, nothing is left behind.
        Err(error) => {
            if bpf::in_force(&instance.pins())? == 0 {
                bpf::detach(&instance.pins())?;
            } else {
                log::warn!("this daemon is giving up, and the limits are still in force");
            }
            return Err(error);
        }
    }
    Ok(())
}

fn serve(runtime: &Rc<Runtime>, instance: &Instance, running: Running, mode: Option<Mode>) -> Result<Ending> {
    // Before anything is attached, so that a signal during the start is not lost.
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let (mut hang_up, mut hand_over) = (signal(SignalKind::hangup())?, signal(SignalKind::user_defined2())?);
    let host_changes = readable(host::changes()?)?;

    let ((scrape_sender, scrapes), (call_sender, calls)) = (mpsc::channel(1), mpsc::channel(control::MAX_CLIENTS));
    let channels = Channels { runtime: runtime.clone(), calls, scrapes };
    let kernel = Kernel::open(&instance.pins())?;
    allocator::release();
    let setup = Setup { instance: instance.clone(), store: instance.store(), mode };
    let mut daemon = Daemon::start(setup, kernel, running, MetricsServer::new(scrape_sender), channels)?;
    log::info!("running with {}", daemon.lists.configured.summary(&daemon.core.running.config));
    control::listen(&instance.socket(), call_sender)?;
    allocator::release();
    notify(NotifyState::Ready);

    let mut servers = protected::named_in_files();
    // Each kind of work that the outside can cause waits a while after its last turn.
    let [mut next_host, mut next_expiry, mut next_samples] = [Instant::now(); 3];
    let caller = loop {
        let expiry = daemon.core.running.next_expiry().map(|expiry| expiry.max(next_expiry));
        let (has_health, is_sampling) =
            (daemon.health.is_active(&daemon.core.running.config), daemon.core.kernel.has(Features::SAMPLING));
        let (has_evicted, next_review) = (daemon.has_evicted(), daemon.tables.next_review);
        let event = wait(runtime, async {
            if let Some(call) = daemon.inputs.take_postponed() {
                return Wakeup::Input(Input::Call(call));
            }
            tokio::select! {
                input = daemon.inputs.next(has_health) => Wakeup::Input(input),
                _ = interrupt.recv() => Wakeup::Stop,
                _ = terminate.recv() => Wakeup::Stop,
                _ = hand_over.recv() => Wakeup::HandOver,
                _ = hang_up.recv() => Wakeup::Reload,
                Some(message) = fleet::message(&mut daemon.fleet) => Wakeup::Fleet(message),
                () = pause(next_samples), if is_sampling => Wakeup::SamplesDue,
                () = pause(next_review), if has_evicted => Wakeup::Evictions,
                () = async { pause(next_host).await; until_readable(&host_changes).await } => Wakeup::HostChanged,
                () = pause(expiry.unwrap_or(next_expiry)), if expiry.is_some() => Wakeup::OverrideExpired,
            }
        });
        let outcome = match event {
            Wakeup::Stop => break None,
            Wakeup::Input(Input::Call(Call { request: Request::Detach, caller })) => break Some(caller),
            Wakeup::HandOver => {
                daemon.inputs.log(daemon.protector.save());
                return daemon.lists.store.sync().map(|()| Ending::HandOver);
            }
            Wakeup::Reload => {
                _ = daemon.reload_with_event().inspect_err(|error| log::error!("the running rules stay: {error:#}"));
                Ok(())
            }
            Wakeup::Input(Input::Second) => {
                daemon.serve(Input::Second);
                let changed = daemon.lists.protected.is_some()
                    && std::mem::replace(&mut servers, protected::named_in_files()) != servers;
                daemon.tick().and(if changed { daemon.follow_host().map(drop) } else { Ok(()) })
            }
            Wakeup::Input(input) => {
                daemon.serve(input);
                Ok(())
            }
            Wakeup::Fleet(message) => daemon.handle_fleet(message),
            Wakeup::SamplesDue => {
                let outcome = daemon.take_samples();
                let pause = if daemon.watchers.count() > 0 { watch::PAUSE } else { protect::TICK };
                next_samples = Instant::now() + if outcome.is_ok() { pause } else { Duration::from_secs(1) };
                outcome
            }
            Wakeup::Evictions => daemon.review_tables(),
            Wakeup::HostChanged => {
                while rustix::io::read(host_changes.get_ref(), &mut [0; 1]).is_ok() {}
                let started = Instant::now();
                let followed = daemon.follow_host();
                // A router's table is slow to read and never still, so looking in vain takes a fiftieth of the time.
                if !matches!(followed, Ok(true)) {
                    next_host = Instant::now() + 50 * started.elapsed();
                }
                followed.map(drop)
            }
            Wakeup::OverrideExpired => {
                daemon.expire_overrides().inspect_err(|_| next_expiry = Instant::now() + Duration::from_secs(1))
            }
        };
        daemon.inputs.log(outcome);
    };
    daemon.inputs.log(daemon.protector.save());
    daemon.fleet.take().into_iter().for_each(fleet::Member::leave);
    Ok(Ending::Detach(caller))
}

/// Each health check needs a socket.
fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}
