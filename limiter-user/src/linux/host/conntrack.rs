//! The flows that netfilter tracks. They include those of containers, whose sockets are out of sight.

use std::{
    convert::Infallible,
    fs, io,
    net::{IpAddr, SocketAddr},
};

use netlink_packet_core::{NetlinkDeserializable, NetlinkHeader, NetlinkSerializable, NlasIterator};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::netlink::{Extent, exchange};

/// The size of `nfgenmsg`, which is all zeroes in a request for every family.
const HEADER: usize = 4;
const GET_CONNTRACK: u16 = 1 << 8 | 1;
const SEEN_REPLY: u32 = 2;

/// A flow of TCP or UDP that has had an answer. Each direction has its source and its destination.
#[derive(Clone, Copy, Debug)]
pub struct Tracked {
    pub protocol: u8,
    pub original: [SocketAddr; 2],
    pub reply: [SocketAddr; 2],
}

struct Message(Option<Tracked>);

impl NetlinkSerializable for Message {
    fn message_type(&self) -> u16 {
        GET_CONNTRACK
    }

    fn buffer_len(&self) -> usize {
        HEADER
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer.fill(0);
    }
}

impl NetlinkDeserializable for Message {
    type Error = Infallible;

    fn deserialize(_: &NetlinkHeader, payload: &[u8]) -> Result<Self, Infallible> {
        Ok(Self(payload.get(HEADER..).and_then(read)))
    }
}

/// Gives the value of an attribute that is nested along this path.
fn attribute<'a>(bytes: &'a [u8], path: &[u16]) -> Option<&'a [u8]> {
    path.iter().try_fold(bytes, |bytes, &kind| {
        let found = NlasIterator::new(bytes).map_while(Result::ok).find(|attribute| attribute.kind() == kind)?;
        let length = found.length().into();
        found.into_inner().get(4..length)
    })
}

/// The numbers are those of `nfnetlink_conntrack.h`.
fn read(bytes: &[u8]) -> Option<Tracked> {
    let end = |tuple, side: u16| {
        let v4 = attribute(bytes, &[tuple, 1, 1 + side])
            .and_then(|octets| <[u8; 4]>::try_from(octets).ok().map(IpAddr::from));
        let v6 = || <[u8; 16]>::try_from(attribute(bytes, &[tuple, 1, 3 + side])?).ok().map(IpAddr::from);
        let port = u16::from_be_bytes(*attribute(bytes, &[tuple, 2, 2 + side])?.first_chunk()?);
        Some(SocketAddr::new(v4.or_else(v6)?, port))
    };
    (u32::from_be_bytes(*attribute(bytes, &[3])?.first_chunk()?) & SEEN_REPLY != 0).then_some(())?;
    let protocol = *attribute(bytes, &[1, 2, 1])?.first()?;
    Some(Tracked { protocol, original: [end(1, 0)?, end(1, 1)?], reply: [end(2, 0)?, end(2, 1)?] })
}

pub fn each(mut visit: impl FnMut(Tracked)) -> io::Result<()> {
    // To ask would load the modules on a host that has no use for them.
    if !fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count").is_ok_and(|count| count.trim() != "0") {
        return Ok(());
    }
    exchange(NETLINK_NETFILTER, Message(None), Extent::All, |Message(flow)| flow.into_iter().for_each(&mut visit))
}
