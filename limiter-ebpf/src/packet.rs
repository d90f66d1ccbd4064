//! From a frame to the few facts that rules look at.

use bytemuck::{Pod, Zeroable};
use network_types::{
    eth::{EthHdr, EtherType},
    ip::{IpProto, Ipv4Hdr, Ipv6Hdr},
    vlan::VlanHdr,
};

use crate::{
    address::{Address, Family},
    counters::Reason,
};

/// Linux strips any number of priority tags, so a frame with more than this is dropped, not passed as unknown.
pub const MAX_TAGS: usize = 4;
/// RFC 8200 allows each extension header once and destination options twice, which makes six before the transport.
pub const MAX_EXTENSIONS: usize = 8;

pub const ICMP: u8 = IpProto::Icmp as u8;
pub const TCP: u8 = IpProto::Tcp as u8;
pub const UDP: u8 = IpProto::Udp as u8;
pub const ICMPV6: u8 = IpProto::Ipv6Icmp as u8;
const HOP_BY_HOP: u8 = IpProto::HopOpt as u8;
const ROUTING: u8 = IpProto::Ipv6Route as u8;
const FRAGMENT: u8 = IpProto::Ipv6Frag as u8;
const AUTHENTICATION: u8 = IpProto::Ah as u8;
const DESTINATION_OPTIONS: u8 = IpProto::Ipv6Opts as u8;

pub(crate) const SYN: u8 = 0x02;
pub(crate) const ACK: u8 = 0x10;

/// The bytes of a frame.
pub trait Frame {
    /// The `T` at `offset`, if it lies in the part of the frame that can be read directly.
    fn at<T: Header>(&self, offset: usize) -> Option<&T>;
    /// Whether the frame, with any parts in further buffers, is at least this long.
    fn holds(&self, length: usize) -> bool;
    fn length(&self) -> usize;
    /// Whether it starts at the IP header.
    fn is_bare(&self) -> bool;
}

/// # Safety
///
/// The type has an alignment of one, and any bytes are a valid value of it.
pub unsafe trait Header {}
// SAFETY: bytes.
unsafe impl<const N: usize> Header for [u8; N] {}
// SAFETY: a struct of bytes.
unsafe impl Header for Ipv4Hdr {}
// SAFETY: a struct of bytes.
unsafe impl Header for Ipv6Hdr {}
const _: () = assert!(align_of::<(Ipv4Hdr, Ipv6Hdr)>() == 1);

/// Protocol and destination port as one index into the classifier.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct Selector(pub u32);

impl Selector {
    pub const COUNT: u32 = Self::TOO_BIG_V6.0 + 1;
    /// ICMP "fragmentation needed" and ICMPv6 "packet too big".
    pub const TOO_BIG_V4: Self = Self((3 << 16) + 256);
    pub const TOO_BIG_V6: Self = Self((3 << 16) + 257);

    #[inline(always)]
    pub const fn udp(port: u16) -> Self {
        Self(port as u32)
    }

    /// A TCP segment that does not open a connection.
    #[inline(always)]
    pub const fn tcp(port: u16) -> Self {
        Self(1 << 16 | port as u32)
    }

    #[inline(always)]
    pub const fn syn(port: u16) -> Self {
        Self(2 << 16 | port as u32)
    }

    /// Any other protocol, and the later fragments of TCP and UDP.
    #[inline(always)]
    pub const fn portless(protocol: u8) -> Self {
        Self(3 << 16 | protocol as u32)
    }

    /// Zero for a packet that has none.
    #[inline(always)]
    pub fn port(self) -> u16 {
        if self < Self::portless(0) { self.0 as u16 } else { 0 }
    }

