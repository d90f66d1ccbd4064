//! The few facts about a packet that rules look at.

use core::ops::Range;

use bytemuck::{Pod, Zeroable};
use network_types::ip::IpProto;

use super::{
    address::{Address, Family, SourceKind},
    frame::Frame,
};
use crate::base::verifier::{self, bounded_offset, branchless_min};

pub const ICMP: u8 = IpProto::Icmp as u8;
pub const TCP: u8 = IpProto::Tcp as u8;
pub const UDP: u8 = IpProto::Udp as u8;
pub const IGMP: u8 = IpProto::Igmp as u8;
pub const VRRP: u8 = IpProto::Vrrp as u8;
pub const ICMPV6: u8 = IpProto::Ipv6Icmp as u8;

pub const FIN: u8 = 0x01;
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
        if self.has_ports() { self.0 as u16 } else { 0 }
    }

    #[inline(always)]
    pub fn has_ports(self) -> bool {
        self < Self::portless(0)
    }

    #[inline(always)]
    pub fn is_udp(self) -> bool {
        self < Self::tcp(0)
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
    pub part: Part,
    pub source_kind: SourceKind,
    /// The offset of the transport header in the frame, or of the data of a later fragment.
    pub transport: u16,
    /// This is zero for a packet that has none.
    pub source_port: u16,
    /// The time to live, or the hop limit.
    pub ttl: u8,
    /// The flags of TCP, or the type of ICMP.
    pub flags: u8,
    /// The offset of the IP header in the frame.
    pub network: u16,
    /// This is looked up only where a rule, a cap or a ban needs it.
    pub state: FlowState,
    /// This is nonzero if its source is banned, and the ban has spared it so far.
    pub is_banned: u8,
    /// The rules that it matches, in the classifier's group for it.
    pub matched: u64,
    pub delivery: Delivery,
    /// This is set only for a packet that is not whole.
    pub fragment: Fragment,
}

/// How it has come. This is all zeroes for a packet that came alone, and in no tunnel.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Delivery {
    /// The further segments that GRO has merged with it, and their bytes as they were on the wire.
    pub merged_bytes: u32,
    pub merged_packets: u16,
    pub tunnel: Tunnel,
}

#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Tunnel(u16);

impl Tunnel {
    pub const NONE: Self = Self(0);
    /// It is the inner packet of a tunnel from a peer.
    pub const WHOLE: Self = Self(1);
    /// The outer packet is a fragment, whose datagram [`Fragment::id`] alone identifies.
    pub const FRAGMENTED: Self = Self(2);
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Fragment {
    /// The identification of its datagram. That of IPv4 has the protocol above it.
    pub id: u32,
    /// This is nonzero if it is a first fragment, and others that came before it were dropped.
    pub is_incomplete: u32,
    /// What it is charged: by most rules, and by those that have already counted the fragments that came before it.
    pub charges: [Amount; 2],
    /// The first step in the list of its rules, once they are known.
    pub rules: u64,
}

/// What some fragments of one datagram count for.
///
/// ```text
///  31     24 23    0
/// | packets | bytes |
/// ```
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Amount(pub u32);

impl Amount {
    /// No datagram counts for more than these. The largest has 128 fragments of 512 bytes.
    pub const MAX_PACKETS: u64 = 128;
    pub const MAX_BYTES: u64 = 1 << 17;

    #[inline(always)]
    pub fn new(packets: u64, bytes: u64) -> Self {
        Self((branchless_min(packets, Self::MAX_PACKETS) << 24 | branchless_min(bytes, Self::MAX_BYTES)) as u32)
    }

    #[inline(always)]
    pub fn packets(self) -> u64 {
        (self.0 >> 24).into()
    }

    #[inline(always)]
    pub fn bytes(self) -> u64 {
        (self.0 & 0xff_ffff).into()
    }

