//! Reads a [`Packet`] from a frame.

use bytemuck::Zeroable;
use network_types::{
    eth::{EthHdr, EtherType},
    ip::{IpProto, Ipv4Hdr, Ipv6Hdr},
    vlan::VlanHdr,
};

use super::{
    address::{Address, Family, SourceKind},
    frame::{self, Frame},
    packet::{ICMP, ICMPV6, Packet, Part, Selector, TCP, UDP, VRRP},
};
use crate::base::{
    hints::Hint,
    verifier::{bounded_offset, less_mask, opaque, untracked, zeroes},
};

/// Linux strips any number of priority tags, so a frame with more than this is dropped, not passed as unknown.
pub const MAX_TAGS: usize = 4;
/// RFC 8200 allows each extension header once and destination options twice, which makes six before the transport.
pub const MAX_EXTENSIONS: usize = 8;
/// No header that is read starts further into a frame. An extension header is at most 2,048 bytes long.
pub const MAX_OFFSET: usize = MAX_NETWORK + Ipv6Hdr::LEN + MAX_EXTENSIONS * 2048;
/// The IP header starts before this, also in a tunnel.
pub const MAX_NETWORK: usize = 256;

const HOP_BY_HOP: u8 = IpProto::HopOpt as u8;
const ROUTING: u8 = IpProto::Ipv6Route as u8;
const FRAGMENT: u8 = IpProto::Ipv6Frag as u8;
pub const AUTHENTICATION: u8 = IpProto::Ah as u8;
const DESTINATION_OPTIONS: u8 = IpProto::Ipv6Opts as u8;

pub const IPV4: u16 = EtherType::Ipv4 as u16;
pub const IPV6: u16 = EtherType::Ipv6 as u16;
const MORE_FRAGMENTS: u16 = 0x2000;
const FRAGMENT_OFFSET: u16 = 0x1fff;

/// Why a frame meets no rule.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
pub enum Unparsed {
    NotIp = 1,
    NeighbourDiscovery,
    Malformed,
    /// It has too many VLAN tags or extension headers.
    TooDeep,
}

/// The offsets of the headers in the frame.
#[derive(Clone, Copy, Debug)]
struct Offsets {
    ip: usize,
    transport: usize,
}

/// Reads nearly all traffic quickly: whole TCP or UDP packets with no tag, option or extension, in which every offset
/// is a constant. What it accepts, [`any`] reads alike.
#[inline(always)]
pub fn plain(frame: &impl Frame) -> Option<Packet> {
    const IP: usize = EthHdr::LEN;
    // The compiler would clear a run of known zeroes by calling `memset`, which on BPF writes a byte at a time.
    let packet = &mut Packet { matched: opaque(0), fragment: bytemuck::cast(zeroes::<3>()), ..Packet::zeroed() };
    let finish = |packet: &mut Packet, protocol, header_length, udp: Option<&[u8; 8]>, length: usize| {
        match protocol {
            UDP if length >= header_length + 8 => packet.read_udp(udp?),
            TCP if length >= header_length + 20 => packet.read_tcp(frame.linear(IP + header_length)?),
            _ => return None,
        }
        (packet.length, packet.network, packet.transport) = (length as u32, IP as u16, (IP + header_length) as u16);
        frame.has_linear(IP + length).then_some(*packet)
    };
    // One check covers the headers of the shortest packet that comes this way.
    let start = frame.linear::<[u8; IP + Ipv4Hdr::LEN + 8]>(0).filter(|_| !frame.is_bare())?;
    let ether_type = u16::from_ne_bytes([start[IP - 2], start[IP - 1]]);
    if ether_type == IPV4 {
        let header = frame::within::<Ipv4Hdr>(start, IP)?;
        if header.vihl != 0x45 || u16::from_ne_bytes(header.frags) & (MORE_FRAGMENTS | FRAGMENT_OFFSET).to_be() != 0 {
            return None;
        }
        Hint::Family.give(4);
        read_v4(header, packet);
        finish(packet, header.proto, Ipv4Hdr::LEN, start.last_chunk(), u16::from_be_bytes(header.tot_len).into())
    } else {
        let header = frame.linear::<Ipv6Hdr>(IP).filter(|header| ether_type == IPV6 && header.vcf[0] >> 4 == 6)?;
        Hint::Family.give(6);
        read_v6(header, packet);
        packet.source_kind = packet.source.is_ordinary_v6().then_some(SourceKind::V6)?;
        finish(
            packet,
            header.next_hdr,
            Ipv6Hdr::LEN,
            frame.linear(IP + Ipv6Hdr::LEN),
            Ipv6Hdr::LEN + usize::from(u16::from_be_bytes(header.payload_len)),
        )
    }
}

#[inline(always)]
fn read_v4(header: &Ipv4Hdr, packet: &mut Packet) {
    (packet.source, packet.destination) = (Address::v4(&header.src_addr), Address::v4(&header.dst_addr));
    (packet.family, packet.source_kind, packet.ttl) = (Family::V4, SourceKind::V4, header.ttl);
}

