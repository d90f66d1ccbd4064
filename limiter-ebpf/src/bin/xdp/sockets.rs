//! The kernel's TCP sockets, for the caps on connections.

use core::ffi::c_void;

use aya_ebpf::{
    bindings::xdp_md,
    helpers::generated::{
        bpf_loop, bpf_sk_release, bpf_skc_lookup_tcp, bpf_tcp_raw_check_syncookie_ipv4,
        bpf_tcp_raw_check_syncookie_ipv6,
    },
};
use limiter_ebpf::{
    abi::{features::Features, verdict::RuleId},
    algorithms::bulkhead::{Connection, Socket, Sockets},
    base::{time::Nanos, verifier::opaque, word::CacheLine},
    collections::table::Memory,
    env::Env,
    net::{
        address::Family,
        packet::{ACK, Packet, RST},
    },
};

use crate::{
    frame::XdpFrame,
    maps::MAPS,
    subprograms::{NONE, returned, when},
};

/// Says whether the segment, or the SYN, leaves the service within its caps.
#[inline(always)]
pub fn fits_caps(frame: &XdpFrame, packet: &Packet, id: RuleId) -> Option<bool> {
    let step = if packet.selector.is_syn() { STARTS } else { limiter_completes(frame.0, packet) };
    Some(step == OTHER || returned(limiter_caps(frame.0, packet, id.0, step))? != 0)
}

impl XdpFrame {
    /// `tuple` points at a [`Connection`] whose last word is `last`.
    #[inline(always)]
    fn look_up(&self, tuple: *const u64, last: u64) -> Socket {
        const THIS_NAMESPACE: u64 = u64::MAX;
        const ESTABLISHED: u32 = 1;
        const SYN_RECEIVED: u32 = 3;
        const CLOSE_WAIT: u32 = 8;
        const LISTEN: u32 = 10;
        const NEW_SYN_RECEIVED: u32 = 12;

        let size =
            if Connection::size(last) == Connection::V4_SIZE { Connection::V4_SIZE } else { Connection::V6_SIZE };
        // SAFETY: the helper only reads the tuple. The socket is read while it is held, and released once.
        let state = unsafe {
            let socket = bpf_skc_lookup_tcp(self.0.cast(), tuple.cast_mut().cast(), size, THIS_NAMESPACE, 0);
            if socket.is_null() {
                return Socket::Gone;
            }
            let state = (&raw const (*socket).state).read_volatile();
            bpf_sk_release(socket.cast());
            state
        };
        match state {
            ESTABLISHED | CLOSE_WAIT => Socket::Open,
            SYN_RECEIVED | NEW_SYN_RECEIVED => Socket::Opening,
            LISTEN => Socket::Listener,
            _ => Socket::Gone,
        }
    }
}

#[inline(always)]
fn connection(packet: &Packet) -> Connection {
    Connection::new(packet.family, packet.source, packet.destination, [packet.source_port, packet.selector.port()])
}

impl Memory for XdpFrame {
    #[inline(always)]
    fn line(&self, index: u32) -> Option<&CacheLine> {
        MAPS.line(index)
    }
}

impl Sockets for XdpFrame {
    #[inline(always)]
    fn socket(&self, slot: &CacheLine) -> Socket {
        self.look_up((&raw const *slot).cast(), slot.0[4].get())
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

// These are the parts that a packet can have in a handshake.
const OTHER: u32 = 0;
const STARTS: u32 = 1;
const COMPLETES: u32 = 2;
const COMPLETES_BY_COOKIE: u32 = 3;

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_completes(context: *mut xdp_md, packet: *const Packet) -> u32 {
    let frame = XdpFrame(context);
    let step = |packet: &Packet| {
        (packet.flags & (ACK | RST) == ACK).then_some(())?;
        let Connection(tuple) = connection(packet);
        match frame.look_up(tuple.as_ptr(), tuple[4]) {
            Socket::Opening => Some(COMPLETES),
            Socket::Listener => has_cookie(packet, &tuple, packet.tcp_header(&frame)?).then_some(COMPLETES_BY_COOKIE),
            Socket::Open | Socket::Gone => None,
        }
    };
    when(Features::BULKHEAD, packet).and_then(step).unwrap_or(OTHER)
}

/// Under a SYN flood the kernel keeps nothing of a handshake, and knows its last segment by the number that it
/// acknowledges.
#[inline(always)]
fn has_cookie(packet: &Packet, tuple: &[u64; 5], segment: &[u8; 20]) -> bool {
    let segment = segment.as_ptr().cast_mut().cast();
    // SAFETY: the helpers only read a TCP header and an IP header, and of the IP header only the addresses.
    let error = unsafe {
        if packet.family == Family::V4 {
            let header = [0, 0, 0, tuple[0], tuple[0] >> 32].map(|word| opaque(word) as u32);
            bpf_tcp_raw_check_syncookie_ipv4(header.as_ptr().cast_mut().cast(), segment)
        } else {
            bpf_tcp_raw_check_syncookie_ipv6(
                [0, tuple[0], tuple[1], tuple[2], tuple[3]].map(opaque).as_mut_ptr().cast(),
                segment,
            )
        }
    };
    error == 0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_caps(context: *mut xdp_md, packet: *const Packet, id: u32, step: u32) -> u64 {
    let frame = XdpFrame(context);
    let fits = |packet: &Packet| {
        let (bulkhead, connection) = (&MAPS.rule(RuleId(id))?.service.bulkhead, connection(packet));
        let fingerprint = bulkhead.fingerprint(packet.source_kind, packet.source, &connection);
        let now = Nanos(MAPS.fine_now().0 & !1 | u64::from(step == COMPLETES_BY_COOKIE));
        bulkhead.check(frame, fingerprint, now).admit((step != STARTS).then_some(&connection))
    };
    when(Features::BULKHEAD, packet).and_then(fits).map_or(NONE, u64::from)
}
