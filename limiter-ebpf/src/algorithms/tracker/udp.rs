//! UDP and echoes: a flow is this host's if it spoke first.
//!
//! A server's answer must never look like a start, or its client's packets would meet no rule. A flood can overwrite
//! the record of who has asked, but it cannot make that record look empty. So on a port that serves, a flow counts as a
//! start only if its place in that record is empty.

use super::tables::{FlowKey, PORTS, Tracker};
use crate::{
    base::{verifier::bounded_index, word::Word},
    collections::expiring::{Entry, Time},
    net::{
        flow::Flow,
        packet::{Packet, UDP},
    },
};

/// The seconds of silence after which a flow is forgotten, as in conntrack: after one exchange, and after more.
const EXCHANGE: u64 = 30;
pub(super) const STREAM: u64 = 120;
/// A port serves for this many seconds after it has answered, and always below this number.
const SERVING: u64 = 600;
const PRIVILEGED: u16 = 1024;
/// Linux gives a client a port from here up.
const EPHEMERAL: u16 = 32_768;

/// The flags of an answered flow: it has gone on after the answer, and its strikes.
const ASSURED: u64 = 8;
const STRIKES: u64 = 7;
/// A flow with this many strikes counts as the cause of its source's ban.
const OFFENDING: u64 = 4;

/// What is known of a local port.
#[repr(u64)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortRole {
    Server = 1,
    /// Its socket is older than the tracker, which therefore cannot have seen who spoke first.
    Older = 2,
}

#[inline(always)]
pub(super) fn is_offending(entry: Entry) -> bool {
    entry.flags() & STRIKES >= OFFENDING
}

impl Tracker {
    #[inline(always)]
    fn port_role(&self, port: u16) -> &Word {
        &self.port_roles[bounded_index(port.into(), PORTS)]
    }

    #[inline(always)]
    pub fn set_role(&self, port: u16, role: PortRole, until: Time) {
        let (word, value) = (self.port_role(port), until.0 | role as u64);
        if word.get() & PortRole::Server as u64 == 0 || word.get() < value {
            word.set(value);
        }
    }

    #[inline(always)]
    fn has_role(&self, port: u16, role: PortRole, now: Time) -> bool {
        let value = self.port_role(port).get();
        value >= now.0 && value & role as u64 != 0
    }

    /// Says whether a UDP port has lately answered, or a TCP port has from behind this host.
    pub fn has_answered(&self, protocol: u8, port: u16, now: Time) -> bool {
        if protocol == UDP { self.has_role(port, PortRole::Server, now) } else { self.forwarded_ports.get(port.into()) }
    }

    /// Keeps a flow that this host started alive, and says whether it is one.
    #[inline(always)]
    fn renew_started(&self, key: &FlowKey, now: Time) -> bool {
        self.may_be_reply(key.selector())
            && self.started_udp.row(key.hash).find(now).inspect(|entry| entry.update(now.after(STREAM), 0)).is_some()
    }

    #[inline(always)]
    pub(super) fn transmit_udp(&self, key: &FlowKey, now: Time) {
        if self.renew_started(key, now) {
            return;
        }
        if key.protocol == UDP {
            let answered = self.answered_udp.row(key.hash);
            if let Some(entry) = answered.find(now) {
                let deadline = if entry.flags() & ASSURED == 0 { now.after(EXCHANGE) } else { now.after(STREAM) };
                return entry.update(deadline, entry.flags());
            }
            match self.is_answer(key, now) {
                Some(true) => return answered.insert(now.after(EXCHANGE)),
                Some(false) => {}
                None => return,
            }
        }
        self.start(key, now.after(EXCHANGE));
    }

    /// Says whether the peer of a new flow spoke first, if that can be told.
    #[inline(always)]
    fn is_answer(&self, key: &FlowKey, now: Time) -> Option<bool> {
        let (port, unasked) = (key.local_port, self.unasked.row(key.peer));
        let is_older = self.has_role(port, PortRole::Older, now);
        if unasked.find(now).is_some() {
            self.set_role(port, PortRole::Server, now.after(SERVING));
            return Some(true);
        }
        let serves = port < PRIVILEGED || self.has_role(port, PortRole::Server, now);
        if serves && unasked.is_full(now) { Some(true) } else { (!is_older || port >= EPHEMERAL).then_some(false) }
    }

    #[inline(always)]
    pub(super) fn receive_udp(&self, key: &FlowKey, now: Time) {
        if !self.renew_started(key, now) {
            self.unasked.row(key.peer).insert(now.after(STREAM));
            let answered = self.answered_udp.row(key.hash).find(now);
            answered.inspect(|entry| entry.update(now.after(STREAM), entry.flags() | ASSURED));
        }
    }

    /// Counts strikes against the flow of a refused datagram.
    #[inline(always)]
    pub fn strike(&self, packet: &Packet, strikes: u64, now: Time) {
        if let Some(entry) = self.answered_udp.row(self.key(Flow::by_ports(packet)).hash).find(now) {
            entry
                .update(entry.deadline(), entry.flags() & ASSURED | ((entry.flags() & STRIKES) + strikes).min(STRIKES));
        }
    }
}
