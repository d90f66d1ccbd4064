//! The kernel's TCP sockets and its SYN cookies.

use aya_ebpf::{
    bindings::bpf_sock,
    helpers::generated::{
        bpf_sk_release, bpf_skc_lookup_tcp, bpf_tcp_gen_syncookie, bpf_tcp_raw_check_syncookie_ipv4,
        bpf_tcp_raw_check_syncookie_ipv6,
    },
    macros::map,
    maps::PerCpuArray,
};
use limiter_ebpf::{
    abi::features::Features,
    algorithms::bulkhead::Connection,
    base::verifier::{bounded_index, opaque, reloaded},
    env::Env,
    net::{
        address::Family,
        answer::{self, Challenge},
        flow::Flow,
        packet::{ACK, FlowState, Packet, RST, SYN, TcpHeader},
    },
};

use crate::{
    frame::{HookFrame, RawContext},
    maps::MAPS,
    subprograms::when,
};

/// The kernel's states of a TCP socket. A connection by Fast Open starts in `SYN_RECEIVED`, and any other as a request.
pub const ESTABLISHED: u32 = 1;
pub const SYN_RECEIVED: u32 = 3;
pub const FIN_WAIT_1: u32 = 4;
pub const FIN_WAIT_2: u32 = 5;
pub const CLOSE_WAIT: u32 = 8;
pub const LISTEN: u32 = 10;
pub const REQUEST: u32 = 12;

/// The room for an IP header, and for the options after a TCP header.
const IP: usize = 40;
const OPTIONS: usize = 64;

/// The verifier lets a helper read a header of varying length only from a copy.
#[map]
static SYN_HEADERS: PerCpuArray<[u8; IP + 20 + OPTIONS]> = PerCpuArray::with_max_entries(1, 0);

#[inline(always)]
pub fn connection(packet: &Packet) -> Connection {
    Connection::new(packet.family, packet.source, packet.destination, [packet.source_port, packet.selector.port()])
}

impl HookFrame {
    /// Lends the socket of a connection, or its listener, with its state. `tuple` points at a [`Connection`] whose last
    /// word is `last`.
    #[inline(always)]
    pub fn with_socket<R>(
        &self,
        tuple: *const u64,
        last: u64,
        read: impl FnOnce(*mut bpf_sock, u32) -> R,
    ) -> Option<R> {
        const THIS_NAMESPACE: u64 = u64::MAX;
        let size =
            if Connection::size(last) == Connection::V4_SIZE { Connection::V4_SIZE } else { Connection::V6_SIZE };
        // SAFETY: the helper only reads the tuple. The socket is read while it is held, and released once.
        unsafe {
            let socket = bpf_skc_lookup_tcp(self.0.cast(), tuple.cast_mut().cast(), size, THIS_NAMESPACE, 0);
            if socket.is_null() {
                return None;
            }
            let result = read(socket, (&raw const (*socket).state).read_volatile());
            bpf_sk_release(socket.cast());
            Some(result)
        }
    }

    #[inline(always)]
    pub fn socket_state(&self, Connection(tuple): &Connection) -> Option<u32> {
        self.with_socket(tuple.as_ptr(), tuple[4], |_, state| state)
    }

    /// Asks the kernel about a segment that the tracker does not know.
    #[inline(always)]
    pub fn state_by_socket(&self, packet: &Packet) -> Option<FlowState> {
        let connection = connection(packet);
        if self.socket_state(&connection)? != LISTEN {
            return Some(FlowState::ESTABLISHED);
        }
        let header = packet.tcp_header(self).filter(|header| header.flags() & (SYN | ACK | RST) == ACK)?;
        let acknowledged = header.acknowledged();
        has_cookie(packet, &connection, header).then_some(())?;
        // The ingress hook takes the connection from here, if the segment is let in.
        MAPS.tracker().expect(&MAPS.tracker().key(Flow::by_ports(packet)), acknowledged, MAPS.flow_time());
        Some(FlowState::COMPLETING)
    }

    /// Has the kernel make the cookie for a SYN. It does so only for a listener whose queue of handshakes is full, and
    /// notes that it has, so that it will accept the cookie.
    #[inline(always)]
    pub fn make_cookie(&self, packet: &Packet) -> Option<Challenge> {
        let most = MAPS.tracker().cookie_mss(packet.family, packet.selector.port())?;
        (packet.flags & (SYN | ACK | RST) == SYN && answer::is_answerable(self, packet)).then_some(())?;
        // The kernel refuses a header that is too short, whatever length that gives here.
        let length = opaque(20 + bounded_index(packet.tcp_header(self)?.length().wrapping_sub(20), OPTIONS) as u64);
        let copy = SYN_HEADERS.get_ptr_mut(0)?.cast::<u8>();
        let (Connection(tuple), segment) = (connection(packet), copy.wrapping_add(IP));
        // SAFETY: the copy is this CPU's, and has room for both headers. The socket is held.
        let made = self.with_socket(tuple.as_ptr(), tuple[4], |listener, state| unsafe {
            let is_copied = state == LISTEN
                && self.load(packet.network.into(), copy.cast(), IP as u32) == 0
                && self.load(packet.transport.into(), segment.cast(), length as u32) == 0;
            if is_copied {
                bpf_tcp_gen_syncookie(listener.cast(), copy.cast(), IP as u32, segment.cast(), length as u32)
            } else {
                -1
            }
        });
        let made = made.filter(|&made| made >= 0)?;
        MAPS.tracker().forget(&MAPS.tracker().key(Flow::by_ports(packet)), MAPS.flow_time());
        Some(Challenge::cookie(made as u32, ((made >> 32) as u16).min(most)))
    }
}

/// Under a SYN flood the kernel keeps nothing of a handshake, and knows its last segment by the number that it
/// acknowledges.
#[inline(always)]
pub fn has_cookie(packet: &Packet, Connection(tuple): &Connection, TcpHeader(segment): TcpHeader) -> bool {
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

/// Gives the [`FlowState`] of a packet that is no reply and no SYN.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn limiter_state(context: *mut RawContext, packet: *const Packet) -> u32 {
    let frame = HookFrame(context);
    let state = |packet| match MAPS.tracker().state(&frame, packet, MAPS.flow_time()) {
        FlowState::INVALID if packet.selector.is_tcp() => frame.state_by_socket(reloaded(packet)),
        state => Some(state),
    };
    when(Features::STATE.union(Features::SAMPLING), packet).and_then(state).unwrap_or(FlowState::INVALID).0.into()
}
