//! GRE (RFC 2784, RFC 2890) and IP-in-IP, in both families.

use bytemuck::{Pod, Zeroable};
use network_types::ip::IpProto;

use super::{
    address::{Address, Family},
    frame::Frame,
    packet::{Packet, Part, Selector, Tunnel},
    parse::{self, IPV4, IPV6, MAX_NETWORK, Unparsed},
};
use crate::base::verifier::{bounded_index, bounded_offset, opaque, reloaded, untracked};

pub const MAX_PEERS: usize = 64;

const GRE: Selector = Selector::portless(IpProto::Gre as u8);
const IPV4_IN_IP: Selector = Selector::portless(IpProto::Ipv4 as u8);
const IPV6_IN_IP: Selector = Selector::portless(IpProto::Ipv6 as u8);

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
struct Peer {
    first: Address,
    mask: Address,
    family: u64,
}

/// The prefixes whose tunnelled packets count by their inner header.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Peers {
    count: u64,
    all: [Peer; MAX_PEERS],
}

impl Peers {
    /// Takes the first and the last address of each prefix.
    pub fn new(prefixes: impl IntoIterator<Item = (Family, Address, Address)>) -> Self {
        let mut peers = Self::zeroed();
        for (peer, (family, first, last)) in peers.all.iter_mut().zip(prefixes) {
            let mask = Address::from_bits(!(first.bits() ^ last.bits()));
            *peer = Peer { first, mask, family: family.index() as u64 };
            peers.count += 1;
        }
        peers
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    #[inline(always)]
    fn contain(&self, family: Family, address: Address) -> bool {
        self.all.iter().take(self.count as usize).any(|Peer { first, mask, family: own }| {
            let differences = (address.high ^ first.high) & mask.high | (address.low ^ first.low) & mask.low;
            opaque(differences | own ^ family.index() as u64) == 0
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Incoming,
    Outgoing,
}

/// Reads the inner packet in place of the outer one, if that is a tunnel's from or to a peer.
#[inline(always)]
pub fn decapsulate(
    frame: &impl Frame,
    peers: &Peers,
    direction: Direction,
    packet: &mut Packet,
) -> Result<(), Unparsed> {
    let remote = if direction == Direction::Incoming { packet.source } else { packet.destination };
    if !matches!(packet.selector, GRE | IPV4_IN_IP | IPV6_IN_IP) || !peers.contain(packet.family, remote) {
        return Ok(());
    }
    let outer = reloaded(packet);
    let id =
        outer.fragment.id ^ ((outer.source.high >> 32 ^ outer.source.high ^ outer.source.low) as u32).rotate_left(16);
    if outer.part == Part::LATER {
        (packet.fragment.id, packet.delivery.tunnel) = (id, Tunnel::FRAGMENTED);
        return Ok(());
    }
    let Some((ether_type, ip)) = inner_header(frame, outer) else { return Ok(()) };
    let (length, is_first) = (outer.length, untracked((outer.part == Part::FIRST).into()));
    let room = outer.end().wrapping_sub(ip);

    *packet = Packet { length, ..Packet::blank() };
    // The inner packet of a first fragment goes on in the later ones.
    parse::ip_packet(frame, packet, ether_type, ip, room | is_first.wrapping_neg() as u16 as usize)?;
    packet.delivery.tunnel = Tunnel::WHOLE;
    if is_first != 0 {
        (packet.length, packet.part) = (packet.length.min(room as u32), Part::FIRST);
        (packet.fragment.id, packet.fragment.charges) = (id, [packet.amount(); 2]);
        packet.delivery.tunnel = Tunnel::FRAGMENTED;
    }
    Ok(())
}

/// Gives the EtherType and the offset of the inner packet, if that is IP.
#[inline(always)]
fn inner_header(frame: &impl Frame, outer: &Packet) -> Option<(u16, usize)> {
    /// The flags for a checksum, a key and a sequence number, which each add a word.
    const OPTIONAL: u8 = 0xb0;
    let start = usize::from(outer.transport);
    let (ether_type, ip) = match outer.selector {
        IPV4_IN_IP => (IPV4, start),
        IPV6_IN_IP => (IPV6, start),
        _ => {
            let &[flags, version, high, low] = frame.at(bounded_offset(start))?;
            (flags & !OPTIONAL == 0 && version & 7 == 0).then_some(())?;
            let words = 1 + (flags >> 7) + (flags >> 5 & 1) + (flags >> 4 & 1);
            (u16::from_ne_bytes([high, low]), start + 4 * usize::from(words))
        }
    };
    (matches!(ether_type, IPV4 | IPV6) && ip < MAX_NETWORK && ip < outer.end()).then_some(())?;
    Some((untracked(ether_type.into()) as u16, bounded_index(untracked(ip as u64) as usize, MAX_NETWORK)))
}
