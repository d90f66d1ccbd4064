//! The few facts about a packet that rules look at.

use bytemuck::{Pod, Zeroable};
use network_types::ip::IpProto;

use super::{
    address::{Address, Family, SourceKind},
    frame::Frame,
};
use crate::base::verifier::{self, bounded_offset, opaque};

pub const ICMP: u8 = IpProto::Icmp as u8;
pub const TCP: u8 = IpProto::Tcp as u8;
pub const UDP: u8 = IpProto::Udp as u8;
pub const IGMP: u8 = IpProto::Igmp as u8;
pub const VRRP: u8 = IpProto::Vrrp as u8;
pub const ICMPV6: u8 = IpProto::Ipv6Icmp as u8;

pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

/// A packet's protocol and destination port, as one index into the classifier.
///
/// ```text
///  17   16 15                          0
/// |   0   | UDP port                    |
/// |   1   | TCP port, but not of a SYN  |
/// |   2   | TCP port of a SYN           |
/// |   3   | protocol, or one of the three special values
/// ```
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct Selector(pub u32);

impl Selector {
    pub const COUNT: u32 = Self::VRRP_ON_LINK.0 + 1;
    /// ICMP "fragmentation needed" and ICMPv6 "packet too big".
    pub const TOO_BIG_V4: Self = Self((3 << 16) + 256);
    pub const TOO_BIG_V6: Self = Self((3 << 16) + 257);
    /// VRRP that has crossed no router.
    pub const VRRP_ON_LINK: Self = Self((3 << 16) + 258);

    #[inline(always)]
    pub const fn udp(port: u16) -> Self {
        Self(port as u32)
    }

    /// Selects a TCP segment that does not open a connection.
    #[inline(always)]
    pub const fn tcp(port: u16) -> Self {
        Self(1 << 16 | port as u32)
    }

    #[inline(always)]
    pub const fn syn(port: u16) -> Self {
        Self(2 << 16 | port as u32)
    }

    /// Selects any other protocol, and the later fragments of TCP and UDP.
    #[inline(always)]
    pub const fn portless(protocol: u8) -> Self {
        Self(3 << 16 | protocol as u32)
    }

    /// Gives the destination port, or zero for a packet that has none.
    #[inline(always)]
    pub fn port(self) -> u16 {
        if self < Self::portless(0) { self.0 as u16 } else { 0 }
    }

    #[inline(always)]
    pub fn of_udp(header: &[u8; 8]) -> Self {
        Self::udp(u16::from_be_bytes([header[2], header[3]]))
    }

    #[inline(always)]
    pub fn of_tcp(header: &[u8; 20]) -> Self {
        let port = u16::from_be_bytes([header[2], header[3]]);
        if header[13] & (SYN | ACK) == SYN { Self::syn(port) } else { Self::tcp(port) }
    }

    /// Says whether it is any TCP segment but a SYN.
    #[inline(always)]
    pub fn is_tcp_segment(self) -> bool {
        self.0 >> 16 == 1
    }

    #[inline(always)]
    pub fn is_too_big(self) -> bool {
        self.0 & !1 == Self::TOO_BIG_V4.0
    }

    #[inline(always)]
    pub fn is_tcp(self) -> bool {
        self.is_tcp_segment() || self.is_syn()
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
    /// The length of the IP packet with its header, or of the frame where that is not known.
    pub length: u32,
    /// This is nonzero for any piece of a fragmented packet.
    pub fragment: u8,
    pub source_kind: SourceKind,
    /// The offset of the transport header in the frame, or of the data of a later fragment.
    pub transport: u16,
}

impl Packet {
    #[inline(always)]
    pub fn tcp_header<'a>(&self, frame: &'a impl Frame) -> Option<&'a [u8; 20]> {
        frame.at(bounded_offset(self.transport.into())).filter(|_| self.selector.is_tcp())
    }

    /// Gives the source port of a TCP segment.
    #[inline(always)]
    pub fn source_port(&self, frame: &impl Frame) -> Option<u16> {
        self.tcp_header(frame).map(|header| u16::from_be_bytes([header[0], header[1]]))
    }

    /// Copies it field by field. The compiler would copy words, and then pack the small fields of every packet to
    /// match.
    #[inline(always)]
    pub fn by_fields(&self) -> Self {
        let hidden = |field: u32| opaque(field.into()) as u32;
        let (family, selector) =
            (Family::numbered(hidden(self.family.index() as u32)), Selector(hidden(self.selector.0)));
        let (fragment, transport) = (hidden(self.fragment.into()) as u8, hidden(self.transport.into()) as u16);
        let source_kind = SourceKind(hidden(self.source_kind.0.into()) as u8);
        let address = |address: Address| Address { high: opaque(address.high), low: opaque(address.low) };
        let (source, destination) = (address(self.source), address(self.destination));
        Self { source, destination, family, selector, length: hidden(self.length), fragment, source_kind, transport }
    }

    #[inline(always)]
    pub fn blank() -> Self {
        bytemuck::cast(verifier::zeroes::<{ size_of::<Self>() / 8 }>())
    }
}
