//! Follows this host's flows: who started each, whether it has been answered, and which sources have proved real.
//!
//! The traffic-control hooks show it what leaves and what XDP has let in, with the addresses that are on the wire. So
//! it follows the flows of containers as it does the host's own, and needs no conntrack. XDP only looks flows up.
//!
//! Each kind of flow has a table of its own. Those of the flows that this host starts take nothing that a stranger
//! sends, so no flood can push a reply out.

mod tcp;
mod udp;

pub use self::udp::PortRole;
use crate::{
    base::{
        verifier::bounded_index,
        word::{AtomicWords, Word},
    },
    collections::{
        expiring::{ExpiringSet, Row, Time},
        hash::Secret,
    },
    net::{
        address::{Family, SourceKind},
        flow::{Flow, IcmpRole},
        frame::Frame,
        packet::{ACK, FlowState, ICMP, ICMPV6, Packet, Part, RST, SYN, Selector, TCP, UDP},
    },
};

/// The sizes of the tables, in rows of eight flows: 131,072 of each kind, and twice that for accepted connections.
const ROWS: usize = 1 << 14;
const PORTS: usize = 1 << 16;
/// A source ranks as real for this many seconds after a handshake.
const PROOF: u64 = 600;

/// It is pinned, and has a version. All zeroes are an empty one.
#[repr(C)]
#[derive(Debug)]
pub struct Tracker {
    secret: [Word; 2],
    /// For each family, the segment size in the kernel's latest SYN-ACK.
    offered_mss: [Word; 2],
    /// While this is nonzero, answers from XDP do not reach their clients.
    pub answers_are_lost: Word,
    padding: [Word; 3],
    /// A bit for each [`Selector`] that a reply has ever had. It spares the packets to a service all lookups.
    reply_selectors: Bits<4096>,
    /// A bit for each TCP port whose latest SYN-ACK was forwarded.
    forwarded_ports: Bits<{ PORTS / 64 }>,
    /// The [`PortRole`] of each UDP port.
    port_roles: [Word; PORTS],

    started_tcp: ExpiringSet<ROWS>,
    /// This has echoes too.
    started_udp: ExpiringSet<ROWS>,
    accepted_tcp: ExpiringSet<{ 2 * ROWS }>,
    answered_udp: ExpiringSet<ROWS>,
    /// The connections that have been sent a SYN-ACK, each with the number that its last segment will acknowledge.
    handshakes: ExpiringSet<ROWS>,
    /// The peers whose datagrams have come in unasked. A later one takes an earlier one's word, and keeps it fresh.
    unasked: ExpiringSet<{ 8 * ROWS }, 1>,
    proven: ExpiringSet<{ 2 * ROWS }, 2>,
    /// The sources that hold a slot of a full cap, by that cap's own hash.
    holders: ExpiringSet<{ ROWS / 2 }, 4>,
}

// SAFETY: it is a `repr(C)` struct of words.
unsafe impl AtomicWords for Tracker {}
// SAFETY: a word may be zero.
unsafe impl bytemuck::Zeroable for Tracker {}

#[repr(transparent)]
#[derive(Debug)]
struct Bits<const WORDS: usize>([Word; WORDS]);

impl<const WORDS: usize> Bits<WORDS> {
    #[inline(always)]
    fn word(&self, bit: u32) -> &Word {
        &self.0[bounded_index(bit as usize / 64, WORDS)]
    }

    #[inline(always)]
    fn get(&self, bit: u32) -> bool {
        self.word(bit).get() >> (bit % 64) & 1 != 0
    }

    #[inline(always)]
    fn set(&self, bit: u32) {
        if !self.get(bit) {
            self.word(bit).or(1 << (bit % 64));
        }
    }
}

/// A flow as the tables know it.
#[derive(Clone, Copy, Debug)]
pub struct FlowKey {
    pub hash: u64,
    /// This leaves out the local address, since a server may answer from another than it was asked at.
    peer: u64,
    protocol: u8,
    local_port: u16,
}

impl FlowKey {
    /// Gives the selector of its incoming packets.
    #[inline(always)]
    fn selector(&self) -> Selector {
        match self.protocol {
            TCP => Selector::tcp(self.local_port),
            UDP => Selector::udp(self.local_port),
            _ => Selector::portless(ICMP),
        }
    }
}

impl Tracker {
    /// Readies an empty one.
    pub fn initialise(&self, secret: [u64; 2]) {
        self.secret.iter().zip(secret).for_each(|(word, value)| word.set(value));
        let errors = [Selector::portless(ICMP), Selector::portless(ICMPV6), Selector::TOO_BIG_V4, Selector::TOO_BIG_V6];
        errors.into_iter().for_each(|Selector(bit)| self.reply_selectors.set(bit));
    }

    #[inline(always)]
    fn secret(&self) -> Secret {
        Secret::new([self.secret[0].get(), self.secret[1].get()])
    }

