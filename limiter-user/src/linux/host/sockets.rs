//! The TCP sockets of this network namespace.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use netlink_packet_core::Nla as _;
use netlink_packet_sock_diag::{
    SockDiagMessage,
    constants::{AF_INET, AF_INET6, IPPROTO_TCP},
    inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags, nlas::Nla},
};
use netlink_sys::protocols::NETLINK_SOCK_DIAG;

use super::netlink::{Extent, exchange};

fn each(states: StateFlags, mut visit: impl FnMut(SocketAddr, SocketAddr, &InetResponse)) -> Result<()> {
    for (family, socket_id) in [(AF_INET, SocketId::new_v4()), (AF_INET6, SocketId::new_v6())] {
        let request = InetRequest {
            family,
            protocol: IPPROTO_TCP,
            extensions: ExtensionFlags::empty(),
            states: states.clone(),
            socket_id,
        };
        let answered = exchange(NETLINK_SOCK_DIAG, SockDiagMessage::InetRequest(request), Extent::All, |answer| {
            if let SockDiagMessage::InetResponse(socket) = answer {
                let id = &socket.header.socket_id;
                let local = SocketAddr::new(id.source_address.to_canonical(), id.source_port);
                visit(local, SocketAddr::new(id.destination_address.to_canonical(), id.destination_port), &socket);
            }
        });
        answered.context("cannot list the TCP sockets; the kernel needs its tcp_diag module")?;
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
    each(StateFlags::LISTEN, |address, _, InetResponse { header, nlas }| {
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

/// Gives the local and remote ends of each connection that the local side has not closed.
pub fn connections() -> Result<Vec<(SocketAddr, SocketAddr)>> {
    let mut all = Vec::new();
    each(StateFlags::ESTABLISHED | StateFlags::CLOSE_WAIT, |local, remote, _| all.push((local, remote)))?;
    Ok(all)
}
