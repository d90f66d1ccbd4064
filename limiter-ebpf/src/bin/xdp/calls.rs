//! The two traffic-control hooks that guard this host's calls to its dependencies. XDP sees no outgoing packet.

use aya_ebpf::{
    bindings::{__sk_buff, BPF_F_INGRESS, TC_ACT_OK, TC_ACT_SHOT, TC_ACT_UNSPEC},
    helpers::generated::{bpf_redirect, bpf_skb_change_tail, bpf_skb_load_bytes, bpf_skb_store_bytes},
    macros::{classifier, map},
    maps::HashMap,
    programs::TcContext,
};
use limiter_ebpf::{
    abi::dependency::{Attempt, Callee, Endpoint, Handshake},
    env::Env,
    net::{
        frame::{Frame, Header},
        packet::{ACK, Packet, RST, SYN},
        parse, reset,
    },
};

use crate::{
    buffers,
    frame::{LOOPBACK, is_bare},
    maps::MAPS,
};

#[map]
static CALLEES: HashMap<Endpoint, Callee> = HashMap::with_max_entries(1, 0);
/// The daemon takes out those that get no answer.
#[map]
static HANDSHAKES: HashMap<Handshake, Attempt> = HashMap::with_max_entries(1, 0);

/// Turns a SYN to an open breaker into its own reset, and notes when any other SYN to a dependency left.
#[classifier]
fn limiter_egress(context: TcContext) -> i32 {
    let mut frame = Buffer(context.skb.skb);
    let mut refuse = || {
        let packet = frame.packet().filter(|packet| packet.selector.is_syn())?;
        let (port, sequence) = (packet.source_port, number(packet.tcp_header(&frame)?, 4));
        let callee = callee(Endpoint {
            address: packet.destination,
            family: packet.family,
            port: packet.selector.port().into(),
        })?;
        let gate = MAPS.gate(callee.gate as u32).filter(|_| !MAPS.is_health_check(port))?;
        let (handshake, now) = (Handshake::new(callee.gate, port, sequence), MAPS.fine_now());
        // SAFETY: the value is copied at once, and its memory outlives the program's run.
        let earlier = unsafe { HANDSHAKES.get(handshake) }.copied();
        if earlier.is_some_and(|attempt| attempt.is_still_leaving(now)) {
            return None;
        }
        if gate.admits(MAPS.coarse_now()) {
            let began = earlier.map_or(now, |attempt| attempt.began);
            _ = HANDSHAKES.insert(handshake, Attempt { began, admitted: now }, 0);
            return None;
        }
        gate.refused.add(1);
        Some(match reset::rewrite(&mut frame, &packet, || true) {
            None => TC_ACT_SHOT,
            // What goes out of this device comes back in, and needs the route that a redirect would drop.
            Some(()) if frame.interface() == LOOPBACK => TC_ACT_OK,
            // SAFETY: the helper takes no pointer.
            Some(()) => unsafe { bpf_redirect(frame.interface(), BPF_F_INGRESS.into()) as i32 },
        })
    };
    refuse().unwrap_or(TC_ACT_UNSPEC)
}

/// Counts the answer to a SYN that the other hook noted.
#[classifier]
fn limiter_ingress(context: TcContext) -> i32 {
    let frame = Buffer(context.skb.skb);
    let count = || {
        let packet = frame.packet().filter(|packet| packet.selector.is_tcp_segment())?;
        let header =
            packet.tcp_header(&frame).filter(|header| header[13] & ACK != 0 && header[13] & (SYN | RST) != 0)?;
        let (refused, sequence) = (header[13] & RST != 0, number(header, 8).wrapping_sub(1));
        let callee =
            callee(Endpoint { address: packet.source, family: packet.family, port: packet.source_port.into() })?;
        let handshake = Handshake::new(callee.gate, packet.selector.port(), sequence);
        // SAFETY: the value is copied at once, and its memory outlives the program's run.
        let began = unsafe { HANDSHAKES.get(handshake) }?.began;
        // Whoever takes it out counts it.
        HANDSHAKES.remove(handshake).ok()?;
        let gate = MAPS.gate(callee.gate as u32)?;
        let slow = MAPS.fine_now().0.wrapping_sub(began.0) >= callee.slow;
        Some(
            if refused {
                &gate.failed
            } else if slow {
                &gate.slow
            } else {
                &gate.ok
            }
            .add(1),
        )
    };
    count();
    TC_ACT_UNSPEC
}

#[inline(always)]
fn callee(endpoint: Endpoint) -> Option<Callee> {
    // SAFETY: the value is copied at once, and its memory outlives the program's run.
    unsafe { CALLEES.get(endpoint) }.copied()
}

#[inline(always)]
fn number(header: &[u8; 20], at: usize) -> u32 {
    u32::from_be_bytes([header[at], header[at + 1], header[at + 2], header[at + 3]])
}

/// This holds the context that the kernel passed to the program.
struct Buffer(*mut __sk_buff);

impl Buffer {
    #[inline(always)]
    fn interface(&self) -> u32 {
        // SAFETY: the context is the kernel's.
        unsafe { (*self.0).ifindex }
    }

    #[inline(always)]
    fn bounds(&self) -> (usize, usize) {
        // SAFETY: the context is the kernel's. Helpers move the data, so it is read afresh.
        unsafe {
            (
                (&raw const (*self.0).data).read_volatile() as usize,
                (&raw const (*self.0).data_end).read_volatile() as usize,
            )
        }
    }

    #[inline(always)]
    fn packet(&self) -> Option<Packet> {
        parse::plain(self).or_else(|| {
            let mut packet = Packet::blank();
            parse::any(self, &mut packet).ok().map(|()| packet)
        })
    }
}

impl Frame for Buffer {
    #[inline(always)]
    fn linear<T: Header>(&self, offset: usize) -> Option<&T> {
        // SAFETY: these are the bounds of the buffer, which does not move while `self` is borrowed.
        unsafe { buffers::linear(self.bounds(), offset) }
    }

    #[inline(always)]
    fn at<T: Header>(&self, offset: usize) -> Option<&T> {
        // SAFETY: the context is the kernel's, and the frame cannot change while `self` is borrowed.
        let copied =
            || unsafe { buffers::copied(offset, |at, to, size| bpf_skb_load_bytes(self.0.cast(), at, to, size)) };
        self.linear(offset).or_else(copied)
    }

    /// The payload of a socket buffer is nearly always in further pages, and nothing here reads it.
    #[inline(always)]
    fn has_linear(&self, length: usize) -> bool {
        length <= self.length()
    }

    #[inline(always)]
    fn length(&self) -> usize {
        // SAFETY: the context is the kernel's.
        unsafe { (*self.0).len as usize }
    }

    #[inline(always)]
    fn is_bare(&self) -> bool {
        is_bare(|| self.interface())
    }

    #[inline(always)]
    fn write<const N: usize>(&mut self, offset: usize, bytes: &[u8; N]) -> Option<()> {
        // SAFETY: the context is the kernel's, and the helper only reads the `N` bytes.
        (unsafe { bpf_skb_store_bytes(self.0, offset as u32, bytes.as_ptr().cast(), N as u32, 0) } == 0).then_some(())
    }

    #[inline(always)]
    fn truncate(&mut self, length: usize) -> Option<()> {
        // SAFETY: the context is the kernel's, and `&mut self` shows that no header is borrowed.
        (unsafe { bpf_skb_change_tail(self.0, length as u32, 0) } == 0).then_some(())
    }
}
