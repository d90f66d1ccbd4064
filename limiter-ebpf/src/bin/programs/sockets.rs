//! The kernel's TCP sockets and its SYN cookies.

use aya_ebpf::{
    bindings::bpf_sock,
    helpers::generated::{
        bpf_sk_release, bpf_skc_lookup_tcp, bpf_tcp_gen_syncookie, bpf_tcp_raw_check_syncookie_ipv4,
        bpf_tcp_raw_check_syncookie_ipv6, bpf_tcp_raw_gen_syncookie_ipv4, bpf_tcp_raw_gen_syncookie_ipv6,
    },
    macros::map,
    maps::PerCpuArray,
};
use limiter_ebpf::{
    abi::features::Features,
    algorithms::{
        bulkhead::Connection,
        tracker::{Endpoint, Namespace},
    },
    base::verifier::{bounded_index, opaque, reloaded, untracked},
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

/// It is no state of the kernel's: there is only a listener, and the segment has a valid cookie.
pub const COOKIE: u32 = 100;

/// The room for the options after a TCP header.
const OPTIONS: usize = 64;

/// The verifier lets a helper read a header of varying length only from a copy.
#[repr(C)]
struct SynHeaders {
    ip: [u64; 5],
    tcp: [u32; (20 + OPTIONS) / 4],
}

#[map]
static SYN_HEADERS: PerCpuArray<SynHeaders> = PerCpuArray::with_max_entries(1, 0);

/// Gives the endpoint at which a packet's socket would be.
#[inline(always)]
pub fn endpoint(packet: &Packet) -> Endpoint {
    let (address, port) = (packet.destination, packet.selector.port());
    MAPS.tracker().endpoint(address, port).unwrap_or(Endpoint { address, port, namespace: Namespace::OWN })
}

#[inline(always)]
pub fn connection(packet: &Packet, to: &Endpoint) -> Connection {
    Connection::new(packet.family, packet.source, to.address, [packet.source_port, to.port])
}

impl HookFrame {
    /// Lends the socket of a connection, or its listener, with its state. `tuple` points at a [`Connection`] whose last
    /// word is `last`.
    #[inline(always)]
    pub fn with_socket<R>(
        &self,
        (tuple, last): (*const u64, u64),
        Namespace(namespace): Namespace,
        read: impl FnOnce(*mut bpf_sock, u32) -> R,
    ) -> Option<R> {
        let size =
            if Connection::size(last) == Connection::V4_SIZE { Connection::V4_SIZE } else { Connection::V6_SIZE };
        // SAFETY: the helper only reads the tuple. The socket is read while it is held, and released once.
        unsafe {
            let socket = bpf_skc_lookup_tcp(self.0.cast(), tuple.cast_mut().cast(), size, namespace as u64, 0);
            if socket.is_null() {
                return None;
            }
            let result = read(socket, (&raw const (*socket).state).read_volatile());
            bpf_sk_release(socket.cast());
            Some(result)
        }
    }

    /// Says what the kernel has for a segment: the state of a socket, or [`COOKIE`].
    #[inline(always)]
    pub fn socket_state(&self, packet: &Packet) -> Option<u32> {
        let to = endpoint(packet);
        let Connection(tuple) = &connection(packet, &to);
        match self.with_socket((tuple.as_ptr(), tuple[4]), to.namespace, |_, state| state)? {
            LISTEN => {
                let header = packet.tcp_header(self).filter(|header| header.flags() & (SYN | ACK | RST) == ACK);
                Some(if header.is_some_and(|header| has_cookie(packet, tuple, header)) { COOKIE } else { LISTEN })
            }
            state => Some(state),
        }
    }

    /// Asks the kernel about a segment that the tracker does not know.
    #[inline(always)]
    pub fn state_by_socket(&self, packet: &Packet) -> Option<FlowState> {
        match self.socket_state(packet)? {
            LISTEN => None,
            COOKIE => {
                // The ingress hook takes the connection from here, if the segment is let in.
                let (key, acknowledged) =
                    (MAPS.tracker().key(Flow::by_ports(packet)), packet.tcp_header(self)?.acknowledged());
                MAPS.tracker().expect(&key, acknowledged, MAPS.flow_time());
                Some(FlowState::COMPLETING)
            }
            _ => Some(FlowState::ESTABLISHED),
        }
    }

    /// Has the kernel make the cookie for a SYN. It does so only for a listener whose queue of handshakes is full, and
    /// notes that it has, so that it will accept cookies for two minutes. Most of a flood then needs no listener.
    #[inline(always)]
    pub fn make_cookie(&self, packet: &Packet) -> Option<Challenge> {
        (packet.flags & (SYN | ACK | RST) == SYN && answer::is_answerable(self, packet)).then_some(())?;
        let (to, port) = (endpoint(packet), packet.selector.port());
        let has_endpoint = to.port != port || to.address != packet.destination;
        let most = MAPS.tracker().cookie_mss(packet.family, port, has_endpoint)?;
        let (Connection(tuple), copy) = (connection(packet, &to), SYN_HEADERS.get_ptr_mut(0)?);
        let is_flooded = untracked(MAPS.tracker().is_flooded(packet, MAPS.flow_time()).into()) != 0;
        // The kernel refuses a header that is too short, whatever length that gives here.
        let length = opaque(20 + bounded_index(packet.tcp_header(self)?.length().wrapping_sub(20), OPTIONS) as u64);
        // SAFETY: the copy is this CPU's, and has room for both headers. The socket is held while it is used.
        let made = unsafe {
            let (ip, segment) = (&raw mut (*copy).ip, &raw mut (*copy).tcp);
            (self.load(packet.transport.into(), segment.cast(), length as u32) == 0).then_some(())?;
            (*ip, (*segment)[0]) = (ip_header(packet, &tuple), ports(packet, &tuple));
            match packet.family {
                Family::V4 if is_flooded => bpf_tcp_raw_gen_syncookie_ipv4(ip.cast(), segment.cast(), length as u32),
                _ if is_flooded => bpf_tcp_raw_gen_syncookie_ipv6(ip.cast(), segment.cast(), length as u32),
                _ => self.with_socket((tuple.as_ptr(), tuple[4]), to.namespace, |listener, state| match state {
                    LISTEN => bpf_tcp_gen_syncookie(listener.cast(), ip.cast(), 40, segment.cast(), length as u32),
                    _ => -1,
                })?,
            }
        };
        (made >= 0).then_some(())?;
        if !is_flooded {
            MAPS.tracker().note_cookie(reloaded(packet), MAPS.flow_time());
        }
        Some(Challenge::cookie(made as u32, ((made >> 32) as u16).min(most)))
    }
}

/// Makes an IP header with the addresses of a connection. The helpers read only those, and the version.
#[inline(always)]
fn ip_header(packet: &Packet, tuple: &[u64; 5]) -> [u64; 5] {
    let header = match packet.family {
        Family::V4 => [0x45, tuple[0] << 32, tuple[0] >> 32, 0, 0],
        _ => [0x60, tuple[0], tuple[1], tuple[2], tuple[3]],
    };
    header.map(opaque)
}

/// Gives the start of a TCP header with the ports of a connection.
#[inline(always)]
fn ports(packet: &Packet, tuple: &[u64; 5]) -> u32 {
    (if packet.family == Family::V4 { opaque(tuple[1]) } else { opaque(tuple[4]) }) as u32
}

/// Under a SYN flood the kernel keeps nothing of a handshake, and knows its last segment by the number that it
/// acknowledges.
#[inline(always)]
fn has_cookie(packet: &Packet, tuple: &[u64; 5], header: TcpHeader) -> bool {
    let (ports, [sequence, acknowledged]) =
        (ports(packet, tuple), [header.sequence(), header.acknowledged()].map(u32::to_be));
    let mut segment = [ports, sequence, acknowledged, 0, 0].map(|word| opaque(word.into()) as u32);
    let (mut ip, segment) = (ip_header(packet, tuple), segment.as_mut_ptr().cast());
    // SAFETY: the helpers only read a TCP header and an IP header.
    let error = unsafe {
        match packet.family {
            Family::V4 => bpf_tcp_raw_check_syncookie_ipv4(ip.as_mut_ptr().cast(), segment),
            _ => bpf_tcp_raw_check_syncookie_ipv6(ip.as_mut_ptr().cast(), segment),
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
