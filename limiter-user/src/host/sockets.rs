//! The TCP sockets of this network namespace.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use netlink_packet_sock_diag::{
    SockDiagMessage,
    constants::{AF_INET, AF_INET6, IPPROTO_TCP},
    inet::{ExtensionFlags, InetRequest, InetResponseHeader, SocketId, StateFlags},
};
use netlink_sys::protocols::NETLINK_SOCK_DIAG;

use super::netlink::{Extent, exchange};

fn each(states: StateFlags, mut visit: impl FnMut(SocketAddr, SocketAddr, &InetResponseHeader)) -> Result<()> {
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
                visit(
                    local,
                    SocketAddr::new(id.destination_address.to_canonical(), id.destination_port),
                    &socket.header,
                );
            }
        });
        answered.context("cannot list the TCP sockets; the kernel needs its tcp_diag module")?;
    }
    Ok(())
}

/// The addresses of the listeners whose accept queues have no room.
pub fn full_listeners() -> Result<Vec<SocketAddr>> {
    let mut full = Vec::new();
    // For a listener, the two queues are the backlog and its limit.
    each(StateFlags::LISTEN, |local, _, socket| full.extend((socket.recv_queue > socket.send_queue).then_some(local)))?;
    Ok(full)
}

/// The local and remote ends of each connection that the local side has not closed.
pub fn connections() -> Result<Vec<(SocketAddr, SocketAddr)>> {
    let mut all = Vec::new();
    each(StateFlags::ESTABLISHED | StateFlags::CLOSE_WAIT, |local, remote, _| all.push((local, remote)))?;
    Ok(all)
}
