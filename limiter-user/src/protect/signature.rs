//! A set of conditions on the packets of one group.

use std::{collections::BTreeSet, net::IpAddr};

use serde::{Deserialize, Serialize};

use super::{
    group::Group,
    observation::{Fields, Observation},
};
use crate::types::addresses::AddressRange;

/// No condition lists more values than this.
pub const MOST_VALUES: usize = 64;

/// A condition that is empty holds for every packet.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    pub group: Group,
    pub ports: BTreeSet<u16>,
    pub destinations: BTreeSet<IpAddr>,
    pub sources: BTreeSet<AddressRange>,
    /// Sources that never match.
    pub except: BTreeSet<AddressRange>,
    pub source_ports: BTreeSet<u16>,
    /// Each is a least and a greatest length.
    pub lengths: BTreeSet<(u16, u16)>,
    pub ttls: BTreeSet<(u16, u16)>,
    pub icmp_types: BTreeSet<u8>,
    /// `None` is any byte. The last is never that.
    pub payload: Vec<Option<u8>>,
    /// A packet with these bytes never matches.
    pub unless_payload: Vec<Option<u8>>,
    pub only_new: bool,
}

fn allows<T: Ord>(values: &BTreeSet<T>, value: T) -> bool {
    values.is_empty() || values.contains(&value)
}

fn spans(ranges: &BTreeSet<(u16, u16)>, value: u16) -> bool {
    ranges.is_empty() || ranges.iter().any(|&(least, most)| (least..=most).contains(&value))
}

fn lists(prefixes: &BTreeSet<AddressRange>, address: IpAddr) -> bool {
    prefixes.iter().any(|prefix| prefix.contains(&address.into()))
}

/// Counts the bytes of a pattern that a packet lacks.
fn lacking(pattern: &[Option<u8>], fields: &Fields) -> usize {
    let differs =
        |&(at, byte): &(usize, &Option<u8>)| byte.is_some() && fields.payload.bytes().get(at) != byte.as_ref();
    pattern.iter().enumerate().filter(differs).count()
}

impl Signature {
    /// Gives the one that matches a whole group.
    pub fn of(group: Group) -> Self {
        let (ports, destinations, sources, except, source_ports, lengths, ttls, icmp_types, payload, unless_payload) =
            Default::default();
        Self {
            group,
            ports,
            destinations,
            sources,
            except,
            source_ports,
            lengths,
            ttls,
            icmp_types,
            payload,
            unless_payload,
            only_new: false,
        }
    }

    /// Says whether a packet of its group matches.
    pub fn matches(&self, seen: &Observation) -> bool {
        allows(&self.ports, seen.port)
            && (seen.is_syn || self.group != Group::Syns)
            && allows(&self.destinations, seen.destination)
            && if seen.follows { self.holds_for_flow(&seen.fields) } else { self.holds(&seen.fields) }
    }

    pub fn holds(&self, fields: &Fields) -> bool {
        spans(&self.lengths, fields.length)
            && spans(&self.ttls, fields.ttl.into())
            && allows(&self.icmp_types, fields.flags)
            && self.differing_bytes(fields) == 0
            && (self.unless_payload.is_empty() || lacking(&self.unless_payload, fields) > 0)
            && self.holds_for_flow(fields)
    }

    fn holds_for_flow(&self, fields: &Fields) -> bool {
        allows(&self.source_ports, fields.source_port)
            && (fields.is_new || !self.only_new)
            && (self.sources.is_empty() || lists(&self.sources, fields.source))
            && !lists(&self.except, fields.source)
    }

    /// Counts the bytes of its payload that a packet lacks.
    pub fn differing_bytes(&self, fields: &Fields) -> usize {
        lacking(&self.payload, fields)
    }

    pub fn known_bytes(&self) -> usize {
        self.payload.iter().flatten().count()
    }

    /// Gives it with these bytes for a payload, unless they are too few to tell packets apart.
    pub fn with_payload(mut self, bytes: impl IntoIterator<Item = Option<u8>>) -> Self {
        self.payload = bytes.into_iter().collect();
        let end = self.payload.iter().rposition(Option::is_some).filter(|_| self.known_bytes() >= 3);
        self.payload.truncate(end.map_or(0, |last| last + 1));
        self
    }

    /// Gives the narrowest that matches all that either does, but for what either spares by its payload.
    pub fn merged(&self, other: &Self) -> Self {
        fn either<T: Ord + Clone>(ours: &BTreeSet<T>, theirs: &BTreeSet<T>) -> BTreeSet<T> {
            Some(ours | theirs)
                .filter(|all| !ours.is_empty() && !theirs.is_empty() && all.len() <= MOST_VALUES)
                .unwrap_or_default()
        }
        let merged = Self {
            group: self.group,
            ports: either(&self.ports, &other.ports),
            destinations: &self.destinations | &other.destinations,
            sources: either(&self.sources, &other.sources),
            except: &self.except & &other.except,
            source_ports: either(&self.source_ports, &other.source_ports),
            lengths: either(&self.lengths, &other.lengths),
            ttls: either(&self.ttls, &other.ttls),
            icmp_types: either(&self.icmp_types, &other.icmp_types),
            payload: Vec::new(),
            unless_payload: [&self.unless_payload, &other.unless_payload]
                .into_iter()
                .max_by_key(|bytes| bytes.len())
                .cloned()
                .unwrap_or_default(),
            only_new: self.only_new && other.only_new,
        };
        merged
            .with_payload(self.payload.iter().zip(&other.payload).map(|(ours, theirs)| ours.filter(|_| ours == theirs)))
    }
}