#[inline(always)]
fn read_v6(header: &Ipv6Hdr, packet: &mut Packet) {
    (packet.source, packet.destination) = (Address::v6(&header.src_addr), Address::v6(&header.dst_addr));
    (packet.family, packet.ttl) = (Family::V6, header.hop_limit);
}

/// Reads any frame into a blank packet. After an error, only the packet's length is set.
#[inline(always)]
pub fn any(frame: &impl Frame, packet: &mut Packet) -> Result<(), Unparsed> {
    let frame_length = frame.length();
    packet.length = frame_length as u32;
    let (ether_type, ip) = network_header(frame)?;
    ip_packet(frame, packet, ether_type, ip, frame_length.wrapping_sub(ip))
}

/// Reads the IP packet at an offset, which has `room` for that many bytes.
#[inline(always)]
pub(super) fn ip_packet(
    frame: &impl Frame,
    packet: &mut Packet,
    ether_type: u16,
    ip: usize,
    room: usize,
) -> Result<(), Unparsed> {
    packet.network = ip as u16;
    match ether_type {
        IPV4 => ipv4(frame, packet, ip, room),
        IPV6 => ipv6(frame, packet, ip, room),
        _ => Err(Unparsed::NotIp),
    }?;
    if packet.part != Part::WHOLE {
        packet.fragment.charges = [packet.amount(); 2];
    }
    Ok(())
}

/// Gives the protocol that follows the link layer, as an EtherType in network order, and its offset.
#[inline(always)]
fn network_header(frame: &impl Frame) -> Result<(u16, usize), Unparsed> {
    let (ether_type, offset) = match frame.is_bare() {
        true => match frame.at::<[u8; 1]>(0).ok_or(Unparsed::NotIp)?[0] >> 4 {
            4 => (IPV4, 0),
            6 => (IPV6, 0),
            _ => (0, 0),
        },
        false => skip_tags(frame)?,
    };
    Ok((untracked(ether_type.into()) as u16, untracked(offset as u64) as usize % 32))
}

/// Gives the EtherType, in network order, that ends an Ethernet header or a tag.
#[inline(always)]
fn type_before(frame: &impl Frame, end: usize) -> Result<u16, Unparsed> {
    frame.at(end - 2).copied().map(u16::from_ne_bytes).ok_or(Unparsed::NotIp)
}

#[inline(always)]
fn skip_tags(frame: &impl Frame) -> Result<(u16, usize), Unparsed> {
    for tags in 0..=MAX_TAGS {
        let end = EthHdr::LEN + tags * VlanHdr::LEN;
        let ether_type = type_before(frame, end)?;
        if !matches!(u16::from_be(ether_type), 0x8100 | 0x88a8 | 0x9100) {
            return Ok((ether_type, end));
        }
    }
    Err(Unparsed::TooDeep)
}

/// Sets the length that an IP header gives: `field` and `extra` more. A field of zero stands for a merged packet of
/// more than 64 KiB, which generic mode can see.
#[inline(always)]
fn measure(packet: &mut Packet, field: [u8; 2], extra: usize, least: usize, room: usize) -> Result<(), Unparsed> {
    let field = usize::from(u16::from_be_bytes(field));
    let length = if field == 0 && room > usize::from(u16::MAX) { room } else { field + extra };
    if length < least || length > room {
        return Err(Unparsed::Malformed);
    }
    packet.length = untracked(length as u64) as u32;
    Ok(())
}

#[inline(always)]
fn ipv4(frame: &impl Frame, packet: &mut Packet, ip: usize, room: usize) -> Result<(), Unparsed> {
    let header = frame.at::<Ipv4Hdr>(ip).filter(|header| (0x45..=0x4f).contains(&header.vihl));
    let header = header.ok_or(Unparsed::Malformed)?;
    let header_length = usize::from(header.vihl & 15) * 4;
    measure(packet, header.tot_len, 0, header_length, room)?;
    read_v4(header, packet);
    let fragment = u16::from_be_bytes(header.frags) & (MORE_FRAGMENTS | FRAGMENT_OFFSET);
    packet.part = if fragment == 0 { Part::WHOLE } else { Part::FIRST };
    let id = u32::from(header.proto) << 16 | u32::from(u16::from_ne_bytes(header.id));
    packet.fragment.id = id * u32::from(packet.part.0);
    let (mut protocol, mut offsets) = (header.proto, Offsets { ip, transport: ip + header_length });
    if fragment & FRAGMENT_OFFSET != 0 {
        return later_fragment(packet, offsets, protocol);
    }
    if protocol == AUTHENTICATION {
        let &[next, words] = within(frame, packet, offsets)?;
        (protocol, offsets.transport) = (next, offsets.transport + (usize::from(words) + 2) * 4);
    }
    transport(frame, packet, offsets, protocol)
}

