//! The tracker's memory, and the keys that lead into it.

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
        address::{Address, Family},
        flow::Flow,
        packet::{ICMP, ICMPV6, Packet, Selector, TCP, UDP},
    },
};

/// The sizes of the tables, in rows of eight flows: 131,072 of each kind, and twice that for accepted connections.
const ROWS: usize = 1 << 14;
pub(super) const FORWARDS: usize = 1 << 12;
pub(super) const PORTS: usize = 1 << 16;
/// A source ranks as real for this many seconds after a handshake.
pub(super) const PROOF: u64 = 600;

/// It is pinned, and has a version. All zeroes are an empty one.
#[repr(C)]
#[derive(Debug)]
pub struct Tracker {
    secret: [Word; 2],
    /// For each family, the segment size in the kernel's latest SYN-ACK.
    pub(super) offered_mss: [Word; 2],
    /// While this is nonzero, answers from XDP do not reach their clients.
    pub answers_are_lost: Word,
    padding: [Word; 3],
    /// A bit for each [`Selector`] that a reply has ever had. It spares the packets to a service all lookups.
    reply_selectors: Bits<4096>,
    /// A bit for each TCP port whose latest SYN-ACK was forwarded.
    pub(super) forwarded_ports: Bits<{ PORTS / 64 }>,
    /// The [`PortRole`] of each UDP port.
    pub(super) port_roles: [Word; PORTS],

    pub(super) started_tcp: ExpiringSet<ROWS>,
    /// This has echoes too.
    pub(super) started_udp: ExpiringSet<ROWS>,
    pub(super) accepted_tcp: ExpiringSet<{ 2 * ROWS }>,
    pub(super) answered_udp: ExpiringSet<ROWS>,
    /// The connections that have been sent a SYN-ACK, each with the number that its last segment will acknowledge.
    pub(super) handshakes: ExpiringSet<ROWS>,
    /// The peers whose datagrams have come in unasked. A later one takes an earlier one's word, and keeps it fresh.
    pub(super) unasked: ExpiringSet<{ 8 * ROWS }, 1>,
    proven: ExpiringSet<{ 2 * ROWS }, 2>,
    /// The sources that hold a slot of a full cap, by that cap's own hash.
    pub(super) holders: ExpiringSet<{ ROWS / 2 }, 4>,
    /// The addresses and ports whose listeners have just given a cookie.
    pub(super) flooded: ExpiringSet<1024, 1>,
    pub(super) forwards: [Forward; FORWARDS],
}

// SAFETY: it is a `repr(C)` struct of words.
unsafe impl AtomicWords for Tracker {}
// SAFETY: a word may be zero.
unsafe impl bytemuck::Zeroable for Tracker {}

#[repr(transparent)]
#[derive(Debug)]
pub(super) struct Bits<const WORDS: usize>([Word; WORDS]);

impl<const WORDS: usize> Bits<WORDS> {
    #[inline(always)]
    pub(super) fn word(&self, bit: u32) -> &Word {
        &self.0[bounded_index(bit as usize / 64, WORDS)]
    }

    #[inline(always)]
    pub(super) fn get(&self, bit: u32) -> bool {
        self.word(bit).get() >> (bit % 64) & 1 != 0
    }

    #[inline(always)]
    pub(super) fn set(&self, bit: u32) {
        if !self.get(bit) {
            self.word(bit).or(1 << (bit % 64));
        }
    }
}

/// A port that NAT forwards. It has one place in the table, and if it loses that it is like any that is not known.
#[repr(C)]
#[derive(Debug)]
pub(super) struct Forward {
    /// The hash of the address and port on the wire.
    pub key: Word,
    pub address: [Word; 2],
    /// ```text
    ///  63       32 15   0
    /// | namespace | port |
    /// ```
    pub port: Word,
}

/// A flow as the tables know it.
#[derive(Clone, Copy, Debug)]
pub struct FlowKey {
    pub hash: u64,
    /// This leaves out the local address, since a server may answer from another than it was asked at.
    pub(super) peer: u64,
    pub(super) protocol: u8,
    pub(super) local_port: u16,
}

impl FlowKey {
    /// Gives the selector of its incoming packets.
    #[inline(always)]
    pub(super) fn selector(&self) -> Selector {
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
    pub(super) fn secret(&self) -> Secret {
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
    pub(super) fn port_hash(&self, address: Address, port: u16) -> u64 {
        let secret = self.secret();
        secret.mix(secret.chain(address.high, address.low) ^ secret.spread(port.into()))
    }

    #[inline(always)]
    pub(super) fn started(&self, key: &FlowKey) -> Row<'_> {
        (if key.protocol == TCP { &self.started_tcp } else { &self.started_udp }).row(key.hash)
    }

    #[inline(always)]
    pub(super) fn accepted(&self, key: &FlowKey) -> Row<'_> {
        if key.protocol == TCP { self.accepted_tcp.row(key.hash) } else { self.answered_udp.row(key.hash) }
    }

    #[inline(always)]
    pub(super) fn start(&self, key: &FlowKey, deadline: Time) {
        self.reply_selectors.set(key.selector().0);
        self.started(key).insert(deadline);
    }

    /// Says whether any flow that this host has started could have a packet with this selector.
    #[inline(always)]
    pub fn may_be_reply(&self, selector: Selector) -> bool {
        self.reply_selectors.get(selector.0)
    }

    #[inline(always)]
    pub(super) fn proof(&self, packet: &Packet) -> Row<'_, 2> {
        self.proven.row(self.secret().source(packet.source_kind, packet.source))
    }

    /// Says whether a packet's source has lately completed a handshake.
    #[inline(always)]
    pub fn is_proven(&self, packet: &Packet, now: Time) -> bool {
        self.proof(packet).find(now).is_some()
    }
}
