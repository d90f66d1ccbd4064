//! TCP: a connection is accepted with the segment that acknowledges its SYN-ACK, which only its real client has seen.

use super::tables::{FlowKey, PROOF, Tracker};
use crate::{
    base::verifier::bounded_offset,
    collections::expiring::{Entry, Time},
    net::{
        address::Family,
        answer::tcp::MSS_OPTION,
        flow::Flow,
        frame::Frame,
        packet::{ACK, FIN, Packet, RST, SYN},
    },
};

/// The seconds of silence after which a connection is forgotten. The first two are conntrack's.
pub(super) const OPEN: u64 = 5 * 24 * 3600;
const OPENING_OR_CLOSING: u64 = 120;
/// The peer's reset may be spoofed, so the connection has this long to show that it is alive.
const RESET_BY_PEER: u64 = 600;
/// A forwarded connection counts against a cap for this long after its last segment. Its server may vanish unheard.
const HELD: u64 = 3600;

// These are the flags of an entry.
const FIN_SENT: u64 = 1;
const FIN_RECEIVED: u64 = 2;
const RESET: u64 = 4;

impl Tracker {
    #[inline(always)]
    fn connection(&self, key: &FlowKey, now: Time) -> Option<Entry<'_>> {
        let started = self.may_be_reply(key.selector()).then(|| self.started_tcp.row(key.hash).find(now)).flatten();
        started.or_else(|| self.accepted_tcp.row(key.hash).find(now))
    }

    #[inline(always)]
    fn handshake_hash(&self, key: &FlowKey, acknowledged: u32) -> u64 {
        self.secret().mix(key.hash ^ u64::from(acknowledged))
    }

    /// Finds the handshake that a segment completes.
    #[inline(always)]
    pub(super) fn handshake(&self, frame: &impl Frame, packet: &Packet, key: &FlowKey, now: Time) -> Option<Entry<'_>> {
        let header = packet.tcp_header(frame).filter(|header| header.flags() & (SYN | ACK | RST) == ACK)?;
        self.handshakes.row(self.handshake_hash(key, header.acknowledged())).find(now)
    }

    /// Has the segment that acknowledges this number complete a handshake.
    #[inline(always)]
    pub fn expect(&self, key: &FlowKey, acknowledged: u32, now: Time) {
        self.handshakes.row(self.handshake_hash(key, acknowledged)).insert(now.after(OPENING_OR_CLOSING));
    }

    /// Forgets the earlier connection whose ports a new handshake uses.
    #[inline(always)]
    fn forget(&self, key: &FlowKey, now: Time) {
        self.connection(key, now).inspect(|entry| entry.update(Time(0), 0));
    }

    /// Takes note of a SYN-ACK that leaves.
    #[inline(always)]
    pub(super) fn offer(
        &self,
        frame: &impl Frame,
        packet: &Packet,
        key: &FlowKey,
        is_forwarded: bool,
        now: Time,
    ) -> Option<()> {
        self.forget(key, now);
        self.expect(key, packet.tcp_header(frame)?.sequence().wrapping_add(1), now);
        let port = u32::from(key.local_port);
        if is_forwarded {
            self.forwarded_ports.set(port);
        }
        let (ports, bit) = (self.forwarded_ports.word(port), 1 << (port % 64));
        if !is_forwarded && ports.get() & bit != 0 {
            ports.compare_exchange(ports.get(), ports.get() & !bit);
        }
        // Linux puts this option first.
        let option = u32::from_be_bytes(*frame.at(bounded_offset(usize::from(packet.transport) + 20))?);
        let (known, mss) = (&self.offered_mss[packet.family.index()], u64::from(option ^ MSS_OPTION));
        if mss <= 0xffff && known.get() != mss {
            known.set(mss);
        }
        Some(())
    }

    #[inline(always)]
    pub(super) fn transmit_tcp(&self, frame: &impl Frame, packet: &Packet, key: &FlowKey, now: Time) -> Option<()> {
        if packet.selector.is_syn() {
            self.start(key, now.after(OPENING_OR_CLOSING));
        } else if let Some(entry) = self.connection(key, now) {
            let sent = if packet.flags & RST != 0 { RESET } else { u64::from(packet.flags & FIN) * FIN_SENT };
            let flags = entry.flags() & !RESET | sent;
            entry.update(
                if flags & (FIN_SENT | RESET) == 0 { now.after(OPEN) } else { now.after(OPENING_OR_CLOSING) },
                flags,
            );
        } else if packet.flags & RST == 0 && !packet.payload(frame)?.is_empty() {
            // A spoofed segment can draw an ACK, but only a connection sends data.
            self.accepted_tcp.row(key.hash).insert(now.after(OPEN));
        }
        Some(())
    }

    #[inline(always)]
    pub(super) fn receive_tcp(&self, frame: &impl Frame, packet: &Packet, key: &FlowKey, now: Time) {
        match self.connection(key, now) {
            Some(entry) if packet.flags & RST != 0 => {
                entry.update(entry.deadline().min(now.after(RESET_BY_PEER)), entry.flags() | RESET);
            }
            Some(entry) => {
                entry.update(entry.deadline(), entry.flags() | (u64::from(packet.flags & FIN) * FIN_RECEIVED))
            }
            None => {
                let Some(handshake) = self.handshake(frame, packet, key, now) else { return };
                handshake.update(Time(0), 0);
                self.accepted_tcp.row(key.hash).insert(now.after(OPEN));
                self.proof(packet).insert(now.after(PROOF));
            }
        }
    }

    /// Says whether an incoming segment is of a connection that this host has accepted.
    #[inline(always)]
    pub fn is_accepted(&self, packet: &Packet, now: Time) -> bool {
        self.accepted_tcp.row(self.key(Flow::by_ports(packet)).hash).find(now).is_some()
    }

    /// Says whether the accepted connection with this hash is still open, unless it is unknown.
    #[inline(always)]
    pub fn is_open(&self, hash: u64, now: Time) -> Option<bool> {
        let entry = self.accepted_tcp.row(hash).find(now)?;
        Some(match entry.flags() {
            0 | FIN_RECEIVED => entry.deadline() >= now.after(OPEN - HELD),
            flags => flags == FIN_SENT,
        })
    }

    /// Gives the largest segment size that a cookie for this port may offer, unless there must be no cookie. A listener
    /// on a forwarded port, such as Docker's proxy, is not the one that will get the connection. So such a port gets a
    /// cookie only if its endpoint is known.
    #[inline(always)]
    pub fn cookie_mss(&self, family: Family, port: u16, has_endpoint: bool) -> Option<u16> {
        let is_usable = self.answers_are_lost.get() == 0 && (has_endpoint || !self.forwarded_ports.get(port.into()));
        is_usable.then(|| match self.offered_mss[family.index()].get() as u16 {
            0 => u16::MAX,
            mss => mss,
        })
    }

    /// Says whether a SYN can have a cookie without a look at the sockets. Its listener must have given one in the last
    /// second or two, and its ports must be those of no connection.
    #[inline(always)]
    pub fn is_flooded(&self, syn: &Packet, now: Time) -> bool {
        self.flooded.row(self.port_hash(syn.destination, syn.selector.port())).find(now).is_some()
            && self.connection(&self.key(Flow::by_ports(syn)), now).is_none()
    }

    /// Takes note of the cookie that a listener has given for a SYN.
    #[inline(always)]
    pub fn note_cookie(&self, syn: &Packet, now: Time) {
        self.flooded.row(self.port_hash(syn.destination, syn.selector.port())).insert(now.after(0));
        self.forget(&self.key(Flow::by_ports(syn)), now);
    }

    pub fn note_holder(&self, source: u64, until: Time) {
        self.holders.row(self.secret().mix(source)).insert(until);
    }

    #[inline(always)]
    pub fn is_holder(&self, source: u64, now: Time) -> bool {
        self.holders.row(self.secret().mix(source)).find(now).is_some()
    }

    /// Gives a time that is earlier the longer this host has sent nothing on an accepted connection.
    pub fn deadline(&self, flow: Flow, now: Time) -> Option<Time> {
        self.accepted_tcp.row(self.key(flow).hash).find(now).map(Entry::deadline)
    }
}
