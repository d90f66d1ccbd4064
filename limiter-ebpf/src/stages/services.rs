//! What a service refuses: new work while it is shed or its breaker is open, and connections past its caps.

use bytemuck::{Pod, Zeroable};

use crate::{
    Env,
    abi::{
        counters::{Reason, RuleId},
        gate::is_check,
    },
    algorithms::bulkhead::Bulkhead,
    net::{frame::Frame, packet::Packet},
};

/// The most services that may match one packet.
pub const MAX_SERVICES: u32 = 4;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Service {
    /// A bit for each management range that the service names, and bit 0 for the ordinary ports.
    pub covers: u64,
    pub bulkhead: Bulkhead,
}

/// Why the service refuses a packet, if it does. `management` is the number of the packet's management range.
#[inline(always)]
pub fn refusal(env: &impl Env, frame: &impl Frame, packet: &Packet, id: RuleId, management: u32) -> Option<Reason> {
    let (service, gate) = (&env.rule(id)?.service, env.gate(id.number())?);
    if service.covers >> management & 1 == 0
        || frame.is_local() && packet.source_port(frame).is_some_and(|port| is_check(env, port))
    {
        return None;
    }
    // Only the caps look at the segments of a connection that is under way, so those drain.
    if !packet.selector.is_tcp_segment() {
        let now = env.coarse_now();
        if now.0 < gate.shed_until.get() && management == 0 {
            return Some(Reason::Shed);
        }
        if !gate.admits(now) {
            return Some(Reason::BreakerOpen);
        }
    }
    let capped = env.settings().bulkheads.on() && service.bulkhead.table.sets != 0;
    (capped && packet.selector.is_tcp() && !frame.has_room(packet, id)).then_some(Reason::Full)
}
