//! Questions to the kernel's netlink sockets.

use std::{
    io,
    ops::ControlFlow,
    os::fd::{AsFd, OwnedFd},
};

use libc::NETLINK_ROUTE;
use netlink_packet_core::{
    DefaultNla, Emitable, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REQUEST, NetlinkDeserializable, NetlinkMessage,
    NetlinkPayload, NetlinkSerializable,
};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_sys::{Socket, SocketAddr};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    One,
    All,
    /// All that the attributes of the question choose.
    Chosen,
    /// The first thousand or so of all.
    Sample,
    /// The kernel says only whether it has obeyed.
    None,
    /// The same, for something that it is to make or change.
    Create,
}

pub fn ask(question: RouteNetlinkMessage, extent: Extent, each: impl FnMut(RouteNetlinkMessage)) -> io::Result<()> {
    exchange(NETLINK_ROUTE, question, extent, each)
}

/// Makes an attribute of these bytes.
pub fn attribute<T: bytemuck::NoUninit>(kind: u16, values: &[T]) -> DefaultNla {
    DefaultNla::new(kind, bytemuck::cast_slice(values).to_vec())
}

pub fn nested(kind: u16, inner: &[DefaultNla]) -> DefaultNla {
    let mut bytes = vec![0; inner.buffer_len()];
    inner.emit(&mut bytes);
    DefaultNla::new(kind, bytes)
}

/// Sends `question`, and calls `each` with every answer.
pub fn exchange<M>(protocol: i32, question: M, extent: Extent, mut each: impl FnMut(M)) -> io::Result<()>
where
    M: NetlinkSerializable + NetlinkDeserializable,
{
    let mut request = NetlinkMessage::new(Default::default(), NetlinkPayload::InnerMessage(question));
    request.header.flags = NLM_F_REQUEST
        | match extent {
            Extent::One => 0,
            Extent::All | Extent::Chosen | Extent::Sample => NLM_F_DUMP,
            Extent::None => NLM_F_ACK,
            Extent::Create => NLM_F_ACK | NLM_F_CREATE,
        };
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    let socket = Socket::new(protocol)?;
    // Only then does the kernel heed the attributes of a dump.
    socket.set_netlink_strict_chk(extent == Extent::Chosen)?;
    socket.send_to(&bytes, &SocketAddr::new(0, 0), 0)?;
    let datagrams = match extent {
        Extent::All | Extent::Chosen => usize::MAX,
        Extent::Sample => 64,
        _ => 1,
    };
    for _ in 0..datagrams {
        if read_answers(&socket.recv_from_full()?.0, &mut each)?.is_break() {
            break;
        }
    }
    Ok(())
}

/// Calls `each` with the answers in a datagram, and says whether more may follow.
fn read_answers<M: NetlinkDeserializable>(mut rest: &[u8], each: &mut impl FnMut(M)) -> io::Result<ControlFlow<()>> {
    while !rest.is_empty() {
        let answer = NetlinkMessage::deserialize(rest).map_err(io::Error::other)?;
        rest = rest.get((answer.header.length as usize).next_multiple_of(4)..).unwrap_or_default();
        match answer.payload {
            NetlinkPayload::InnerMessage(message) => each(message),
            NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
            // A dump that fails, even before its first answer, says so only in the message that ends it.
            NetlinkPayload::Done(done) if done.code < 0 => return Err(io::Error::from_raw_os_error(-done.code)),
            _ => return Ok(ControlFlow::Break(())),
        }
    }
    Ok(ControlFlow::Continue(()))
}

/// Opens a socket that becomes readable when an interface, an address, a route or a nexthop changes.
pub fn changes() -> io::Result<OwnedFd> {
    let groups = libc::RTMGRP_LINK
        | libc::RTMGRP_IPV4_IFADDR
        | libc::RTMGRP_IPV6_IFADDR
        | libc::RTMGRP_IPV4_ROUTE
        | libc::RTMGRP_IPV6_ROUTE
        | 1 << (libc::RTNLGRP_NEXTHOP - 1);
    let socket = Socket::new(NETLINK_ROUTE)?;
    socket.bind(&SocketAddr::new(0, groups as u32))?;
    socket.set_nonblocking(true)?;
    socket.set_no_enobufs(true)?;
    socket.as_fd().try_clone_to_owned()
}

#[cfg(test)]
mod tests {
    use netlink_packet_sock_diag::{
        SockDiagMessage,
        inet::{ExtensionFlags, InetRequest, SocketId, StateFlags},
    };

    use super::*;

    #[test]
    fn a_dump_that_ends_in_an_error_is_an_error() {
        // No kernel can list the sockets of this protocol, which is how one without tcp_diag treats TCP.
        let request = InetRequest {
            family: libc::AF_INET as u8,
            protocol: 253,
            extensions: ExtensionFlags::empty(),
            states: StateFlags::all(),
            socket_id: SocketId::new_v4(),
        };
        let protocol = libc::NETLINK_SOCK_DIAG;
        let answered = exchange(protocol, SockDiagMessage::InetRequest(request), Extent::All, drop);
        assert_eq!(answered.unwrap_err().kind(), io::ErrorKind::NotFound);
    }
}
