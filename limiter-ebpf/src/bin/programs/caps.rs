//! The caps on connections, over the kernel's sockets and the tracker.

use core::ffi::c_void;

use aya_ebpf::helpers::generated::bpf_loop;
use limiter_ebpf::{
    abi::{features::Features, verdict::RuleId},
    algorithms::bulkhead::{PLACE, Place, Socket, Sockets},
    base::{
        time::Nanos,
        verifier::{opaque, reloaded, untracked},
        word::CacheLine,
    },
    collections::table::Memory,
    env::Env,
    net::{
        flow::Flow,
        packet::{ACK, FlowState, Packet, Part, RST},
    },
};

use crate::{
    frame::{HookFrame, RawContext},
    maps::MAPS,
    sockets::{self, connection, endpoint},
    subprograms::{NONE, returned, when},
};

// These are the parts that a packet can have in a handshake.
const OTHER: u32 = 0;
const STARTS: u32 = 1;
const COMPLETES: u32 = 2;
const COMPLETES_BY_COOKIE: u32 = 3;
/// The socket is out of sight: on another host, at an endpoint that is not yet known, or bound to another device.
const COMPLETES_ELSEWHERE: u32 = 4;

/// Says whether the segment, or the SYN, leaves the service within its caps.
#[inline(always)]
pub fn fits(frame: &HookFrame, packet: &Packet, id: RuleId) -> Option<bool> {
    let step = if packet.is_unproven_syn() { STARTS } else { limiter_completes(frame.0, packet) };
    // The rest of a fragment could come long after its slot had been found unused.
    Some(
        step == OTHER
            || (step == STARTS || packet.part == Part::WHOLE)
                && returned(limiter_caps(frame.0, packet, id.0, step))? != 0,
    )
}

impl Memory for HookFrame {
    #[inline(always)]
    fn line(&self, index: u32) -> Option<&CacheLine> {
        MAPS.line(index)
    }
}

impl Sockets for HookFrame {
    #[inline(always)]
    fn socket(&self, slot: &CacheLine) -> Socket {
        let place = Place(slot.0[PLACE].get());
        let Some(namespace) = place.namespace() else {
            return match MAPS.tracker().is_open(place.0, MAPS.flow_time()) {
                None => Socket::Opening,
                Some(false) => Socket::Gone,
                Some(true) => Socket::Open,
            };
        };
        use sockets::{CLOSE_WAIT, ESTABLISHED, FIN_WAIT_1, FIN_WAIT_2, LISTEN, REQUEST, SYN_RECEIVED};
        match self.with_socket(((&raw const *slot).cast(), slot.0[4].get()), namespace, |_, state| state) {
            Some(SYN_RECEIVED | ESTABLISHED | CLOSE_WAIT | FIN_WAIT_1 | FIN_WAIT_2) => Socket::Open,
            Some(REQUEST) => Socket::Opening,
            Some(LISTEN) => Socket::Listener,
            _ => Socket::Gone,
        }
    }

    #[inline(always)]
    fn is_holder(&self, source: u64) -> bool {
        MAPS.tracker().is_holder(source, MAPS.flow_time())
    }

    #[inline(always)]
    fn repeat(&self, count: u32, iteration: impl FnMut(u32) -> Option<()>) {
        extern "C" fn call<F: FnMut(u32) -> Option<()>>(step: u32, iteration: *mut F) -> u64 {
            // SAFETY: the kernel passes back the pointer that it was given.
            opaque(unsafe { (*iteration)(step) }.is_none().into()) & 1
        }
        #[inline(always)]
        fn run<F: FnMut(u32) -> Option<()>>(count: u32, mut iteration: F) {
            // SAFETY: the callback has the signature that the helper wants, and `iteration` outlives the loop.
            unsafe { bpf_loop(count, call::<F> as *mut c_void, (&raw mut iteration).cast(), 0) };
        }
        run(count, iteration);
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_completes(context: *mut RawContext, packet: *const Packet) -> u32 {
    let frame = HookFrame(context);
    let step = |packet: &Packet| {
        let is_proven = matches!(packet.state, FlowState::COMPLETING | FlowState::CONNECTING);
        (is_proven || packet.flags & (ACK | RST) == ACK).then_some(())?;
        match frame.socket_state(packet) {
            Some(sockets::REQUEST | sockets::SYN_RECEIVED) => Some(COMPLETES),
            Some(sockets::COOKIE) => Some(COMPLETES_BY_COOKIE),
            _ => is_proven.then_some(COMPLETES_ELSEWHERE),
        }
    };
    when(Features::BULKHEAD, packet).and_then(step).unwrap_or(OTHER)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_caps(context: *mut RawContext, packet: *const Packet, id: u32, step: u32) -> u64 {
    let frame = HookFrame(context);
    let fits = |packet: &Packet| {
        let to = endpoint(packet);
        let connection = connection(packet, &to);
        let place = Place(untracked(match step {
            COMPLETES_ELSEWHERE => Place::tracked(&MAPS.tracker().key(Flow::by_ports(reloaded(packet)))).0,
            _ => Place::within(to.namespace).0,
        }));
        let (bulkhead, packet) = (&MAPS.rule(RuleId(id))?.service.bulkhead, reloaded(packet));
        let fingerprint = bulkhead.fingerprint(packet.source_kind, packet.source, &connection);
        let now = Nanos(MAPS.fine_now().0 & !1 | u64::from(step == COMPLETES_BY_COOKIE));
        bulkhead.check(frame, fingerprint, now).admit((step != STARTS).then_some(&connection), place)
    };
    when(Features::BULKHEAD, packet).and_then(fits).map_or(NONE, u64::from)
}