#[inline(always)]
fn ipv6(frame: &impl Frame, packet: &mut Packet, ip: usize, room: usize) -> Result<(), Unparsed> {
    let header = frame.at::<Ipv6Hdr>(ip).filter(|header| header.vcf[0] >> 4 == 6).ok_or(Unparsed::Malformed)?;
    measure(packet, header.payload_len, Ipv6Hdr::LEN, 0, room)?;
    read_v6(header, packet);
    // It has no place on the wire (RFC 4942, 2.2), and a dual-stack socket would take it for the IPv4 address.
    if packet.source.is_v4_mapped() {
        return Err(Unparsed::Malformed);
    }
    packet.source_kind = SourceKind(untracked(SourceKind::of(Family::V6, packet.source).0.into()) as u8);
    let (mut protocol, mut offsets) = (header.next_hdr, Offsets { ip, transport: ip + Ipv6Hdr::LEN });
    for _ in 0..=MAX_EXTENSIONS {
        // Masks in place of branches leave the verifier one path through each turn.
        let is = |kind: u8| less_mask((protocol ^ kind).into(), 1) as usize;
        let (fragment, authentication) = (is(FRAGMENT), is(AUTHENTICATION));
        if is(HOP_BY_HOP) | is(ROUTING) | is(DESTINATION_OPTIONS) | fragment | authentication == 0 {
            return transport(frame, packet, offsets, protocol);
        }
        let &[next, size, high, low, ref id @ ..] = within::<8>(frame, packet, offsets)?;
        // The kernel reassembles by the outermost fragment header.
        let outermost = fragment as u32 & u32::from(packet.part.0).wrapping_sub(1);
        packet.fragment.id |= u32::from_ne_bytes(*id) & outermost;
        // A fragment header has no size. That of an authentication header is in 4 bytes, and the others' in 8.
        let half = (usize::from(size) & !fragment) * 4;
        offsets.transport += 8 + half + (half & !authentication);
        packet.part.0 |= fragment as u8 & Part::FIRST.0;
        if usize::from(u16::from_be_bytes([high, low]) >> 3) & fragment != 0 {
            return later_fragment(packet, offsets, next);
        }
        protocol = next;
    }
    Err(Unparsed::TooDeep)
}

/// Gives the next `N` bytes after the headers read so far. Padding after the IP packet does not count.
#[inline(always)]
fn within<'a, const N: usize>(
    frame: &'a impl Frame,
    packet: &Packet,
    offsets: Offsets,
) -> Result<&'a [u8; N], Unparsed> {
    if offsets.transport + N > offsets.ip + packet.length as usize {
        return Err(Unparsed::Malformed);
    }
    frame.at(bounded_offset(offsets.transport)).ok_or(Unparsed::TooDeep)
}

#[inline(always)]
fn later_fragment(packet: &mut Packet, offsets: Offsets, protocol: u8) -> Result<(), Unparsed> {
    (packet.selector, packet.part) = (Selector::portless(protocol), Part::LATER);
    packet.transport = offsets.transport as u16;
    Ok(())
}

/// A first fragment must hold the whole fixed part of its transport header, or the rest could hide the SYN flag.
#[inline(always)]
fn transport(frame: &impl Frame, packet: &mut Packet, offsets: Offsets, protocol: u8) -> Result<(), Unparsed> {
    let offsets = Offsets { transport: untracked(offsets.transport as u64) as u16 as usize, ..offsets };
    (packet.transport, packet.selector) = (offsets.transport as u16, Selector::portless(protocol));
    match (packet.family, protocol) {
        (_, UDP) => packet.read_udp(within(frame, packet, offsets)?),
        (_, TCP) => packet.read_tcp(within(frame, packet, offsets)?),
        (Family::V4, ICMP) => {
            let &[kind, code, ..] = within::<8>(frame, packet, offsets)?;
            packet.flags = kind;
            if kind == 3 && code == 4 {
                packet.selector = Selector::TOO_BIG_V4;
            }
        }
        (Family::V6, ICMPV6) => {
            packet.flags = within::<8>(frame, packet, offsets)?[0];
            match packet.flags {
                2 => packet.selector = Selector::TOO_BIG_V6,
                // A host ignores these unless they come whole and from its own link (RFC 4861, RFC 6980).
                133..=137 if packet.ttl == 255 && packet.part == Part::WHOLE => {
                    return Err(Unparsed::NeighbourDiscovery);
                }
                // A switch that snoops on multicast stops forwarding solicitations to a host that misses its queries.
                130 if packet.ttl == 1 && packet.source.is_link_local_v6() => return Err(Unparsed::NeighbourDiscovery),
                _ => {}
            }
        }
        (_, VRRP) if packet.ttl == 255 => packet.selector = Selector::VRRP_ON_LINK,
        _ => {}
    }
    Ok(())
}