    #[inline(always)]
    pub fn is_syn(self) -> bool {
        self.0 >> 16 == 2
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Packet {
    pub source: Address,
    pub destination: Address,
    pub family: Family,
    pub selector: Selector,
    /// Of the IP packet, with its header.
    pub length: u32,
    /// Nonzero for any piece of a fragmented packet.
    pub fragment: u32,
}

/// Where the headers are, for the code that answers a packet.
#[derive(Clone, Copy, Debug)]
pub struct Offsets {
    pub ip: usize,
    pub transport: usize,
}

/// A frame whose fate is known without any rule.
#[derive(Clone, Copy, Debug)]
pub struct Settled {
    pub reason: Reason,
    /// The IP length where there is a sound one, else zero.
    pub length: u32,
}

impl From<Reason> for Settled {
    #[inline(always)]
    fn from(reason: Reason) -> Self {
        Self { reason, length: 0 }
    }
}

#[inline(always)]
pub fn parse(frame: &impl Frame) -> Result<(Packet, Offsets), Settled> {
    if frame.is_bare() {
        return match frame.at::<[u8; 1]>(0).ok_or(Reason::NotIp)?[0] >> 4 {
            4 => ipv4(frame, 0),
            6 => ipv6(frame, 0),
            _ => Err(Reason::NotIp.into()),
        };
    }
    let ether_type = type_before(frame, EthHdr::LEN)?;
    // The common frame gets its own copy of the parser, in which every offset is a constant.
    if ether_type == EtherType::Ipv4 as u16 {
        return ipv4(frame, EthHdr::LEN);
    }
    let (ether_type, offset) = skip_tags(frame, ether_type)?;
    if ether_type == EtherType::Ipv6 as u16 {
        ipv6(frame, offset)
    } else if ether_type == EtherType::Ipv4 as u16 {
        ipv4(frame, offset)
    } else {
        Err(Reason::NotIp.into())
    }
}

/// The EtherType, in network order, that ends an Ethernet header or a tag.
#[inline(always)]
fn type_before(frame: &impl Frame, end: usize) -> Result<u16, Reason> {
    frame.at(end - 2).copied().map(u16::from_ne_bytes).ok_or(Reason::NotIp)
}

#[inline(always)]
fn skip_tags(frame: &impl Frame, mut ether_type: u16) -> Result<(u16, usize), Reason> {
    let mut offset = EthHdr::LEN;
    while matches!(u16::from_be(ether_type), 0x8100 | 0x88a8 | 0x9100) {
        if offset == EthHdr::LEN + MAX_TAGS * VlanHdr::LEN {
            return Err(Reason::TooDeep);
        }
        offset += VlanHdr::LEN;
        ether_type = type_before(frame, offset)?;
    }
    Ok((ether_type, offset))
}

/// A length field of zero stands for a merged packet of more than 64 KiB, which generic mode can see.
#[inline(always)]
fn merged_length(frame: &impl Frame, ip: usize) -> Option<usize> {
    Some(frame.length().wrapping_sub(ip)).filter(|&length| length > usize::from(u16::MAX))
}

#[inline(always)]
fn ipv4(frame: &impl Frame, ip: usize) -> Result<(Packet, Offsets), Settled> {
    const MORE_FRAGMENTS: u16 = 0x2000;
    const FRAGMENT_OFFSET: u16 = 0x1fff;

    let header = frame.at::<Ipv4Hdr>(ip).ok_or(Reason::Malformed)?;
    let header_length = usize::from(header.vihl.wrapping_sub(0x40)) * 4;
    if !(Ipv4Hdr::LEN..=60).contains(&header_length) {
        return Err(Reason::Malformed.into());
    }
    let length = match usize::from(u16::from_be_bytes(header.tot_len)) {
        0 => merged_length(frame, ip).ok_or(Reason::Malformed)?,
        length if length >= header_length && frame.holds(ip + length) => length,
        _ => return Err(Reason::Malformed.into()),
    };
    let fragment = u16::from_be_bytes(header.frags) & (MORE_FRAGMENTS | FRAGMENT_OFFSET);
    let mut packet = Packet {
        source: Address::v4(header.src_addr),
        destination: Address::v4(header.dst_addr),
        family: Family::V4,
        selector: Selector::portless(header.proto),
        length: length as u32,
        fragment: fragment.into(),
    };
    let mut offsets = Offsets { ip, transport: ip + header_length };
    if fragment & FRAGMENT_OFFSET == 0 {
        let mut protocol = header.proto;
        if protocol == AUTHENTICATION {
            let &[next, words] = frame.at(offsets.transport).ok_or(Reason::Malformed)?;
            (protocol, offsets.transport) = (next, offsets.transport + (usize::from(words) + 2) * 4);
        }
        packet.selector = transport(frame, &packet, offsets, protocol, header.ttl)?;
    }
    Ok((packet, offsets))
}

#[inline(always)]
fn ipv6(frame: &impl Frame, ip: usize) -> Result<(Packet, Offsets), Settled> {
    let header = frame.at::<Ipv6Hdr>(ip).filter(|header| header.vcf[0] >> 4 == 6).ok_or(Reason::Malformed)?;
    let length = match Ipv6Hdr::LEN + usize::from(u16::from_be_bytes(header.payload_len)) {
        Ipv6Hdr::LEN => merged_length(frame, ip).unwrap_or(Ipv6Hdr::LEN),
        length if frame.holds(ip + length) => length,
        _ => return Err(Reason::Malformed.into()),
    };
    let mut packet = Packet {
        source: Address::v6(header.src_addr),
        destination: Address::v6(header.dst_addr),
        family: Family::V6,
        selector: Selector(0),
        length: length as u32,
        fragment: 0,
    };
    let mut offsets = Offsets { ip, transport: ip + Ipv6Hdr::LEN };
    let mut protocol = header.next_hdr;
    let mut walked = 0;
    while matches!(protocol, HOP_BY_HOP | ROUTING | FRAGMENT | AUTHENTICATION | DESTINATION_OPTIONS) {
        if walked == MAX_EXTENSIONS {
            return Err(Settled { reason: Reason::TooDeep, length: packet.length });
        }
        let &[next, size, high, low, ..] = within::<8>(frame, &packet, offsets)?;
        // One formula for the three ways to give a size leaves the verifier one path through each turn.
        let is = |kind: u8| crate::word::below((protocol ^ kind).into(), 1) as usize;
        let words = usize::from(size) & !is(FRAGMENT);
        offsets.transport += 8 + words * 4 + (words * 4 & !is(AUTHENTICATION));
        packet.fragment |= is(FRAGMENT) as u32;
        if usize::from(u16::from_be_bytes([high, low]) >> 3) & is(FRAGMENT) != 0 {
            packet.selector = Selector::portless(next);
            return Ok((packet, offsets));
        }
        protocol = next;
        walked += 1;
    }
    packet.selector = transport(frame, &packet, offsets, protocol, header.hop_limit)?;
    Ok((packet, offsets))
}

/// The next `N` bytes after the headers read so far. Padding after the IP packet does not count.
#[inline(always)]
fn within<'a, const N: usize>(
    frame: &'a impl Frame,
    packet: &Packet,
    offsets: Offsets,
) -> Result<&'a [u8; N], Settled> {
    let cut = |reason| Settled { reason, length: packet.length };
    if offsets.transport + N > offsets.ip + packet.length as usize {
        return Err(cut(Reason::Malformed));
    }
    frame.at(offsets.transport).ok_or(cut(Reason::TooDeep))
}

