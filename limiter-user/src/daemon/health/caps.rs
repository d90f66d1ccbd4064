//! Keeps the caps on connections in step with this host's sockets, and shares a full one out fairly.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap, HashSet},
    time::{Duration, Instant},
};

use anyhow::Result;
use limiter_ebpf::{
    algorithms::{
        bulkhead::{Bulkhead, Place},
        tracker::{Endpoint, Namespace, Tracker},
    },
    collections::expiring::Time,
    net::{address::Family, flow::Flow, packet::TCP},
};

use crate::{
    compile::Cap,
    config::Service,
    daemon::core::Core,
    linux::{
        bpf::Datapath,
        host::{
            Interface, forwards,
            sockets::{self, Ends},
        },
    },
    lists::configured::ConfiguredLists,
    state::connections,
    types::text::{grouped, quoted},
};

/// A loan of slots lapses after this, so that a dead daemon leaves the cap exact.
const LEASE: Duration = Duration::from_secs(2);
/// At most one slot in this many is lent at a time.
const LENT: usize = 10;

/// How a cap stood at the last look.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pressure {
    HasRoom,
    Full,
    Lending,
}

#[derive(Default)]
pub struct Caps {
    /// The caps of each service, by its key.
    all: HashMap<String, (Bulkhead, Pressure)>,
    next_look: Option<Instant>,
    /// The kernel cannot reset a connection, so nothing is lent.
    cannot_abort: bool,
}

/// Gives the open connections as they are on the wire, each with whether NAT forwards it.
fn open_connections() -> Result<HashMap<Ends, bool>> {
    let mut all: HashMap<_, _> = sockets::connections()?.into_iter().map(|ends| (ends, false)).collect();
    for [on_the_wire, of_its_socket] in forwards::connections()? {
        all.remove(&of_its_socket);
        all.insert(on_the_wire, true);
    }
    Ok(all)
}

/// Gives the ends under which a cap keeps a connection, and where it asks whether that is still open.
fn locate(tracker: &Tracker, ends @ (local, remote): Ends, is_forwarded: bool) -> (Ends, Place) {
    match tracker.endpoint(local.ip().into(), local.port()) {
        _ if !is_forwarded => (ends, Place::within(Namespace::OWN)),
        Some(Endpoint { address, port, namespace }) => {
            (((address.ip(Family::of(local.ip())), port).into(), remote), Place::within(namespace))
        }
        None => (ends, Place::tracked(&tracker.key(Flow::between(TCP, local, remote)))),
    }
}

/// Gives those of the `open` connections that count against a service's caps.
fn of_service(
    service: &Service,
    open: &HashMap<Ends, bool>,
    core: &Core<impl Datapath>,
    lists: &ConfiguredLists,
) -> Vec<Ends> {
    // The caps never see a connection from this host to itself, unless they are on the loopback device.
    let sees_local = core.bindings.present().iter().any(Interface::is_loopback);
    let counts = |&(server, client): &Ends| {
        let is_foreign = sees_local || !client.ip().is_loopback() && client.ip() != server.ip();
        is_foreign && service.scope.serves(server, lists) && service.scope.admits(client.ip(), lists)
    };
    open.keys().copied().filter(counts).collect()
}

/// Gives up to `most` connections in the order in which they should go: always the last of the source that has most.
/// Each source keeps one.
fn surplus(sources: impl Iterator<Item = Vec<Ends>>, most: usize) -> Vec<Ends> {
    let mut heap: BinaryHeap<_> = sources.map(|held| (held.len(), held)).collect();
    let next = || {
        let (count, mut held) = heap.pop().filter(|&(count, _)| count > 1)?;
        held.pop().inspect(|_| heap.push((count - 1, held)))
    };
    std::iter::from_fn(next).take(most).collect()
}

impl Caps {
    /// Takes up a new policy.
    pub fn follow(&mut self, core: &Core<impl Datapath>, lists: &ConfiguredLists, caps: &[Cap]) -> Result<()> {
        self.all = caps.iter().map(|cap| (cap.service.clone(), (cap.bulkhead, Pressure::HasRoom))).collect();
        let open = if caps.iter().any(|cap| cap.is_new) { open_connections()? } else { HashMap::new() };
        for service in &core.running.config.services {
            if let Some(cap) = caps.iter().find(|cap| cap.is_new && cap.service == service.key()) {
                let own = of_service(service, &open, core, lists).into_iter();
                let own = own.map(|ends| locate(core.kernel.tracker(), ends, open[&ends]));
                connections::count(&core.kernel.memory()?, &cap.bulkhead, own);
            }
        }
        Ok(())
    }

    /// Lends slots of each full cap to the sources that have none, and closes connections for those that were taken.
    pub fn share_out(&mut self, core: &Core<impl Datapath>, lists: &ConfiguredLists) -> Result<()> {
        let started = Instant::now();
        if self.all.is_empty() || self.cannot_abort || self.next_look.is_some_and(|next| started < next) {
            return Ok(());
        }
        let (memory, tracker, now) = (core.kernel.memory()?, core.kernel.tracker(), core.kernel.now());
        let any_full = self.all.values().any(|(bulkhead, _)| bulkhead.is_full(&memory));
        let open = if any_full { open_connections()? } else { HashMap::new() };
        for service in &core.running.config.services {
            let Some((bulkhead, pressure)) = self.all.get_mut(&service.key()) else { continue };
            let (held, cap) = (of_service(service, &open, core, lists), bulkhead.total as usize);
            let before = std::mem::replace(
                pressure,
                if cap != 0 && held.len() >= cap { Pressure::Full } else { Pressure::HasRoom },
            );
            // Nothing is closed for a cap that is full only for a moment, or that was set below what was open.
            if before == Pressure::HasRoom
                || *pressure == Pressure::HasRoom
                || before == Pressure::Full && held.len() > cap
            {
                bulkhead.lend(&memory, 0, now.fine);
                continue;
            }
            let mut sources: HashMap<_, Vec<_>> = HashMap::new();
            held.iter().for_each(|&ends| {
                sources.entry(connections::identify(bulkhead, ends).1.source()).or_default().push(ends)
            });
            let time = Time::of(now.coarse);
            for (&source, own) in &mut sources {
                tracker.note_holder(source, time.after(1));
                own.sort_by_cached_key(|&(local, remote)| {
                    Reverse(tracker.deadline(Flow::between(TCP, local, remote), time))
                });
            }
            let over = held.len() - cap;
            let mut going = surplus(sources.into_values(), over + cap.div_ceil(LENT));
            bulkhead.lend(&memory, going.len().saturating_sub(over) as u64, now.fine.after(LEASE));
            *pressure = Pressure::Lending;
            going.truncate(over);
            // A socket in a container is out of reach, so the loan for its connection stays open.
            going.retain(|ends| !open[ends]);
            if !going.is_empty() {
                let (count, name) = (grouped(going.len() as u64), quoted(&service.name));
                log::debug!(
                    "service {name} is full, so {count} connections of its heaviest sources make room for new ones"
                );
                sockets::abort(&HashSet::from_iter(going)).inspect_err(|_| self.cannot_abort = true)?;
            }
        }
        // To list the sockets of a busy host is slow, and takes a fiftieth of the time.
        self.next_look = Some(Instant::now() + 50 * started.elapsed());
        Ok(())
    }
}