    #[inline(always)]
    pub fn key(&self, Flow { remote, local, family, protocol, remote_port, local_port }: Flow) -> FlowKey {
        let secret = self.secret();
        let kind = (family.index() as u64) << 8 | u64::from(protocol);
        let ports = kind << 32 | u64::from(remote_port) << 16 | u64::from(local_port);
        let (mut peer, mut local_digest) = (remote.high ^ secret.spread(ports), local.high);
        if family == Family::V6 {
            (peer, local_digest) = (secret.chain(peer, remote.low), secret.chain(local.high, local.low));
        }
        let peer = secret.mix(peer);
        let hash = secret.mix(peer ^ local_digest);
        FlowKey { hash, peer, protocol, local_port }
    }

    #[inline(always)]
    fn started(&self, key: &FlowKey) -> Row<'_> {
        (if key.protocol == TCP { &self.started_tcp } else { &self.started_udp }).row(key.hash)
    }

    #[inline(always)]
    fn accepted(&self, key: &FlowKey) -> Row<'_> {
        if key.protocol == TCP { self.accepted_tcp.row(key.hash) } else { self.answered_udp.row(key.hash) }
    }

    #[inline(always)]
    fn start(&self, key: &FlowKey, deadline: Time) {
        self.reply_selectors.set(key.selector().0);
        self.started(key).insert(deadline);
    }

    /// Says whether any flow that this host has started could have a packet with this selector.
    #[inline(always)]
    pub fn may_be_reply(&self, selector: Selector) -> bool {
        self.reply_selectors.get(selector.0)
    }

    #[inline(always)]
    pub fn is_reply(&self, frame: &impl Frame, packet: &Packet, now: Time) -> bool {
        Flow::incoming(frame, packet).is_some_and(|flow| self.has_started(flow, now))
    }

    #[inline(always)]
    pub fn has_started(&self, flow: Flow, now: Time) -> bool {
        self.started(&self.key(flow)).find(now).is_some()
    }

    /// Gives the state of an incoming packet that is no reply. For TCP, the kernel may know a flow that is invalid
    /// here.
    #[inline(always)]
    pub fn state(&self, frame: &impl Frame, packet: &Packet, now: Time) -> FlowState {
        if packet.part == Part::LATER {
            return FlowState::UNKNOWN;
        }
        let Some(key) = Flow::incoming(frame, packet).map(|flow| self.key(flow)) else {
            return if IcmpRole::of(packet) == Some(IcmpRole::Error) { FlowState::INVALID } else { FlowState::NEW };
        };
        match self.accepted(&key).find(now) {
            Some(entry) if key.protocol == UDP && udp::is_offending(entry) => FlowState::OFFENDING,
            Some(_) => FlowState::ESTABLISHED,
            None if packet.selector.is_udp() => FlowState::NEW,
            None if self.handshake(frame, packet, &key, now).is_some() => FlowState::COMPLETING,
            None => FlowState::INVALID,
        }
    }

    /// Takes note of a packet that leaves.
    #[inline(always)]
    pub fn transmit(&self, frame: &impl Frame, packet: &Packet, is_forwarded: bool, now: Time) -> Option<()> {
        let key = self.key(Flow::outgoing(frame, packet)?);
        match key.protocol {
            TCP if packet.flags & (SYN | ACK | RST) == SYN | ACK => {
                self.offer(frame, packet, &key, is_forwarded, now)?
            }
            TCP => self.transmit_tcp(frame, packet, &key, now)?,
            _ => self.transmit_udp(&key, now),
        }
        Some(())
    }

    /// Takes note of a packet that has been let in.
    #[inline(always)]
    pub fn receive(&self, frame: &impl Frame, packet: &Packet, now: Time) {
        if packet.selector.is_udp() {
            self.receive_udp(&self.key(Flow::by_ports(packet)), now);
        } else if packet.selector.is_tcp_segment() {
            self.receive_tcp(frame, packet, &self.key(Flow::by_ports(packet)), now);
        }
    }

    /// Enters a flow that is older than the hooks. They may have taken one that was started here for an accepted one.
    pub fn adopt(&self, flow: Flow, is_started_here: bool, now: Time) {
        let key = self.key(flow);
        let deadline = now.after(if key.protocol == TCP { tcp::OPEN } else { udp::STREAM });
        if is_started_here {
            self.accepted(&key).remove(now);
            self.start(&key, deadline);
        } else if self.started(&key).find(now).or(self.accepted(&key).find(now)).is_none() {
            self.accepted(&key).insert(deadline);
        }
    }

    /// A source is an IPv4 address or an IPv6 /64, where strangers do not share that.
    #[inline(always)]
    fn proof(&self, packet: &Packet) -> Row<'_, 2> {
        let (secret, kind) = (self.secret(), packet.source_kind);
        let rest = if kind == SourceKind::V6_SHARED { packet.source.low } else { kind.index() as u64 };
        self.proven.row(secret.mix(packet.source.high ^ secret.spread(rest)))
    }

    /// Says whether a packet's source has lately completed a handshake.
    #[inline(always)]
    pub fn is_proven(&self, packet: &Packet, now: Time) -> bool {
        self.proof(packet).find(now).is_some()
    }
}