/// A first fragment must hold the whole fixed part of its transport header, or the rest could hide the SYN flag.
#[inline(always)]
fn transport(
    frame: &impl Frame,
    packet: &Packet,
    offsets: Offsets,
    protocol: u8,
    hop_limit: u8,
) -> Result<Selector, Settled> {
    if protocol == UDP {
        let header = within::<8>(frame, packet, offsets)?;
        return Ok(Selector::udp(u16::from_be_bytes([header[2], header[3]])));
    }
    if protocol == TCP {
        let header = within::<20>(frame, packet, offsets)?;
        let port = u16::from_be_bytes([header[2], header[3]]);
        return Ok(if header[13] & (SYN | ACK) == SYN { Selector::syn(port) } else { Selector::tcp(port) });
    }
    if protocol != [ICMP, ICMPV6][packet.family.index()] {
        return Ok(Selector::portless(protocol));
    }
    let &[kind, code, ..] = within::<8>(frame, packet, offsets)?;
    let discovery = Settled { reason: Reason::NeighbourDiscovery, length: packet.length };
    let link_local = packet.source.high >> 54 == 0xfe80 >> 6;
    match (packet.family, kind) {
        (Family::V4, 3) if code == 4 => Ok(Selector::TOO_BIG_V4),
        (Family::V6, 2) => Ok(Selector::TOO_BIG_V6),
        // A host ignores these unless they come whole and from its own link (RFC 4861, RFC 6980).
        (Family::V6, 133..=137) if hop_limit == 255 && packet.fragment == 0 => Err(discovery),
        // A switch that snoops on multicast stops forwarding solicitations to a host that misses its queries.
        (Family::V6, 130) if hop_limit == 1 && link_local => Err(discovery),
        _ => Ok(Selector::portless(protocol)),
    }
}
