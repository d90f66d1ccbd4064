//! What the finder knows of one sampled packet.

use std::net::IpAddr;

use limiter_ebpf::{
    abi::{
        sample::Sample,
        verdict::{Reason, RuleId},
    },
    net::packet::{FlowState, ICMP, ICMPV6, Part, Selector, TCP, UDP},
};
use serde::{Deserialize, Serialize};

use crate::{config::HOST_PREFIXES, types::addresses::AddressRange};

/// The finder wants two to this power of samples in a tick, and this many bytes of each frame.
pub const BUDGET_BITS: u16 = 10;
pub const HEADERS: u16 = 128;
/// This many bytes of a payload can be part of a signature.
pub const PAYLOAD: usize = 32;

/// The start of a UDP payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Payload(u8, [u8; PAYLOAD]);

impl Payload {
    fn new(bytes: &[u8]) -> Self {
        Self(bytes.len().min(PAYLOAD) as u8, std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0)))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.1[..PAYLOAD.min(self.0.into())]
    }
}

/// The parts of a packet that a signature can name within a group. The baseline keeps only these.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Fields {
    pub source: IpAddr,
    pub source_port: u16,
    pub length: u16,
    pub ttl: u8,
    /// The flags of TCP, or the type of ICMP.
    pub flags: u8,
    pub is_new: bool,
    pub payload: Payload,
}

impl Fields {
    /// Gives the host that sent it, or with other `lengths` its subnet.
    pub fn prefix(&self, lengths: [u8; 2]) -> AddressRange {
        let own = AddressRange::from(self.source);
        AddressRange::source(own.family, own.first, lengths)
    }

    pub fn host(&self) -> AddressRange {
        self.prefix(HOST_PREFIXES)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Observation {
    pub fields: Fields,
    pub destination: IpAddr,
    pub protocol: u8,
    pub port: u16,
    pub state: FlowState,
    pub is_syn: bool,
    /// It is a later fragment. It has its first one's ports, and a length and payload that no rule looks at.
    pub follows: bool,
    /// The number of the attack whose rule has stopped it.
    pub stopped_by: Option<u32>,
    /// The number of packets that it stands for.
    pub weight: f64,
}

impl Observation {
    /// Gives `None` for a packet that is none of the finder's concern: one that no rule would meet, and one that a list
    /// or another's rule has stopped. `attack` gives the attack that a rule is against.
    pub fn new(sample: &Sample, frame: &[u8], attack: impl Fn(RuleId) -> Option<u32>) -> Option<Self> {
        let packet = &sample.packet;
        let is_open = matches!(
            sample.reason()?,
            Reason::Unmatched | Reason::WithinLimits | Reason::LeftToKernel | Reason::Delayed
        );
        let stopped_by = sample.refuser().and_then(attack);
        let is_concerned = is_open || stopped_by.is_some();
        (is_concerned && packet.state != FlowState::REPLY && packet.part != Part::LATER).then_some(())?;
        let (selector, follows) = (packet.selector, packet.part == Part::FOLLOWING);
        let protocol = match selector {
            _ if selector.is_udp() => UDP,
            _ if selector.is_tcp() => TCP,
            Selector::TOO_BIG_V4 => ICMP,
            Selector::TOO_BIG_V6 => ICMPV6,
            Selector::VRRP_ON_LINK => return None,
            Selector(code) => code as u8,
        };
        let payload = frame.get(usize::from(packet.transport) + 8..packet.end().min(frame.len()));
        let fields = Fields {
            source: packet.source.ip(packet.family),
            source_port: packet.source_port,
            length: packet.length.try_into().unwrap_or(u16::MAX),
            ttl: packet.ttl,
            flags: packet.flags,
            is_new: packet.state == FlowState::NEW,
            payload: payload.filter(|_| protocol == UDP && !follows).map(Payload::new).unwrap_or_default(),
        };
        Some(Self {
            fields,
            destination: packet.destination.ip(packet.family),
            protocol,
            port: selector.port(),
            state: packet.state,
            is_syn: selector.is_syn(),
            follows,
            stopped_by,
            weight: sample.weight.into(),
        })
    }
}