    #[inline(always)]
    #[must_use]
    pub fn plus(self, other: Self) -> Self {
        Self::new(self.packets() + other.packets(), self.bytes() + other.bytes())
    }

    #[inline(always)]
    #[must_use]
    pub fn saturating_sub(self, other: Self) -> Self {
        let rest = |from: u64, taken| from.wrapping_sub(branchless_min(from, taken));
        Self::new(rest(self.packets(), other.packets()), rest(self.bytes(), other.bytes()))
    }
}

/// Which part of its datagram a packet is.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Part(pub(super) u8);

impl Part {
    pub const WHOLE: Self = Self(0);
    pub const FIRST: Self = Self(1);
    pub const LATER: Self = Self(2);
    /// It is a later fragment whose first one has been judged, and has that one's ports.
    pub const FOLLOWING: Self = Self(3);
}

/// Where a packet stands in its flow.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct FlowState(pub u8);

impl FlowState {
    pub const NEW: Self = Self(0);
    /// It completes a handshake, and is judged as if it were that handshake's SYN.
    pub const CONNECTING: Self = Self(1);
    /// It completes a handshake, and so shows that its source is real.
    pub const COMPLETING: Self = Self(2);
    pub const ESTABLISHED: Self = Self(3);
    /// It is of an established UDP flow that has had many refusals towards a ban.
    pub const OFFENDING: Self = Self(4);
    /// It belongs to a flow that this host started.
    pub const REPLY: Self = Self(5);
    pub const INVALID: Self = Self(6);
    /// It is a later fragment.
    pub const UNKNOWN: Self = Self(7);

    #[inline(always)]
    pub fn of_syn(flags: u8) -> Self {
        if flags & (RST | FIN) == 0 { Self::NEW } else { Self::INVALID }
    }
}

/// The fixed part of a TCP header.
#[derive(Clone, Copy, Debug)]
pub struct TcpHeader<'a>(pub &'a [u8; 20]);

impl TcpHeader<'_> {
    #[inline(always)]
    pub fn sequence(self) -> u32 {
        u32::from_be_bytes([self.0[4], self.0[5], self.0[6], self.0[7]])
    }

    #[inline(always)]
    pub fn acknowledged(self) -> u32 {
        u32::from_be_bytes([self.0[8], self.0[9], self.0[10], self.0[11]])
    }

    /// Gives the length with the options.
    #[inline(always)]
    pub fn length(self) -> usize {
        usize::from(self.0[12] >> 4) * 4
    }

    #[inline(always)]
    pub fn flags(self) -> u8 {
        self.0[13]
    }
}

/// No condition reads a payload beyond this many bytes, which is more than a jumbo frame has.
pub const MAX_PAYLOAD_READ: usize = 9216;

impl Packet {
    #[inline(always)]
    pub(super) fn read_udp(&mut self, header: &[u8; 8]) {
        self.source_port = u16::from_be_bytes([header[0], header[1]]);
        self.selector = Selector::udp(u16::from_be_bytes([header[2], header[3]]));
    }

    #[inline(always)]
    pub(super) fn read_tcp(&mut self, header: &[u8; 20]) {
        (self.source_port, self.flags) = (u16::from_be_bytes([header[0], header[1]]), header[13]);
        let port = u16::from_be_bytes([header[2], header[3]]);
        self.selector = if self.flags & (SYN | ACK) == SYN { Selector::syn(port) } else { Selector::tcp(port) };
    }

    /// Says whether it is a SYN, and does not just stand for one.
    #[inline(always)]
    pub fn is_unproven_syn(&self) -> bool {
        self.selector.is_syn() && self.state != FlowState::CONNECTING
    }

    /// Gives the source port in the upper half, and the destination port in the lower.
    #[inline(always)]
    pub fn ports(&self) -> u32 {
        u32::from(self.source_port) << 16 | u32::from(self.selector.port())
    }

