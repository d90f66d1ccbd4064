//! Questions to the kernel's netlink sockets.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_REQUEST, NetlinkDeserializable, NetlinkMessage, NetlinkPayload, NetlinkSerializable,
};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    One,
    All,
}

pub fn ask(question: RouteNetlinkMessage, extent: Extent, each: impl FnMut(RouteNetlinkMessage)) -> io::Result<()> {
    exchange(NETLINK_ROUTE, question, extent, each)
}

/// Sends `question`, and calls `each` with every answer.
pub fn exchange<M>(protocol: isize, question: M, extent: Extent, mut each: impl FnMut(M)) -> io::Result<()>
where
    M: NetlinkSerializable + NetlinkDeserializable,
{
    let mut request = NetlinkMessage::new(Default::default(), NetlinkPayload::InnerMessage(question));
    request.header.flags = NLM_F_REQUEST | if extent == Extent::All { NLM_F_DUMP } else { 0 };
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    let socket = Socket::new(protocol)?;
    socket.send_to(&bytes, &SocketAddr::new(0, 0), 0)?;
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        let mut rest = datagram.as_slice();
        while !rest.is_empty() {
            let answer = NetlinkMessage::deserialize(rest).map_err(io::Error::other)?;
            rest = rest.get((answer.header.length as usize).next_multiple_of(4)..).unwrap_or_default();
            match answer.payload {
                NetlinkPayload::InnerMessage(message) => each(message),
                NetlinkPayload::Error(error) => return Err(error.to_io()),
                _ => return Ok(()),
            }
        }
        if extent == Extent::One {
            return Ok(());
        }
    }
}

/// A socket that becomes readable when an interface, an address or a route changes.
pub fn changes() -> io::Result<OwnedFd> {
    let groups = libc::RTMGRP_LINK
        | libc::RTMGRP_IPV4_IFADDR
        | libc::RTMGRP_IPV6_IFADDR
        | libc::RTMGRP_IPV4_ROUTE
        | libc::RTMGRP_IPV6_ROUTE;
    let mut socket = Socket::new(NETLINK_ROUTE)?;
    socket.bind(&SocketAddr::new(0, groups as u32))?;
    socket.set_non_blocking(true)?;
    socket.set_no_enobufs(true)?;
    socket.as_fd().try_clone_to_owned()
}
