//! The flows that netfilter tracks. They include those of containers, whose sockets are out of sight.

use std::{
    convert::Infallible,
    fs, io,
    net::{IpAddr, SocketAddr},
};

use libc::NETLINK_NETFILTER;
use netlink_packet_core::{NetlinkDeserializable, NetlinkHeader, NetlinkSerializable, NlasIterator};

use super::netlink::{Extent, exchange};

/// The size of `nfgenmsg`, which is all zeroes in a request for every family.
const HEADER: usize = 4;
const GET_CONNTRACK: u16 = 1 << 8 | 1;
/// The attribute that holds a flow's status. In a request it leaves out the flows that lack its bits.
const STATUS: u16 = 3;

/// The flows to list, by their bit in the status.
#[derive(Clone, Copy, Debug)]
pub enum Flows {
    Answered = 1 << 1,
    /// Their destination has been translated.
    Forwarded = 1 << 5,
    /// Of those, the ones that have got past their handshake.
    ForwardedAndAssured = 1 << 5 | 1 << 2,
}

/// A flow of TCP or UDP. Each direction has its source and its destination.
#[derive(Clone, Copy, Debug)]
pub struct Tracked {
    pub protocol: u8,
    pub original: [SocketAddr; 2],
    pub reply: [SocketAddr; 2],
    /// It is a TCP connection that is open in at least one direction.
    pub is_open: bool,
}

enum Message {
    Request(Flows),
    Answer(Option<Tracked>),
}

impl NetlinkSerializable for Message {
    fn message_type(&self) -> u16 {
        GET_CONNTRACK
    }

    fn buffer_len(&self) -> usize {
        HEADER + 8
    }

    fn serialize(&self, buffer: &mut [u8]) {
        let Self::Request(flows) = *self else { return };
        let attribute = [&8u16.to_ne_bytes()[..], &STATUS.to_ne_bytes(), &(flows as u32).to_be_bytes()].concat();
        buffer[..HEADER].fill(0);
        buffer[HEADER..].copy_from_slice(&attribute);
    }
}

impl NetlinkDeserializable for Message {
    type Error = Infallible;

    fn deserialize(_: &NetlinkHeader, payload: &[u8]) -> Result<Self, Infallible> {
        Ok(Self::Answer(payload.get(HEADER..).and_then(read)))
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
    let protocol = *attribute(bytes, &[1, 2, 1])?.first()?;
    // These states are ESTABLISHED, FIN_WAIT and CLOSE_WAIT.
    let is_open = matches!(attribute(bytes, &[4, 1, 1]), Some([3..=5]));
    Some(Tracked { protocol, is_open, original: [end(1, 0)?, end(1, 1)?], reply: [end(2, 0)?, end(2, 1)?] })
}

pub fn each(flows: Flows, visit: impl FnMut(Tracked)) -> io::Result<()> {
    list(flows, Extent::All, visit)
}

/// Visits a thousand or so, which are in the order of a secret hash.
pub fn sample(flows: Flows, visit: impl FnMut(Tracked)) -> io::Result<()> {
    list(flows, Extent::Sample, visit)
}

fn list(flows: Flows, extent: Extent, mut visit: impl FnMut(Tracked)) -> io::Result<()> {
    // To ask would load the modules on a host that has no use for them.
    if !fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count").is_ok_and(|count| count.trim() != "0") {
        return Ok(());
    }
    exchange(NETLINK_NETFILTER, Message::Request(flows), extent, |answer| {
        if let Message::Answer(Some(flow)) = answer {
            visit(flow);
        }
    })
}
