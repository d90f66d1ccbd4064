//! The maps of the hooks on this host's own calls: which addresses they watch, and the handshakes under way.

use std::{net::SocketAddr, time::Duration};

use anyhow::Result;
use aya::maps::{HashMap, Map, MapData};
use aya_obj::generated::{BPF_F_NO_PREALLOC, bpf_map_type::BPF_MAP_TYPE_HASH};
use bytemuck::cast;
use limiter_ebpf::{
    abi::{
        dependency::{Attempt, Callee, Endpoint, Handshake, MAX_HANDSHAKES},
        features::Features,
        gate::MAX_ENDPOINTS,
        settings::Settings,
    },
    collections::expiring::Time,
    net::{address::Family, tunnel::Peers},
};

use super::{
    CallHooks, Kernel,
    datapath::Datapath,
    hooks::{self, Hooks},
    maps, program,
};
use crate::linux::host::{Interface, flows::OlderFlows};

type EndpointBytes = [u8; size_of::<Endpoint>()];

/// The maps are made for the first hook, and stay when the hooks move.
#[derive(Default)]
pub struct CallMaps {
    /// The interfaces that are hooked, and the peers whose tunnels the hooks look into. It is `None` while the hooks
    /// are whatever an earlier daemon left.
    hooked: Option<(Vec<u32>, Peers)>,
    hooks: Option<Hooks>,
    maps: Option<Maps>,
}

struct Maps {
    callees: HashMap<MapData, EndpointBytes, [u64; 2]>,
    handshakes: HashMap<MapData, u64, [u64; 2]>,
    /// The same two, for the loader.
    raw: [MapData; 2],
}

impl Maps {
    fn new() -> Result<Self> {
        let (hash, endpoints) = (BPF_MAP_TYPE_HASH, MAX_ENDPOINTS as usize);
        let raw = [
            maps::create::<Endpoint, Callee>("limiter_callees", hash, endpoints, BPF_F_NO_PREALLOC)?,
            maps::create::<Handshake, Attempt>("limiter_calls", hash, MAX_HANDSHAKES as usize, 0)?,
        ];
        let typed = |map| maps::duplicate(map).map(Map::HashMap);
        Ok(Self { callees: typed(&raw[0])?.try_into()?, handshakes: typed(&raw[1])?.try_into()?, raw })
    }
}

impl CallMaps {
    /// Gives the maps for the loader.
    pub fn raw(&mut self) -> Result<[(&'static str, &MapData); 2]> {
        let Maps { raw: [callees, handshakes], .. } = match &mut self.maps {
            Some(maps) => maps,
            none => none.insert(Maps::new()?),
        };
        Ok([("CALLEES", callees), ("HANDSHAKES", handshakes)])
    }
}

impl CallHooks for Kernel {
    fn hook(&mut self, interfaces: &[Interface], tunnel_peers: Peers) -> Result<()> {
        let indexes: Vec<_> = interfaces.iter().map(|interface| interface.index).collect();
        if self.calls.hooked.as_ref().is_some_and(|(hooked, peers)| *hooked == indexes && *peers == tunnel_peers) {
            return Ok(());
        }
        let target = self.target(interfaces);
        let is_unbroken = self.calls.hooked.is_none() && !self.flows.is_new && hooks::were_attached(&self.pins);
        (self.calls.hooked, self.calls.hooks) = (None, None);
        if !interfaces.is_empty() {
            let others = [("GATES", &self.gates.0), ("FLOWS", &self.flows.map), ("TC_PIPELINE", &self.entry.tc_slot)];
            let settings = Settings { features: Features::FLOWS, tunnel_peers, ..target.settings() };
            let object = self.loader.load(program::TC, &settings, &[&others[..], &self.calls.raw()?].concat())?;
            _ = std::fs::remove_dir_all(self.loader.stage());
            let mut hooks = Hooks::load(object, &self.pins, indexes.clone(), &self.flows.map)?;
            let (tracker, now) = (self.flows.tracker(), Time::of(self.clocks.now().coarse));
            let older = (!is_unbroken).then(|| OlderFlows::mark_ports(tracker, now));
            hooks.take_over()?;
            older.into_iter().for_each(|older| older.adopt(tracker, interfaces, now));
            (self.calls.hooks, self.flows.is_new) = (Some(hooks), false);
        }
        hooks::remove_except(&self.pins, &indexes)?;
        self.calls.hooked = Some((indexes, tunnel_peers));
        Ok(())
    }

    fn restore_hooks(&mut self) -> Result<Vec<String>> {
        let restored = self.calls.hooks.as_mut().map_or(Ok(Vec::new()), Hooks::restore);
        self.queues.tick().and(restored)
    }

    fn set_callees(&mut self, all: impl Iterator<Item = (SocketAddr, u32, Duration)>) -> Result<()> {
        let Some(Maps { callees, .. }) = &mut self.calls.maps else { return Ok(()) };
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

    fn unanswered(&mut self, limit: impl Fn(u32) -> Duration) -> Vec<Handshake> {
        let now = self.now().fine;
        let Some(Maps { handshakes, .. }) = &mut self.calls.maps else { return Vec::new() };
        // The walk starts again when its last key has gone, so it needs a bound.
        let waiting = handshakes.iter().take(2 * MAX_HANDSHAKES as usize).flatten();
        let waited = |attempt| now.since(cast::<_, Attempt>(attempt).began);
        let late = waiting.filter(|&(key, attempt)| waited(attempt) >= limit(Handshake(key).gate()));
        let late: Vec<_> = late.map(|(key, _)| key).collect();
        late.into_iter().filter(|key| handshakes.remove(key).is_ok()).map(Handshake).collect()
    }
}
