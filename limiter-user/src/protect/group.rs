//! The kinds of traffic that are compared with their baselines apart from each other.

use limiter_ebpf::net::packet::{FlowState, ICMP, ICMPV6, IGMP, TCP, UDP};
use serde::{Deserialize, Serialize};

use super::{host::Host, observation::Observation};

/// The services that reflect floods, by port. No client is given one of these ports by default.
const REFLECTORS: [(u16, &str); 24] = [
    (17, "QOTD"),
    (19, "chargen"),
    (53, "DNS"),
    (69, "TFTP"),
    (111, "portmap"),
    (123, "NTP"),
    (137, "NetBIOS"),
    (161, "SNMP"),
    (177, "XDMCP"),
    (389, "CLDAP"),
    (427, "SLP"),
    (520, "RIP"),
    (623, "IPMI"),
    (1434, "SQL Server"),
    (1900, "SSDP"),
    (3283, "ARMS"),
    (3389, "RDP"),
    (3702, "WS-Discovery"),
    (5353, "mDNS"),
    (5683, "CoAP"),
    (10001, "Ubiquiti"),
    (10074, "TP-240"),
    (11211, "memcached"),
    (32414, "Plex"),
];

pub fn reflector(port: u16) -> Option<&'static str> {
    REFLECTORS.iter().find(|&&(known, _)| known == port).map(|&(_, name)| name)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Group {
    /// UDP from the port of a reflector, in answer to nothing.
    Reflection,
    /// TCP segments of no connection.
    StraySegments,
    /// ICMP errors and echo replies about no flow.
    StrayIcmp,
    /// SYNs or datagrams, by protocol, to ports on which nothing listens.
    ClosedPorts(u8),
    /// SYNs to any other port, and the segments that complete their handshakes.
    Syns,
    /// Datagrams to this open port.
    Service(u16),
    IcmpRequests,
    /// Any other protocol, by number.
    Protocol(u8),
}

impl Group {
    /// Gives `None` for the segments of connections, which are never part of an attack.
    pub fn of(seen: &Observation, host: &Host) -> Option<Self> {
        let is_closed = || host.owns(seen.destination) && !host.ports(seen.protocol).contains(&seen.port);
        let from = seen.fields.source_port;
        Some(match (seen.protocol, seen.state) {
            (TCP, FlowState::INVALID) => Self::StraySegments,
            (TCP, FlowState::COMPLETING) => Self::Syns,
            (TCP, _) if !seen.is_syn => return None,
            // Peers of NTP and the like send from the port that they send to.
            (UDP, _) if reflector(from).is_some() && (from != seen.port || is_closed()) => Self::Reflection,
            (TCP, _) | (UDP, FlowState::NEW) if is_closed() => Self::ClosedPorts(seen.protocol),
            (TCP, _) => Self::Syns,
            (UDP, _) => Self::Service(seen.port),
            (ICMP | ICMPV6, FlowState::INVALID) => Self::StrayIcmp,
            (ICMP | ICMPV6, FlowState::NEW) => Self::IcmpRequests,
            (ICMP | ICMPV6 | IGMP, _) => return None,
            (protocol, _) => Self::Protocol(protocol),
        })
    }

    /// Says whether no client of this host sends such packets, so that they need no baseline to be told apart.
    pub fn is_unsolicited(self, host: &Host) -> bool {
        const TUNNELS: [u8; 3] = [4, 41, 47];
        match self {
            Self::Reflection | Self::StraySegments | Self::StrayIcmp | Self::ClosedPorts(_) => true,
            Self::Protocol(protocol) => TUNNELS.contains(&protocol) && !host.has_tunnels,
            Self::Syns | Self::Service(_) | Self::IcmpRequests => false,
        }
    }
}
