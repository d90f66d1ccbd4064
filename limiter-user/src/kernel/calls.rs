//! The hooks on this host's own calls.
//!
//! They are filters of a `clsact` queueing discipline, since Linux 6.1 has no link for them. So they outlive a killed
//! daemon, and do nothing once its gates have lapsed. A pin says that there may be some to remove.

use std::{net::SocketAddr, path::Path, time::Duration};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{HashMap, MapData},
    programs::{
        SchedClassifier, TcAttachType,
        tc::{NlOptions, SchedClassifierLink, TcAttachOptions, TcHandle, qdisc_add_clsact},
    },
};
use aya_obj::generated::{BPF_F_NO_PREALLOC, bpf_map_type::BPF_MAP_TYPE_HASH};
use bytemuck::{Zeroable, cast};
use limiter_ebpf::{
    address::Family,
    dependency::{Callee, Endpoint, Handshake, MAX_HANDSHAKES},
    gate::MAX_ENDPOINTS,
    settings::{MAX_INTERFACES, Settings},
};

use super::{Kernel, maps};
use crate::host::Interface;

const HOOKS: [(&str, TcAttachType); 2] =
    [("limiter_ingress", TcAttachType::Ingress), ("limiter_egress", TcAttachType::Egress)];
const MARKER: &str = "hooks";
/// First, since a filter before these could end the search. They pass every packet on to the next.
const PRIORITY: u16 = 1;

type EndpointBytes = [u8; size_of::<Endpoint>()];

pub struct Hooks {
    /// Dropping it takes the filters off.
    _object: Ebpf,
    interfaces: Vec<u32>,
    callees: HashMap<MapData, EndpointBytes, [u64; 2]>,
    handshakes: HashMap<MapData, u64, u64>,
}

/// Tells one instance's filters from another's.
fn handle(pins: &Path) -> TcHandle {
    (crc32fast::hash(pins.as_os_str().as_encoded_bytes()) | 1).into()
}

/// Takes off the filters that a killed daemon left.
pub(super) fn remove_stale(pins: &Path) -> Result<()> {
    if pins.join(MARKER).exists() {
        for interface in Interface::all()? {
            for (_, side) in HOOKS {
                // To drop a link is to detach it.
                drop(SchedClassifierLink::attached(&interface.name, side, PRIORITY, handle(pins), None));
            }
        }
        std::fs::remove_file(pins.join(MARKER))?;
    }
    Ok(())
}

impl Kernel {
    /// Has the hooks on just these interfaces, and says whether they are new and know no callee.
    pub fn hook(&mut self, interfaces: &[Interface]) -> Result<bool> {
        let indexes: Vec<_> = interfaces.iter().map(|interface| interface.index).collect();
        if self.hooks.as_ref().map_or(&[][..], |hooks| &hooks.interfaces) == indexes {
            return Ok(false);
        }
        self.hooks = None;
        _ = std::fs::remove_file(self.pins.join(MARKER));
        if interfaces.is_empty() {
            return Ok(false);
        }

        let target = self.target(interfaces);
        let mut settings = Settings { tick: target.tick.as_nanos() as u64, ..Zeroable::zeroed() };
        settings.bare_interfaces.iter_mut().zip(&target.bare_interfaces).for_each(|(to, &index)| *to = index);
        settings.bare_count = target.bare_interfaces.len().min(MAX_INTERFACES) as u32;
        let callees = maps::create::<Endpoint, Callee>(
            "limiter_callees",
            BPF_MAP_TYPE_HASH,
            MAX_ENDPOINTS as usize,
            BPF_F_NO_PREALLOC,
        )?;
        let handshakes =
            maps::create::<Handshake, u64>("limiter_calls", BPF_MAP_TYPE_HASH, MAX_HANDSHAKES as usize, 0)?;
        let maps = [("CALLEES", &callees), ("HANDSHAKES", &handshakes), ("GATES", &self.gates.0)];
        let mut object = self.loader.load(&settings, &maps)?;
        _ = std::fs::remove_dir_all(self.loader.stage());
        callees.pin(self.pins.join(MARKER))?;

        for (name, side) in HOOKS {
            let program: &mut SchedClassifier =
                object.program_mut(name).context("the BPF object is out of date")?.try_into()?;
            program.load().map_err(super::program::refusal)?;
            for Interface { name, .. } in interfaces {
                // It may have one already. If it could not get one, the next step says so.
                _ = qdisc_add_clsact(name);
                let options = NlOptions { priority: PRIORITY, handle: handle(&self.pins), classid: None };
                program.attach_with_options(name, side, TcAttachOptions::Netlink(options)).map_err(|error| {
                    anyhow::anyhow!(
                        "cannot hook the calls to dependencies on {name}: {error}\n  \
                         fix: it needs a clsact qdisc, not an ingress one, and no other kind of filter at priority 1 \
                         (tc qdisc show dev {name})"
                    )
                })?;
            }
        }
        let (callees, handshakes) =
            (aya::maps::Map::HashMap(callees).try_into()?, aya::maps::Map::HashMap(handshakes).try_into()?);
        self.hooks = Some(Hooks { _object: object, interfaces: indexes, callees, handshakes });
        Ok(true)
    }

    /// Has the hooks watch just these addresses, each with its gate and the time at which a handshake is slow.
    pub fn set_callees(&mut self, all: impl Iterator<Item = (SocketAddr, u32, Duration)>) -> Result<()> {
        let Some(Hooks { callees, .. }) = &mut self.hooks else { return Ok(()) };
        let entry = |(address, gate, slow): (SocketAddr, u32, Duration)| {
            let endpoint = Endpoint {
                address: address.ip().into(),
                family: Family::of(address.ip()),
                port: address.port().into(),
            };
            (cast(endpoint), cast(Callee { gate: gate.into(), slow: slow.as_nanos() as u64 }))
        };
        let wanted: std::collections::HashMap<EndpointBytes, [u64; 2]> = all.map(entry).collect();
        for old in callees.keys().collect::<Result<Vec<_>, _>>()?.iter().filter(|key| !wanted.contains_key(*key)) {
            callees.remove(old)?;
        }
        wanted.iter().try_for_each(|(endpoint, callee)| Ok(callees.insert(endpoint, callee, 0)?))
    }

    /// Takes out the handshakes that have waited as long as `patience` gives their gate.
    pub fn unanswered(&mut self, patience: impl Fn(u32) -> Duration) -> Vec<Handshake> {
        let now = self.now().fine;
        let Some(Hooks { handshakes, .. }) = &mut self.hooks else { return Vec::new() };
        // The walk starts again when its last key has gone, so it needs a bound.
        let waiting = handshakes.iter().take(2 * MAX_HANDSHAKES as usize).flatten();
        let late = waiting.filter(|&(key, began)| now.since(cast(began)) >= patience(Handshake(key).gate()));
        let late: Vec<_> = late.map(|(key, _)| key).collect();
        late.into_iter().filter(|key| handshakes.remove(key).is_ok()).map(Handshake).collect()
    }
}
