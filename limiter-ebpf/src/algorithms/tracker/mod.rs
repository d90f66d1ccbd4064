//! Follows this host's flows: who started each, whether it has been answered, and which sources have proved real.
//!
//! The traffic-control hooks show it what leaves and what XDP has let in, with the addresses that are on the wire. So
//! it follows the flows of containers as it does the host's own, and needs no conntrack. XDP only looks flows up.
//!
//! Each kind of flow has a table of its own. Those of the flows that this host starts take nothing that a stranger
//! sends, so no flood can push a reply out.

mod forwards;
mod tables;
mod tcp;
mod udp;

pub use self::{
    forwards::{Endpoint, Namespace},
    tables::{FlowKey, Tracker},
    udp::PortRole,
};
use crate::{
    collections::expiring::Time,
    net::{
        flow::{Flow, IcmpRole},
        frame::Frame,
        packet::{ACK, FlowState, Packet, Part, RST, SYN, TCP, UDP},
    },
};

impl Tracker {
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
        self.state_of(&key, frame, packet, now)
    }

    /// Does the same for a packet of the flow with this key.
    #[inline(always)]
    pub fn state_of(&self, key: &FlowKey, frame: &impl Frame, packet: &Packet, now: Time) -> FlowState {
        match self.accepted(key).find(now) {
            Some(entry) if key.protocol == UDP && udp::is_offending(entry) => FlowState::OFFENDING,
            Some(_) => FlowState::ESTABLISHED,
            None if packet.selector.is_udp() => FlowState::NEW,
            None if self.handshake(frame, packet, key, now).is_some() => FlowState::COMPLETING,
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
}
