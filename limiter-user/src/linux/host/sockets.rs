//! The sockets of this network namespace.

use std::{collections::HashSet, io, net::SocketAddr};

use anyhow::{Context, Result};
use libc::NETLINK_SOCK_DIAG;
use netlink_packet_core::{NetlinkDeserializable, NetlinkHeader, NetlinkSerializable, Nla as _};
use netlink_packet_sock_diag::{
    SockDiagMessage,
    constants::{AF_INET, AF_INET6, IPPROTO_TCP, IPPROTO_UDP, SOCK_DESTROY, TCP_FIN_WAIT1, TCP_FIN_WAIT2},
    inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags, nlas::Nla},
};

use super::netlink::{Extent, exchange};

const OPEN: StateFlags =
    StateFlags::ESTABLISHED.union(StateFlags::CLOSE_WAIT).union(StateFlags::FIN_WAIT1).union(StateFlags::FIN_WAIT2);

fn each(protocol: u8, states: StateFlags, mut visit: impl FnMut(SocketAddr, SocketAddr, &InetResponse)) -> Result<()> {
    for (family, socket_id) in [(AF_INET, SocketId::new_v4()), (AF_INET6, SocketId::new_v6())] {
        let extensions = if protocol == IPPROTO_UDP { ExtensionFlags::SKMEMINFO } else { ExtensionFlags::empty() };
        let request = InetRequest { family, protocol, extensions, states: states.clone(), socket_id };
        let answered = exchange(NETLINK_SOCK_DIAG, SockDiagMessage::InetRequest(request), Extent::All, |answer| {
            if let SockDiagMessage::InetResponse(socket) = answer {
                let id = &socket.header.socket_id;
                let local = SocketAddr::new(id.source_address.to_canonical(), id.source_port);
                visit(local, SocketAddr::new(id.destination_address.to_canonical(), id.destination_port), &socket);
            }
        });
        let name = if protocol == IPPROTO_TCP { "tcp" } else { "udp" };
        answered.with_context(|| {
            format!("cannot list the {} sockets; the kernel needs its {name}_diag module", name.to_uppercase())
        })?;
    }
    Ok(())
}

#[derive(Clone, Copy, Debug)]
pub struct Listener {
    pub address: SocketAddr,
    /// Its accept queue has no room.
    pub is_full: bool,
    pub user: u32,
    pub inode: u32,
    pub cgroup: Option<u64>,
}

pub fn listeners() -> Result<Vec<Listener>> {
    const INET_DIAG_CGROUP_ID: u16 = 21;
    let cgroup = |attribute: &Nla| {
        let mut id = [0; 8];
        (attribute.kind() == INET_DIAG_CGROUP_ID && attribute.value_len() == id.len())
            .then(|| attribute.emit_value(&mut id))?;
        Some(u64::from_ne_bytes(id))
    };
    let mut all = Vec::new();
    each(IPPROTO_TCP, StateFlags::LISTEN, |address, _, InetResponse { header, nlas }| {
        // For a listener, the two queues are the backlog and its limit.
        let is_full = header.recv_queue > header.send_queue;
        all.push(Listener {
            address,
            is_full,
            user: header.uid,
            inode: header.inode,
            cgroup: nlas.iter().find_map(cgroup),
        });
    })?;
    Ok(all)
}

/// The local and the remote end of a socket.
pub type Ends = (SocketAddr, SocketAddr);

fn ends(protocol: u8, states: StateFlags) -> Result<Vec<Ends>> {
    let mut all = Vec::new();
    each(protocol, states, |local, remote, InetResponse { header, .. }| {
        // A socket that its program has closed has no inode.
        let is_closed = header.inode == 0 && matches!(header.state, TCP_FIN_WAIT1 | TCP_FIN_WAIT2);
        all.extend((!is_closed).then_some((local, remote)));
    })?;
    Ok(all)
}

/// Gives each TCP connection that is open in at least one direction.
pub fn connections() -> Result<Vec<Ends>> {
    ends(IPPROTO_TCP, OPEN)
}

/// Gives each TCP connection that this host has asked for, and that has had no answer.
pub fn attempts() -> Result<Vec<Ends>> {
    ends(IPPROTO_TCP, StateFlags::SYN_SENT)
}

/// Gives each UDP socket. One that is not connected has the remote port zero.
pub fn udp() -> Result<Vec<Ends>> {
    ends(IPPROTO_UDP, StateFlags::all())
}

/// A UDP socket that is not connected.
#[derive(Clone, Copy, Debug)]
pub struct Receiver {
    pub address: SocketAddr,
    pub inode: u32,
    /// The datagrams that it has had no room for. It wraps.
    pub drops: u32,
}

pub fn receivers() -> Result<Vec<Receiver>> {
    let mut all = Vec::new();
    each(IPPROTO_UDP, StateFlags::CLOSE, |address, _, InetResponse { header, nlas }| {
        let drops = nlas.iter().map(|fact| if let Nla::MemInfo(memory) = fact { memory.drops } else { 0 }).sum();
        all.push(Receiver { address, inode: header.inode, drops });
    })?;
    Ok(all)
}

/// A request for a socket, sent as `SOCK_DESTROY`.
struct Destroy(SockDiagMessage);

impl NetlinkSerializable for Destroy {
    fn message_type(&self) -> u16 {
        SOCK_DESTROY
    }

    fn buffer_len(&self) -> usize {
        self.0.buffer_len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        self.0.serialize(buffer);
    }
}

impl NetlinkDeserializable for Destroy {
    type Error = <SockDiagMessage as NetlinkDeserializable>::Error;

    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> Result<Self, Self::Error> {
        SockDiagMessage::deserialize(header, payload).map(Self)
    }
}

/// Resets these TCP connections. Their server's next read fails, as if the client had done so.
pub fn abort(chosen: &HashSet<Ends>) -> Result<()> {
    let mut requests = Vec::new();
    each(IPPROTO_TCP, OPEN, |local, remote, InetResponse { header, .. }| {
        let (family, socket_id, extensions) = (header.family, header.socket_id.clone(), ExtensionFlags::empty());
        let request = InetRequest { family, protocol: IPPROTO_TCP, extensions, states: OPEN, socket_id };
        requests.extend(chosen.contains(&(local, remote)).then_some(request));
    })?;
    requests.into_iter().try_for_each(|request| {
        match exchange(NETLINK_SOCK_DIAG, Destroy(SockDiagMessage::InetRequest(request)), Extent::None, drop) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome.context("cannot reset a connection; the kernel needs CONFIG_INET_DIAG_DESTROY"),
        }
    })
}
