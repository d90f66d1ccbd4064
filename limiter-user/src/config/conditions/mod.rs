//! The conditions on a packet's headers and payload, besides its protocol, port and addresses.

mod icmp;
mod payload;
mod tcp_flags;

use super::{
    Problem, Protocol, Traffic,
    edit::Keys,
    key,
    numbers::{self, Numbers},
    section::{Section, boolean, several, variant},
};
use crate::types::text::some;

pub use self::{icmp::IcmpType, payload::Payload, tcp_flags::TcpFlags};

type ProtocolTest = fn(Protocol) -> bool;

const IPV4_HEADER: u16 = 20;

/// What is empty or `None` holds for every packet.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Conditions {
    pub source_ports: Vec<Numbers>,
    pub lengths: Vec<Numbers>,
    pub ttls: Vec<Numbers>,
    pub tcp_flags: Option<TcpFlags>,
    pub icmp_types: Vec<IcmpType>,
    pub fragment: Option<bool>,
    pub payload: Option<Payload>,
    pub states: Vec<State>,
}

/// The state of a packet's flow, in the sense of nftables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum State {
    New,
    Established,
    Invalid,
}

impl Conditions {
    pub fn of_flags(flags: &Keys, traffic: &[Traffic]) -> Result<Self, Problem> {
        let known = [&[key::NAME], key::OF_CONDITIONS].concat();
        Self::read(&Section::file(&flags.over("", None), 0, &known)?, traffic)
    }

    /// Refuses those that no packet of `traffic` could meet.
    pub(super) fn read(section: &Section, traffic: &[Traffic]) -> Result<Self, Problem> {
        let conditions = Self {
            source_ports: section.some(key::SOURCE_PORT, numbers::several(numbers::ports))?,
            lengths: section.some(key::LENGTH, numbers::several(numbers::lengths))?,
            ttls: section.some(key::TTL, numbers::several(numbers::ttls))?,
            tcp_flags: TcpFlags::read(section)?,
            icmp_types: section.some(key::ICMP_TYPE, several(IcmpType::parse))?,
            fragment: section.get(key::FRAGMENT, boolean)?,
            payload: Payload::read(section)?,
            states: section.some(key::STATE, several(variant))?,
        };
        let all = [Protocol::Tcp, Protocol::Udp, Protocol::Icmp, Protocol::Other(0)];
        let mut protocols: Vec<_> = traffic.iter().map(|traffic| traffic.protocol).collect();
        protocols.extend(all.iter().filter(|_| traffic.is_empty()));
        for (key, owners, has) in conditions.needs() {
            protocols.retain(|&protocol| has(protocol));
            if protocols.is_empty() {
                return Err(section.problem(key, format!("only {owners} it, and the other conditions leave none")));
            }
        }
        if conditions.states == [State::Invalid] && protocols.iter().all(|&protocol| protocol == Protocol::Udp) {
            return Err(section.problem(key::STATE, "UDP is never invalid; a flow that has had no answer is `new`"));
        }
        let least = protocols.into_iter().map(|protocol| conditions.least_length(protocol)).min().unwrap_or(0);
        if let Some(short) = conditions.lengths.iter().find(|lengths| *lengths.end() < least) {
            let why = format!("no such packet is shorter than {least} bytes, so none is {}", numbers::shown(short));
            return Err(section.problem(key::LENGTH, why + "; the length includes the IP header"));
        }
        Ok(conditions)
    }

    /// Gives the keys that only some protocols have, with those protocols in words and as a test.
    fn needs(&self) -> impl Iterator<Item = (&'static str, &'static str, ProtocolTest)> {
        let all: [(_, _, _, ProtocolTest); 4] = [
            (!self.source_ports.is_empty(), key::SOURCE_PORT, "TCP and UDP have", Protocol::has_ports),
            (self.payload.is_some(), key::PAYLOAD, "TCP and UDP have", Protocol::has_ports),
            (self.tcp_flags.is_some(), key::TCP_FLAGS, "TCP has", |protocol| protocol == Protocol::Tcp),
            (!self.icmp_types.is_empty(), key::ICMP_TYPE, "ICMP has", Protocol::is_icmp),
        ];
        all.into_iter().filter(|(is_set, ..)| *is_set).map(|(_, key, owners, has)| (key, owners, has))
    }

    /// Says whether a packet of this protocol could meet them.
    pub fn suit(&self, protocol: Protocol) -> bool {
        self.needs().all(|(.., has)| has(protocol))
    }

    /// Says whether they read the transport header or the payload, which a later fragment lacks.
    pub fn need_header(&self) -> bool {
        self.needs().next().is_some()
    }

    /// Says whether they could tell a SYN from the segment that completes its handshake.
    pub fn tell_segments_apart(&self) -> bool {
        self.tcp_flags.is_some() || self.payload.is_some() || !self.lengths.is_empty() || !self.states.is_empty()
    }

    fn least_length(&self, protocol: Protocol) -> u16 {
        let header = match protocol {
            // A last fragment may carry a single byte.
            _ if !self.need_header() && self.fragment == Some(true) => 0,
            Protocol::Tcp => 20,
            _ if protocol == Protocol::Udp || protocol.is_icmp() => 8,
            _ => 0,
        };
        IPV4_HEADER + header + self.payload.as_ref().map_or(0, Payload::end)
    }

    /// Gives each as its key and its value, for people.
    pub fn summary(&self) -> impl Iterator<Item = String> {
        let numbers = |all: &[Numbers]| some(&Vec::from_iter(all.iter().map(numbers::shown)), 6);
        let parts = [
            (key::SOURCE_PORT, numbers(&self.source_ports)),
            (key::LENGTH, numbers(&self.lengths)),
            (key::TTL, numbers(&self.ttls)),
            (key::TCP_FLAGS, some(self.tcp_flags.as_slice(), 1)),
            (key::ICMP_TYPE, some(&self.icmp_types, 3)),
            (key::FRAGMENT, some(self.fragment.as_slice(), 1)),
            (key::PAYLOAD, some(self.payload.as_slice(), 1)),
            (key::STATE, some(&self.states, 3)),
        ];
        parts.into_iter().filter(|(_, value)| !value.is_empty()).map(|(key, value)| format!("{key} {value}"))
    }
}
