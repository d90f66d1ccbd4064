//! A service as the packet path sees it: a kind of rule that comes before the others.

use bytemuck::Zeroable;
use limiter_ebpf::{
    abi::{features::Features, rule::CompiledRule},
    algorithms::bulkhead::Bulkhead,
    base::word::CacheLine,
    collections::{hash::Prefix, set::WAYS},
};

use crate::{
    config::{HOST_PREFIXES, Service, Traffic},
    state::{
        layout::KEY_VERSION,
        sizes::{Shapes, TableRequest, TableShape},
    },
};

/// A connection lies within this many slots of its home, besides those that its source's cap needs.
const PROBE_LIMIT: u32 = 64;
/// The slots of a service that caps only each source. Connections past those go uncounted.
const UNCAPPED_SLOTS: u32 = 65_536;

pub fn compile(service: &Service, management: &[Traffic]) -> CompiledRule {
    let mut rule = CompiledRule::zeroed();
    rule.features = Features::SERVICE | Features::RESET | Features::when([(Features::BULKHEAD, service.is_capped())]);
    rule.service.covers = (service.scope.named(management) | 1).into();
    let per_source = service.max_per_source.unwrap_or(0);
    rule.service.bulkhead = Bulkhead {
        total: service.max_connections.unwrap_or(0),
        per_source,
        probe_limit: (PROBE_LIMIT + 4 * per_source).into(),
        source: Prefix::of_sources(HOST_PREFIXES),
        ..Bulkhead::zeroed()
    };
    rule
}

/// Its table is at most a quarter full, so that a free slot is within the probe limit. It cannot do with a smaller one.
pub fn request(service: &Service, compiled: &CompiledRule) -> TableRequest {
    let probe_limit = compiled.service.bulkhead.probe_limit as u32;
    let slots = service.max_connections.map_or(UNCAPPED_SLOTS, |cap| 4 * cap).max(2 * probe_limit).next_power_of_two();
    let table = TableShape { sets: slots / WAYS, side_words: CacheLine::WORDS };
    let mut tables = [TableShape::default(); 3];
    if service.is_capped() {
        tables[0] = table;
    }
    let caps = (service.max_connections, service.max_per_source);
    TableRequest {
        name: service.key(),
        meaning: serde_json::to_string(&(caps, KEY_VERSION)).expect("plain data"),
        shapes: Shapes { tables, ..Shapes::default() },
        ..TableRequest::default()
    }
}

#[cfg(test)]
mod tests;