    #[inline(always)]
    pub fn tcp_header<'a>(&self, frame: &'a impl Frame) -> Option<TcpHeader<'a>> {
        frame.at(bounded_offset(self.transport.into())).filter(|_| self.selector.is_tcp()).map(TcpHeader)
    }

    /// Gives the offset in the frame at which it ends.
    #[inline(always)]
    pub fn end(&self) -> usize {
        usize::from(self.network) + self.length as usize
    }

    /// Gives the offsets in the frame of a TCP or UDP payload. The end may lie before the start.
    #[inline(always)]
    pub fn payload(&self, frame: &impl Frame) -> Option<Range<usize>> {
        let header = if self.selector.is_tcp() { self.tcp_header(frame)?.length() } else { 8 };
        Some(usize::from(self.transport) + header..self.end())
    }

    /// Gives eight bytes of that payload as a big-endian number, with zeroes for those past its end.
    #[inline(always)]
    pub fn payload_word(&self, frame: &impl Frame, offset: usize) -> Option<u64> {
        self.word_before(frame, self.payload(frame)?.start + offset + 8)
    }

    /// Does the same for the eight bytes before an offset in the frame.
    #[inline(always)]
    pub fn word_before(&self, frame: &impl Frame, wanted: usize) -> Option<u64> {
        // The headers come before the payload, so the eight bytes before its end can always be read.
        let end = wanted.min(self.end());
        if wanted - end >= 8 {
            return Some(0);
        }
        Some(u64::from_be_bytes(*frame.at(bounded_offset(end - 8))?) << ((wanted - end) * 8))
    }

    /// Gives the packets that it was on the wire.
    #[inline(always)]
    pub fn wire_packets(&self) -> u64 {
        1 + u64::from(self.delivery.merged_packets)
    }

    #[inline(always)]
    pub fn wire_bytes(&self) -> u64 {
        u64::from(self.length) + u64::from(self.delivery.merged_bytes)
    }

    /// Makes a merged packet stand for its segments, each with up to `size` bytes of payload. Conditions see the first.
    #[inline(always)]
    pub fn split(&mut self, frame: &impl Frame, size: u32) -> Option<()> {
        (size != 0 && self.selector.has_ports()).then_some(())?;
        let payload = self.payload(frame)?;
        let rest = (payload.end.checked_sub(payload.start)? as u32).checked_sub(size)?;
        let (further, headers) = (rest.div_ceil(size), self.length.wrapping_sub(rest).wrapping_sub(size));
        self.length = self.length.wrapping_sub(rest);
        self.delivery.merged_bytes = rest.wrapping_add(further.wrapping_mul(headers));
        // A bucket has room for no deeper debt.
        self.delivery.merged_packets = further.min(2 * Amount::MAX_PACKETS as u32 - 1) as u16;
        Some(())
    }

    /// Gives what it counts for by itself.
    #[inline(always)]
    pub fn amount(&self) -> Amount {
        Amount::new(1, self.length.into())
    }

    /// Gives what the whole datagram of a first fragment counts for, if its UDP header tells. The other fragments are
    /// taken to be as large as this one.
    #[inline(always)]
    pub fn declared_amount(&self, frame: &impl Frame) -> Option<Amount> {
        self.selector.is_udp().then_some(())?;
        let length = u16::from_be_bytes(*frame.at(bounded_offset(usize::from(self.transport) + 4))?);
        let data = self.end().wrapping_sub(self.transport.into()) as u64;
        let (rest, each) = (u64::from(length).saturating_sub(data), data.max(512));
        let later = rest.wrapping_add(each - 1) / each;
        let headers = u64::from(self.length).wrapping_sub(data).wrapping_mul(later);
        Some(Amount::new(1 + later, u64::from(self.length) + rest + (headers & 0xffff_ffff)))
    }

    #[inline(always)]
    pub fn blank() -> Self {
        bytemuck::cast(verifier::zeroes::<{ size_of::<Self>() / 8 }>())
    }
}
