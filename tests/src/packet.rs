//! Builds frames with the right lengths and checksums.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::checksum::Sum16BitWords;

/// Packets go to these addresses unless told otherwise.
pub const SERVER_V4: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
pub const SERVER_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1);
pub const SERVER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const CLIENT_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

/// An IPv6 extension header, of the smallest size that its kind allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Extension {
    HopByHop = 0,
    Routing = 43,
    /// Offset zero and no more to come, unless the packet is made a fragment.
    Fragment = 44,
    Authentication = 51,
    DestinationOptions = 60,
}

#[derive(Clone, Copy, Debug)]
enum Transport {
    Udp,
    Tcp,
    Icmp { kind: u8, code: u8 },
    Other(u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Part {
    Whole,
    First,
    Later,
    /// These bytes of the transport header and the payload.
    Slice(usize, usize),
}

/// An IP packet, in an Ethernet frame unless told otherwise. The source decides the family.
#[derive(Clone, Debug)]
#[must_use]
pub struct Packet {
    source: IpAddr,
    destination: IpAddr,
    transport: Transport,
    source_port: u16,
    port: u16,
    flags: u8,
    seq: u32,
    acknowledged: u32,
    payload: Vec<u8>,
    ttl: u8,
    tags: usize,
    option_words: usize,
    extensions: Vec<Extension>,
    part: Part,
    id: u16,
    ethernet: bool,
}

impl Packet {
    fn new(source: IpAddr, transport: Transport, port: u16) -> Self {
        Self {
            source,
            destination: if source.is_ipv4() { SERVER_V4.into() } else { SERVER_V6.into() },
            transport,
            source_port: 40000,
            port,
            flags: ACK,
            seq: 1,
            acknowledged: 0,
            payload: Vec::new(),
            ttl: 64,
            tags: 0,
            option_words: 0,
            extensions: Vec::new(),
            part: Part::Whole,
            id: 1,
            ethernet: true,
        }
    }

    pub fn udp(source: impl Into<IpAddr>, port: u16) -> Self {
        Self::new(source.into(), Transport::Udp, port)
    }

    /// A bare ACK.
    pub fn tcp(source: impl Into<IpAddr>, port: u16) -> Self {
        Self::new(source.into(), Transport::Tcp, port)
    }

    pub fn syn(source: impl Into<IpAddr>, port: u16) -> Self {
        Self::tcp(source, port).flags(SYN)
    }

    /// ICMP or ICMPv6, with an 8-byte header.
    pub fn icmp(source: impl Into<IpAddr>, kind: u8, code: u8) -> Self {
        Self::new(source.into(), Transport::Icmp { kind, code }, 0)
    }

    /// Any other protocol: the payload follows the IP headers.
    pub fn other(source: impl Into<IpAddr>, protocol: u8) -> Self {
        Self::new(source.into(), Transport::Other(protocol), 0)
    }

    pub fn to(self, destination: impl Into<IpAddr>) -> Self {
        Self { destination: destination.into(), ..self }
    }

    pub fn source_port(self, source_port: u16) -> Self {
        Self { source_port, ..self }
    }

    pub fn flags(self, flags: u8) -> Self {
        Self { flags, ..self }
    }

    pub fn seq(self, seq: u32) -> Self {
        Self { seq, ..self }
    }

    pub fn acknowledging(self, acknowledged: u32) -> Self {
        Self { acknowledged, ..self }
    }

    /// The same packet in the other direction.
    pub fn reversed(&self) -> Self {
        let Self { source, destination, source_port, port, .. } = *self;
        Self { source: destination, destination: source, source_port: port, port: source_port, ..self.clone() }
    }

    /// A payload of `length` zeros.
    pub fn payload(self, length: usize) -> Self {
        self.data(&vec![0; length])
    }

    pub fn data(self, payload: &[u8]) -> Self {
        Self { payload: payload.to_vec(), ..self }
    }

    /// The time to live, or the hop limit.
    pub fn ttl(self, ttl: u8) -> Self {
        Self { ttl, ..self }
    }

    /// The innermost tag is 802.1Q and any others are 802.1ad. All name VLAN 0, so a host with no
    /// VLAN devices accepts the frame.
    pub fn vlans(self, tags: usize) -> Self {
        Self { tags, ..self }
    }

    /// IPv4 options that do nothing, in words of 4 bytes: 10 at most.
    pub fn options(self, option_words: usize) -> Self {
        assert!(self.source.is_ipv4() && option_words <= 10);
        Self { option_words, ..self }
    }

    pub fn extensions(self, extensions: &[Extension]) -> Self {
        assert!(self.source.is_ipv6());
        Self { extensions: extensions.to_vec(), ..self }
    }

    pub fn first_fragment(self) -> Self {
        Self { part: Part::First, ..self }
    }

    /// A last fragment. Its data is what the whole packet's would be, so it looks as if it had ports.
    pub fn later_fragment(self) -> Self {
        Self { part: Part::Later, ..self }
    }

    /// The identification of its datagram.
    pub fn id(self, id: u16) -> Self {
        Self { id, ..self }
    }

    /// Its fragments for a link of 1,500 bytes, in order.
    #[must_use]
    pub fn fragments(&self) -> Vec<Self> {
        const EACH: usize = 1448;
        let length = self.segment().len();
        let slice = |start| Self { part: Part::Slice(start, length.min(start + EACH)), ..self.clone() };
        (0..length).step_by(EACH).map(slice).collect()
    }

    /// Gives the offset of its data, whether more follows, and the data.
    fn piece(&self) -> (u16, bool, Vec<u8>) {
        let segment = self.segment();
        match self.part {
            Part::Whole => (0, false, segment),
            Part::First => (0, true, segment),
            Part::Later => (LATER_OFFSET, false, segment),
            Part::Slice(start, end) => (start as u16, end < segment.len(), segment[start..end].to_vec()),
        }
    }

    /// Starts at the IP header, as on a tun device.
    pub fn no_ethernet(self) -> Self {
        Self { ethernet: false, ..self }
    }

    #[must_use]
    pub fn ip_len(&self) -> usize {
        self.ip().len()
    }

    #[must_use]
    pub fn bytes(&self) -> Vec<u8> {
        if !self.ethernet {
            return self.ip();
        }
        let mut frame = [SERVER_MAC, CLIENT_MAC].concat();
        for inside in (0..self.tags).rev() {
            frame.extend(if inside == 0 { [0x81, 0x00, 0, 0] } else { [0x88, 0xa8, 0, 0] });
        }
        frame.extend(if self.source.is_ipv4() { [0x08, 0x00] } else { [0x86, 0xdd] });
        frame.extend(self.ip());
        frame
    }

    fn protocol(&self) -> u8 {
        match self.transport {
            Transport::Udp => 17,
            Transport::Tcp => 6,
            Transport::Icmp { .. } if self.source.is_ipv4() => 1,
            Transport::Icmp { .. } => 58,
            Transport::Other(protocol) => protocol,
        }
    }

    fn addresses(&self) -> Vec<u8> {
        match (self.source, self.destination) {
            (IpAddr::V4(from), IpAddr::V4(to)) => [from.octets(), to.octets()].concat(),
            (IpAddr::V6(from), IpAddr::V6(to)) => [from.octets(), to.octets()].concat(),
            (from, to) => panic!("{from} and {to} are of different families"),
        }
    }

    fn ip(&self) -> Vec<u8> {
        if self.source.is_ipv4() { self.ipv4() } else { self.ipv6() }
    }

    fn ipv4(&self) -> Vec<u8> {
        let (offset, has_more, segment) = self.piece();
        let (words, fragment) = (5 + self.option_words, u16::from(has_more) << 13 | (offset / 8));
        let mut header = vec![0x40 | words as u8, 0];
        header.extend(length(words * 4 + segment.len()));
        header.extend(self.id.to_be_bytes());
        header.extend(fragment.to_be_bytes());
        header.extend([self.ttl, self.protocol(), 0, 0]);
        header.extend(self.addresses());
        header.resize(words * 4, 1);
        let sum = checksum(&header);
        header[10..12].copy_from_slice(&sum);
        [header, segment].concat()
    }

    fn ipv6(&self) -> Vec<u8> {
        let mut extensions = self.extensions.clone();
        if self.part != Part::Whole && !extensions.contains(&Extension::Fragment) {
            extensions.push(Extension::Fragment);
        }
        let (mut next, (offset, has_more, mut body)) = (self.protocol(), self.piece());
        let ([high, low], id) = ((offset | u16::from(has_more)).to_be_bytes(), self.id.to_be_bytes());
        for extension in extensions.into_iter().rev() {
            let header: &[u8] = match extension {
                // One PadN option fills it.
                Extension::HopByHop | Extension::DestinationOptions => &[next, 0, 1, 4, 0, 0, 0, 0],
                // An experimental type with no segments left, which hosts skip.
                Extension::Routing => &[next, 0, 253, 0, 0, 0, 0, 0],
                Extension::Fragment => &[next, 0, high, low, 0, 0, id[0], id[1]],
                // This one gives its length in words of 4 bytes, less two.
                Extension::Authentication => &[next, 2, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0],
            };
            (next, body) = (extension as u8, [header, &body].concat());
        }
        [&[0x60, 0, 0, 0][..], &length(body.len()), &[next, self.ttl], &self.addresses(), &body].concat()
    }

    /// The transport header and the payload.
    fn segment(&self) -> Vec<u8> {
        let ports = [self.source_port.to_be_bytes(), self.port.to_be_bytes()].concat();
        let (header, sum_at) = match self.transport {
            Transport::Udp => ([&ports[..], &length(8 + self.payload.len()), &[0; 2]].concat(), 6),
            Transport::Tcp => {
                let rest = [0x50, self.flags, 0xff, 0xff, 0, 0, 0, 0];
                ([&ports[..], &self.seq.to_be_bytes(), &self.acknowledged.to_be_bytes(), &rest].concat(), 16)
            }
            Transport::Icmp { kind, code } => (vec![kind, code, 0, 0, 0, 0, 0, 0], 2),
            Transport::Other(_) => return self.payload.clone(),
        };
        let mut segment = [&header[..], &self.payload].concat();
        // The two families' pseudo-headers differ only in order and padding, so they sum alike.
        let pseudo_header = match self.protocol() {
            1 => Vec::new(),
            protocol => [&self.addresses()[..], &[0, protocol], &length(segment.len())].concat(),
        };
        let sum = checksum(&[&pseudo_header[..], &segment].concat());
        segment[sum_at..sum_at + 2].copy_from_slice(&sum);
        segment
    }
}

/// Where a later fragment starts, in bytes.
const LATER_OFFSET: u16 = 1480;

/// An ARP request from `source` for the server's address.
#[must_use]
pub fn arp(source: Ipv4Addr) -> Vec<u8> {
    let request = [0x08, 0x06, 0, 1, 0x08, 0x00, 6, 4, 0, 1];
    let (sender, target) = (source.octets(), SERVER_V4.octets());
    [&[0xff; 6][..], &CLIENT_MAC, &request, &CLIENT_MAC, &sender, &[0; 6], &target].concat()
}

fn length(bytes: usize) -> [u8; 2] {
    u16::try_from(bytes).expect("the packet is too long for IP").to_be_bytes()
}

fn checksum(bytes: &[u8]) -> [u8; 2] {
    Sum16BitWords::new().add_slice(bytes).to_ones_complement_with_no_zero().to_ne_bytes()
}
