//! Sending packets, and counting those that arrive.

use std::{
    fs::{File, OpenOptions},
    io::{self, Write},
    net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket},
    os::fd::{AsRawFd, OwnedFd},
    time::Duration,
};

use anyhow::{Context, Result};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt::set_socket_recv_buffer_size_force};

use crate::{
    namespace::Namespace,
    packet::{SERVER_V4, SERVER_V6},
    process::wait_for,
};

/// A UDP socket that sends to one port of the server.
pub struct Sender {
    socket: UdpSocket,
    to: SocketAddr,
}

impl Sender {
    pub fn new(namespace: &Namespace, from: impl Into<IpAddr>, port: u16) -> Result<Self> {
        let from = from.into();
        let server: IpAddr = if from.is_ipv4() { SERVER_V4.into() } else { SERVER_V6.into() };
        Ok(Self { socket: namespace.udp(from, 0)?, to: (server, port).into() })
    }

    pub fn send(&self, datagrams: u64, length: usize) -> Result<()> {
        let payload = vec![0; length];
        (0..datagrams).try_for_each(|_| self.socket.send_to(&payload, self.to).map(drop))?;
        Ok(())
    }
}

/// A UDP socket, for both families, with room for all that a test sends.
pub struct Sink(UdpSocket);

impl Sink {
    /// A veth delivers a packet before the send returns, unless the kernel defers it under load.
    const QUIET: Duration = Duration::from_millis(100);

    pub fn new(namespace: &Namespace, port: u16) -> Result<Self> {
        let socket = namespace.udp(Ipv6Addr::UNSPECIFIED, port)?;
        set_socket_recv_buffer_size_force(&socket, 64 << 20)?;
        socket.set_read_timeout(Some(Self::QUIET))?;
        Ok(Self(socket))
    }

    /// The source and length of the next datagram, unless things have gone quiet.
    pub fn receive(&self) -> Result<Option<(IpAddr, usize)>> {
        match self.0.recv_from(&mut [0; 16384]) {
            Ok((length, from)) => Ok(Some((from.ip().to_canonical(), length))),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => self.receive(),
            Err(error) => Err(error.into()),
        }
    }

    /// As `receive`, but without waiting.
    pub fn try_receive(&self) -> Result<Option<(IpAddr, usize)>> {
        self.0.set_nonblocking(true)?;
        let datagram = self.receive();
        self.0.set_nonblocking(false)?;
        datagram
    }

    /// The number of datagrams that have arrived since the last look.
    pub fn count(&self) -> Result<u64> {
        let mut count = 0;
        while self.receive()?.is_some() {
            count += 1;
        }
        Ok(count)
    }
}

/// Puts built frames on a link, byte for byte.
pub struct Wire(File);

impl Wire {
    /// The frames leave by `device`, and so arrive at its peer.
    pub fn out_of(namespace: &Namespace, device: &str) -> Result<Self> {
        let socket: OwnedFd =
            namespace.enter(|| Ok(socket_with(AddressFamily::PACKET, SocketType::RAW, SocketFlags::CLOEXEC, None)?))?;
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_ifindex: namespace.index_of(device)?.cast_signed(),
            // No protocol: the socket receives nothing.
            sll_protocol: 0,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        let length = size_of_val(&address) as libc::socklen_t;
        // SAFETY: the pointer and the length describe `address`, which outlives the call.
        check(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), length) })?;
        Ok(Self(socket.into()))
    }

    /// Makes a tun device, which lasts as long as the wire. Packets with no Ethernet header arrive
    /// on it.
    pub fn tun(namespace: &Namespace, device: &str) -> Result<Self> {
        let file = namespace.enter(|| {
            let file = OpenOptions::new().read(true).write(true).open("/dev/net/tun");
            file.context("cannot open /dev/net/tun")
        })?;
        // SAFETY: an `ifreq` is integers and raw pointers, for which zero is valid.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(device.bytes()) {
            *to = from as libc::c_char;
        }
        request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as libc::c_short;
        // SAFETY: TUNSETIFF takes a pointer to an `ifreq`, and `request` outlives the call.
        check(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
        namespace.ip(&format!("link set {device} up"))?;
        Ok(Self(file))
    }

    pub fn send(&self, frame: &[u8], times: u64) -> Result<()> {
        for _ in 0..times {
            // A veth whose ring is full says so, and has not taken the frame.
            wait_for("room on the link", || match (&self.0).write(frame) {
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => Ok(None),
                written => Ok(Some(written?)),
            })?;
        }
        Ok(())
    }
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
