//! The maps of the hooks on this host's own calls: which addresses they watch, and the handshakes under way.

use std::{net::SocketAddr, time::Duration};

use anyhow::Result;
use aya::maps::{HashMap, MapData};
use aya_obj::generated::{BPF_F_NO_PREALLOC, bpf_map_type::BPF_MAP_TYPE_HASH};
use bytemuck::{Zeroable, cast};
use limiter_ebpf::{
    abi::{
        dependency::{Attempt, Callee, Endpoint, Handshake, MAX_HANDSHAKES},
        gate::MAX_ENDPOINTS,
        settings::{MAX_INTERFACES, Settings},
    },
    net::address::Family,
};

use super::{Kernel, hooks::Hooks, maps};
use crate::linux::host::Interface;

type EndpointBytes = [u8; size_of::<Endpoint>()];

pub struct CallMaps {
    hooks: Hooks,
    callees: HashMap<MapData, EndpointBytes, [u64; 2]>,
    handshakes: HashMap<MapData, u64, [u64; 2]>,
}

impl Kernel {
    /// Has the hooks on just these interfaces, and says whether they are new and know no callee.
    pub fn hook(&mut self, interfaces: &[Interface]) -> Result<bool> {
        let indexes: Vec<_> = interfaces.iter().map(|interface| interface.index).collect();
        if self.calls.as_ref().map_or(&[][..], |calls| &calls.hooks.interfaces) == indexes {
            return Ok(false);
        }
        self.calls = None;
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
            maps::create::<Handshake, Attempt>("limiter_calls", BPF_MAP_TYPE_HASH, MAX_HANDSHAKES as usize, 0)?;
        let maps = [("CALLEES", &callees), ("HANDSHAKES", &handshakes), ("GATES", &self.gates.0)];
        let object = self.loader.load(&settings, &maps)?;
        _ = std::fs::remove_dir_all(self.loader.stage());
        let mut hooks = Hooks::load(object, &self.pins, indexes, &callees)?;
        hooks.attach()?;
        let (callees, handshakes) =
            (aya::maps::Map::HashMap(callees).try_into()?, aya::maps::Map::HashMap(handshakes).try_into()?);
        self.calls = Some(CallMaps { hooks, callees, handshakes });
        Ok(true)
    }

    /// Puts back the hooks that someone has removed or overtaken, and gives the names of their interfaces.
    pub fn restore_hooks(&mut self) -> Result<Vec<String>> {
        self.calls.as_mut().map_or(Ok(Vec::new()), |calls| calls.hooks.attach())
    }

    /// Has the hooks watch just these addresses, each with its gate and the time at which a handshake is slow.
    pub fn set_callees(&mut self, all: impl Iterator<Item = (SocketAddr, u32, Duration)>) -> Result<()> {
        let Some(CallMaps { callees, .. }) = &mut self.calls else { return Ok(()) };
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

    /// Takes out the handshakes that have waited as long as `limit` gives their gate.
    pub fn unanswered(&mut self, limit: impl Fn(u32) -> Duration) -> Vec<Handshake> {
        let now = self.now().fine;
        let Some(CallMaps { handshakes, .. }) = &mut self.calls else { return Vec::new() };
        // The walk starts again when its last key has gone, so it needs a bound.
        let waiting = handshakes.iter().take(2 * MAX_HANDSHAKES as usize).flatten();
        let waited = |attempt| now.since(cast::<_, Attempt>(attempt).began);
        let late = waiting.filter(|&(key, attempt)| waited(attempt) >= limit(Handshake(key).gate()));
        let late: Vec<_> = late.map(|(key, _)| key).collect();
        late.into_iter().filter(|key| handshakes.remove(key).is_ok()).map(Handshake).collect()
    }
}
