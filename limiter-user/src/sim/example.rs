//! Builds the packet that stands for a kind of traffic, for `why`. Nothing here reads a checksum, so it has none.

use std::net::IpAddr;

use limiter_ebpf::net::{
    address::{Address, Family},
    packet::{ACK, FlowState, ICMP, ICMPV6, SYN, TCP, UDP},
};

use crate::config::{Conditions, IcmpType, Protocol, State, Traffic, numbers::Numbers};

/// The discard port stands for traffic that names none. The others are what an ordinary client would have.
const ANY_PORT: u16 = 9;
const SOURCE_PORT: u16 = 49_152;
const LENGTH: u16 = 100;
const TTL: u16 = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Example {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub traffic: Traffic,
    /// The packet meets these, if it can.
    pub conditions: Conditions,
    /// A TCP segment is no SYN, unless its flags say so.
    pub established: bool,
}

/// Gives the first of the numbers that is `least` or more.
fn first(ranges: &[Numbers], least: u16, default: u16) -> u16 {
    ranges.iter().find(|range| *range.end() >= least).map_or(default, |range| *range.start()).max(least)
}

impl Example {
    /// Gives the bytes of the packet, from its IP header on.
    pub fn bytes(&self) -> Vec<u8> {
        let (conditions, (protocol, mut segment)) = (&self.conditions, self.header());
        if let Some(payload) = &conditions.payload {
            segment.extend(std::iter::repeat_n(0, payload.offset.into()));
            segment.extend(payload.bytes.iter().map(|byte| byte.unwrap_or(0)));
        }
        let (ttl, is_fragment) = (first(&conditions.ttls, 0, TTL) as u8, conditions.fragment == Some(true));
        let (mut packet, length_at, uncounted) = match (self.source, self.destination) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let start = [0x45, 0, 0, 0, 0, 0, u8::from(is_fragment) << 5, 0, ttl, protocol, 0, 0];
                ([&start[..], &from.octets(), &to.octets()].concat(), 2, 0)
            }
            (from, to) => {
                const FRAGMENT: u8 = 44;
                let octets = |address| Address::from(address).bits().to_be_bytes();
                let start = [0x60, 0, 0, 0, 0, 0, if is_fragment { FRAGMENT } else { protocol }, ttl];
                let fragment = if is_fragment { &[protocol, 0, 0, 1, 0, 0, 0, 0][..] } else { &[] };
                ([&start[..], &octets(from), &octets(to), fragment].concat(), 4, 40)
            }
        };
        packet.extend(segment);
        let length = first(&conditions.lengths, packet.len() as u16, LENGTH);
        packet.resize(length.into(), 0);
        packet[length_at..][..2].copy_from_slice(&(length - uncounted).to_be_bytes());
        packet
    }

    fn tcp_flags(&self) -> u8 {
        let is_open = self.established || self.conditions.states.first().is_some_and(|&state| state != State::New);
        self.conditions.tcp_flags.map_or(if is_open { ACK } else { SYN }, |flags| flags.set)
    }

    /// Gives the state of its flow. A SYN stands for a whole handshake.
    pub fn state(&self) -> FlowState {
        let is_tcp = self.traffic.protocol == Protocol::Tcp;
        match self.conditions.states.first() {
            _ if is_tcp && self.tcp_flags() & (SYN | ACK) == SYN => FlowState::CONNECTING,
            Some(State::Invalid) => FlowState::INVALID,
            Some(State::Established) => FlowState::ESTABLISHED,
            None if is_tcp || self.established => FlowState::ESTABLISHED,
            _ => FlowState::NEW,
        }
    }

    /// Gives the protocol's number, and its header.
    fn header(&self) -> (u8, Vec<u8>) {
        let Self { traffic, conditions, .. } = self;
        let port = traffic.ports.as_ref().map_or(ANY_PORT, |ports| *ports.start());
        let ports = [first(&conditions.source_ports, 0, SOURCE_PORT), port].map(u16::to_be_bytes).concat();
        let family = Family::of(self.source);
        match traffic.protocol {
            Protocol::Udp => (UDP, [&ports[..], &[0; 4]].concat()),
            Protocol::Tcp => {
                let flags = self.tcp_flags();
                (TCP, [&ports[..], &[0; 8], &[0x50, flags], &[0; 6]].concat())
            }
            Protocol::Other(number) if !traffic.protocol.is_icmp() => (number, Vec::new()),
            protocol => {
                let kinds = conditions.icmp_types.iter().chain([&IcmpType::ECHO_REQUEST]);
                let kind = kinds.filter_map(|kind| kind.number(family)).next().unwrap_or(0);
                let own = if family == Family::V4 { ICMP } else { ICMPV6 };
                (if let Protocol::Other(number) = protocol { number } else { own }, vec![kind, 0, 0, 0, 0, 0, 0, 0])
            }
        }
    }
}
