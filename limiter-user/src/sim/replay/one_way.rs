//! Guesses the state of TCP segments in a capture that has only what arrived.

use std::{collections::HashMap, time::Duration};

use limiter_ebpf::net::packet::{ACK, FlowState, Packet, RST, SYN};

/// Between this many flows and twice as many are remembered.
const REMEMBERED: usize = 1 << 18;
/// A spoofed flow that is used again comes back after a whole pool of others. A real one soon sends a second segment.
const SOON: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
enum Seen {
    Syn,
    /// A segment came at this time, with no handshake before it.
    Once(Duration),
    Open,
}

#[derive(Default)]
pub struct OneWayFlows {
    recent: HashMap<u64, Seen>,
    older: HashMap<u64, Seen>,
}

impl OneWayFlows {
    /// `flow` is the hash of the packet's.
    pub fn state(&mut self, flow: u64, packet: &Packet, now: Duration) -> FlowState {
        let is_plain = packet.flags & (SYN | ACK | RST) == ACK;
        let (next, state) = match self.recent.get(&flow).or(self.older.get(&flow)) {
            _ if packet.selector.is_syn() => (Seen::Syn, FlowState::CONNECTING),
            Some(Seen::Syn) if is_plain => (Seen::Open, FlowState::COMPLETING),
            Some(Seen::Syn | Seen::Open) => (Seen::Open, FlowState::ESTABLISHED),
            Some(&Seen::Once(time)) if is_plain && now - time < SOON => (Seen::Open, FlowState::ESTABLISHED),
            _ => (Seen::Once(now), FlowState::INVALID),
        };
        if self.recent.len() == REMEMBERED {
            self.older = std::mem::take(&mut self.recent);
        }
        self.recent.insert(flow, next);
        state
    }
}
