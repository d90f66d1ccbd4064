//! The flow that a packet belongs to, as it is on the wire.

use core::net::SocketAddr;

use network_types::ip::{Ipv4Hdr, Ipv6Hdr};

use super::{
    address::{Address, Family},
    frame::Frame,
    packet::{ICMP, ICMPV6, Packet, Part, Selector, TCP, UDP},
};
use crate::base::verifier::bounded_offset;

const ICMP_HEADER: usize = 8;

/// The local end is this host, or whatever it forwards for. An echo has its identifier for both ports.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub remote: Address,
    pub local: Address,
    pub family: Family,
    /// This is TCP, UDP, or ICMP for an echo in either family.
    pub protocol: u8,
    pub remote_port: u16,
    pub local_port: u16,
}

/// What a packet of ICMP is to a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IcmpRole {
    EchoRequest,
    EchoReply,
    Error,
}

impl IcmpRole {
    #[inline(always)]
    pub fn of(packet: &Packet) -> Option<Self> {
        let own = Selector::portless(if packet.family == Family::V4 { ICMP } else { ICMPV6 });
        (packet.part != Part::LATER && (packet.selector == own || packet.selector.is_too_big())).then_some(())?;
        Self::of_type(packet.family, packet.flags)
    }

    #[inline(always)]
    fn of_type(family: Family, kind: u8) -> Option<Self> {
        match (family, kind) {
            (Family::V4, 8) | (Family::V6, 128) => Some(Self::EchoRequest),
            (Family::V4, 0) | (Family::V6, 129) => Some(Self::EchoReply),
            (Family::V4, 3 | 11 | 12) | (Family::V6, 1..=4) => Some(Self::Error),
            _ => None,
        }
    }
}

impl Flow {
    pub fn between(protocol: u8, local: SocketAddr, remote: SocketAddr) -> Self {
        let (family, local_port, remote_port) = (Family::of(remote.ip()), local.port(), remote.port());
        Self { remote: remote.ip().into(), local: local.ip().into(), family, protocol, remote_port, local_port }
    }

    /// Gives that of an incoming packet of TCP or UDP.
    #[inline(always)]
    pub fn by_ports(packet: &Packet) -> Self {
        Self {
            remote: packet.source,
            local: packet.destination,
            family: packet.family,
            protocol: if packet.selector.is_udp() { UDP } else { TCP },
            remote_port: packet.source_port,
            local_port: packet.selector.port(),
        }
    }

    /// Gives that of an incoming packet. An error belongs to the flow of the packet that it quotes.
    #[inline(always)]
    pub fn incoming(frame: &impl Frame, packet: &Packet) -> Option<Self> {
        match packet.selector.has_ports() {
            true => Some(Self::by_ports(packet)),
            false => match IcmpRole::of(packet)? {
                IcmpRole::EchoRequest => None,
                IcmpRole::EchoReply => Self::echo(frame, packet),
                IcmpRole::Error => Self::quoted(frame, packet),
            },
        }
    }

    #[inline(always)]
    pub fn outgoing(frame: &impl Frame, packet: &Packet) -> Option<Self> {
        let flow = match packet.selector.has_ports() {
            true => Self::by_ports(packet),
            false => IcmpRole::of(packet)
                .filter(|&role| role == IcmpRole::EchoRequest)
                .and_then(|_| Self::echo(frame, packet))?,
        };
        let Self { remote, local, remote_port, local_port, .. } = flow;
        Some(Self { remote: local, local: remote, remote_port: local_port, local_port: remote_port, ..flow })
    }

    #[inline(always)]
    fn echo(frame: &impl Frame, packet: &Packet) -> Option<Self> {
        let id = u16::from_be_bytes(*frame.at(bounded_offset(usize::from(packet.transport) + 4))?);
        Some(Self { protocol: ICMP, remote_port: id, local_port: id, ..Self::by_ports(packet) })
    }

    /// The local end is the error's destination, so a quotation of another host's packet finds no flow.
    #[inline(always)]
    fn quoted(frame: &impl Frame, packet: &Packet) -> Option<Self> {
        let start = usize::from(packet.transport) + ICMP_HEADER;
        let (remote, protocol, length) = if packet.family == Family::V4 {
            let header = frame.at::<Ipv4Hdr>(bounded_offset(start))?;
            (Address::v4(&header.dst_addr), header.proto, usize::from(header.vihl & 15) * 4)
        } else {
            let header = frame.at::<Ipv6Hdr>(bounded_offset(start))?;
            (Address::v6(&header.dst_addr), header.next_hdr, Ipv6Hdr::LEN)
        };
        let header =
            frame.at::<[u8; 8]>(bounded_offset(start + length)).filter(|_| start + length + 8 <= packet.end())?;
        let number = |at: usize| u16::from_be_bytes([header[at], header[at + 1]]);
        let (protocol, local_port, remote_port) = match protocol {
            TCP | UDP => (protocol, number(0), number(2)),
            ICMP | ICMPV6 => (ICMP, number(4), number(4)),
            _ => return None,
        };
        Some(Self { remote, local: packet.destination, family: packet.family, protocol, remote_port, local_port })
    }
}
