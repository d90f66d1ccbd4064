//! A service as the packet path sees it: a kind of rule that comes before the others.

use bytemuck::Zeroable;
use limiter_ebpf::{
    algorithms::bulkhead::Bulkhead, base::word::CacheLine, collections::table::WAYS, net::address::Prefix,
    stages::limits::limit as kernel,
};

use super::layout::{KEY_VERSION, Shape, TableRequest};
use crate::config::{HOST_PREFIXES, Service, Traffic};

/// A connection lies within this many places of its home, besides those that its source's cap needs.
const REACH: u32 = 64;
/// The places of a service that caps only each source. Connections past those go uncounted.
const UNCAPPED_PLACES: u32 = 65_536;

pub fn compile(service: &Service, management: &[Traffic]) -> kernel::Rule {
    let mut rule = kernel::Rule::zeroed();
    rule.service.covers = (service.scope.named(management) | 1).into();
    let per_source = service.max_per_source.unwrap_or(0);
    rule.service.bulkhead = Bulkhead {
        total: service.max_connections.unwrap_or(0),
        per_source,
        reach: (REACH + 4 * per_source).into(),
        source: Prefix::of_sources(HOST_PREFIXES),
        ..Bulkhead::zeroed()
    };
    rule
}

/// Its table is at most a quarter full, so that a place is within reach. It cannot do with a smaller one.
pub fn request(service: &Service, compiled: &kernel::Rule) -> TableRequest {
    let reach = compiled.service.bulkhead.reach as u32;
    let places = service.max_connections.map_or(UNCAPPED_PLACES, |cap| 4 * cap).max(2 * reach).next_power_of_two();
    let table = Shape { sets: places / WAYS, side_words: CacheLine::WORDS };
    let caps = (service.max_connections, service.max_per_source);
    TableRequest {
        name: service.key(),
        meaning: serde_json::to_string(&(caps, KEY_VERSION)).expect("plain data"),
        tables: [if service.is_capped() { table } else { Shape::default() }, Shape::default(), Shape::default()],
        units: None,
        counts_demand: false,
        can_shrink: false,
    }
}
