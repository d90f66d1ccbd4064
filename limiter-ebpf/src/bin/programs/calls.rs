//! Guards this host's calls to its dependencies.

use aya_ebpf::{
    bindings::{BPF_F_INGRESS, TC_ACT_OK, TC_ACT_SHOT},
    helpers::generated::bpf_redirect,
    macros::map,
    maps::HashMap,
};
use limiter_ebpf::{
    abi::dependency::{Attempt, Callee, Endpoint, Handshake},
    env::Env,
    net::{
        answer::tcp,
        packet::{ACK, Packet, RST, SYN},
    },
};

use crate::{buffers::LOOPBACK, frame::HookFrame, maps::MAPS};

#[map]
static CALLEES: HashMap<Endpoint, Callee> = HashMap::with_max_entries(1, 0);
/// The daemon takes out those that get no answer.
#[map]
static HANDSHAKES: HashMap<Handshake, Attempt> = HashMap::with_max_entries(1, 0);

/// Turns a SYN to an open breaker into its own reset, and gives the action for that. It notes when any other SYN to a
/// dependency left.
#[inline(always)]
pub fn judge_syn(frame: &mut HookFrame, packet: &Packet) -> Option<i32> {
    packet.selector.is_syn().then_some(())?;
    let (port, sequence) = (packet.source_port, packet.tcp_header(frame)?.sequence());
    let callee =
        callee(Endpoint { address: packet.destination, family: packet.family, port: packet.selector.port().into() })?;
    let gate = MAPS.gate(callee.gate as u32).filter(|_| !MAPS.is_health_check(port))?;
    let (handshake, now) = (Handshake::new(callee.gate, port, sequence), MAPS.fine_now());
    // SAFETY: the value is copied at once, and its memory outlives the program's run.
    let earlier = unsafe { HANDSHAKES.get(&handshake) }.copied();
    if earlier.is_some_and(|attempt| attempt.is_still_leaving(now)) {
        return None;
    }
    if gate.admits(MAPS.coarse_now()) {
        let began = earlier.map_or(now, |attempt| attempt.began);
        _ = HANDSHAKES.insert(&handshake, &Attempt { began, admitted: now }, 0);
        return None;
    }
    gate.refused.add(1);
    Some(match tcp::reset(frame, packet, || true) {
        None => TC_ACT_SHOT,
        // What goes out of this device comes back in, and needs the route that a redirect would drop.
        Some(()) if frame.interface() == LOOPBACK => TC_ACT_OK,
        // SAFETY: the helper takes no pointer.
        Some(()) => unsafe { bpf_redirect(frame.interface(), BPF_F_INGRESS.into()) as i32 },
    })
}

/// Counts the answer to a SYN that [`judge_syn`] noted.
#[inline(always)]
pub fn count_answer(frame: &HookFrame, packet: &Packet) -> Option<()> {
    (packet.selector.is_tcp_segment() && packet.flags & ACK != 0 && packet.flags & (SYN | RST) != 0).then_some(())?;
    let (refused, sequence) = (packet.flags & RST != 0, packet.tcp_header(frame)?.acknowledged().wrapping_sub(1));
    let callee = callee(Endpoint { address: packet.source, family: packet.family, port: packet.source_port.into() })?;
    let handshake = Handshake::new(callee.gate, packet.selector.port(), sequence);
    // SAFETY: the value is copied at once, and its memory outlives the program's run.
    let began = unsafe { HANDSHAKES.get(&handshake) }?.began;
    // Whoever takes it out counts it.
    HANDSHAKES.remove(&handshake).ok()?;
    let gate = MAPS.gate(callee.gate as u32)?;
    let slow = MAPS.fine_now().0.wrapping_sub(began.0) >= callee.slow;
    let outcomes = if refused {
        &gate.failed
    } else if slow {
        &gate.slow
    } else {
        &gate.ok
    };
    outcomes.add(1);
    Some(())
}

#[inline(always)]
fn callee(endpoint: Endpoint) -> Option<Callee> {
    // SAFETY: the value is copied at once, and its memory outlives the program's run.
    unsafe { CALLEES.get(&endpoint) }.copied()
}
