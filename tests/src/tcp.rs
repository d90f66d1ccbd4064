//! Real TCP sockets, with the control that the standard library does not give.

use std::{
    io::ErrorKind,
    net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, TcpStream},
    os::fd::{AsRawFd, OwnedFd},
    time::Duration,
};

use anyhow::{Result, ensure};
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
    net::{self, AddressFamily, SocketFlags, SocketType, sockopt},
};

use crate::{namespace::Namespace, process::wait_for};

/// No read or `accept` waits longer.
const TIMEOUT: Duration = Duration::from_secs(60);

fn socket(namespace: &Namespace, address: IpAddr) -> Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = namespace.enter(|| Ok(net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?))?;
    sockopt::set_socket_timeout(&socket, sockopt::Timeout::Recv, Some(TIMEOUT))?;
    Ok(socket)
}

/// Listens on every address, in both families.
pub fn listen(namespace: &Namespace, port: u16, backlog: i32) -> Result<TcpListener> {
    listen_on(namespace, port, backlog, "")
}

/// Does the same on one device, unless its name is empty.
pub fn listen_on(namespace: &Namespace, port: u16, backlog: i32, device: &str) -> Result<TcpListener> {
    let address = SocketAddr::from((Ipv6Addr::UNSPECIFIED, port));
    let socket = socket(namespace, address.ip())?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    let (name, length) = (device.as_ptr().cast(), device.len() as libc::socklen_t);
    // SAFETY: the kernel reads just the name's bytes.
    let bound = unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_BINDTODEVICE, name, length) };
    ensure!(bound == 0, "cannot bind to {device}");
    net::bind(&socket, &address)?;
    net::listen(&socket, backlog)?;
    Ok(socket.into())
}

/// A connection whose first SYN has been sent.
pub struct Attempt(TcpStream);

impl Attempt {
    pub fn start(namespace: &Namespace, from: Option<IpAddr>, to: impl Into<SocketAddr>) -> Result<Self> {
        let to = to.into();
        let stream = TcpStream::from(socket(namespace, to.ip())?);
        from.map(|from| net::bind(&stream, &SocketAddr::new(from, 0))).transpose()?;
        stream.set_nonblocking(true)?;
        match net::connect(&stream, &to) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(Self(stream)),
            Err(error) => Err(error.into()),
        }
    }

    /// The connection, if it is made within this time. No read on it waits longer either.
    pub fn within(self, limit: Duration) -> Result<Option<TcpStream>> {
        let mut waiting = [PollFd::new(&self.0, PollFlags::OUT)];
        let is_open = poll(&mut waiting, Some(&limit.try_into()?))? == 1 && self.0.peer_addr().is_ok();
        self.0.set_nonblocking(false)?;
        self.0.set_read_timeout(Some(limit))?;
        Ok(is_open.then_some(self.0))
    }

    /// The connection, or `None` after a reset. Silence is an error.
    pub fn finish(self) -> Result<Option<TcpStream>> {
        let connected = wait_for("an answer to a SYN", || match self.0.take_error()? {
            Some(error) if matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset) => {
                Ok(Some(false))
            }
            Some(error) => Err(error.into()),
            None => Ok(self.0.peer_addr().is_ok().then_some(true)),
        })?;
        self.0.set_nonblocking(false)?;
        Ok(connected.then_some(self.0))
    }
}

/// The connection, or `None` after a reset.
pub fn connect(namespace: &Namespace, to: impl Into<SocketAddr>) -> Result<Option<TcpStream>> {
    Attempt::start(namespace, None, to)?.finish()
}

/// Closes with a reset.
pub fn abort(stream: TcpStream) -> Result<()> {
    Ok(sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?)
}
