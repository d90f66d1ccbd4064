//! Tells from the traffic which ports are open, since a capture shows no sockets.

use std::collections::{BTreeMap, HashMap};

use limiter_ebpf::net::packet::{FlowState, TCP, UDP};

use crate::protect::{Host, Observation};

/// A port is open once it has had packets in this many ticks in which few went to unknown ports.
const CALM_TICKS: u8 = 3;
const CALM_PACKETS: f64 = 250.0;
/// A busy port is open too, unless after this many ticks it is new and has this many sources.
const FIRST_TICKS: u32 = 20;
const MANY_SOURCES: usize = 100;

#[derive(Default)]
pub struct OpenPorts {
    ticks: u32,
    calm_ticks: HashMap<(u8, u16), u8>,
}

impl OpenPorts {
    pub fn learn(&mut self, samples: &[Observation], host: &mut Host) {
        self.ticks = self.ticks.saturating_add(1);
        let mut unknown = BTreeMap::<_, Vec<_>>::new();
        for seen in samples
            .iter()
            .filter(|seen| matches!(seen.protocol, TCP | UDP) && !host.ports(seen.protocol).contains(&seen.port))
        {
            if seen.state != FlowState::INVALID && seen.stopped_by.is_none() {
                unknown.entry((seen.protocol, seen.port)).or_default().push(seen);
            }
        }
        let all: f64 = unknown.values().flatten().map(|seen| seen.weight).sum();
        for ((protocol, port), own) in unknown {
            let mut sources = Vec::from_iter(own.iter().map(|seen| seen.fields.source));
            sources.sort_unstable();
            sources.dedup();
            let is_busy = own.len() >= 8 && own.iter().map(|seen| seen.weight).sum::<f64>() >= all / 50.0;
            let calm_ticks = self.calm_ticks.entry((protocol, port)).or_default();
            *calm_ticks += u8::from(all < CALM_PACKETS);
            if *calm_ticks >= CALM_TICKS
                || is_busy && (self.ticks <= FIRST_TICKS || sources.len() < MANY_SOURCES)
                || protocol == TCP && own.iter().any(|seen| !seen.is_syn)
            {
                host.ports_mut(protocol).insert(port);
            }
        }
    }
}
