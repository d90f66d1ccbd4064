//! Nexthop objects (`ip nexthop`). A route that uses one may give only its number.

use std::{io, net::IpAddr};

use libc::NETLINK_ROUTE;
use netlink_packet_core::{DecodeError, NetlinkDeserializable, NetlinkHeader, NetlinkSerializable, NlasIterator};

use super::netlink::{Extent, exchange};

const RTM_GETNEXTHOP: u16 = 106;
const NHA_GATEWAY: u16 = 6;
/// The size of `struct nhmsg`.
const HEADER: usize = 8;

/// A nexthop's gateway, if it has one. It is also the question, which has a blank header and nothing else.
struct Nexthop(Option<IpAddr>);

impl NetlinkSerializable for Nexthop {
    fn message_type(&self) -> u16 {
        RTM_GETNEXTHOP
    }

    fn buffer_len(&self) -> usize {
        HEADER
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer.fill(0);
    }
}

impl NetlinkDeserializable for Nexthop {
    type Error = DecodeError;

    fn deserialize(_: &NetlinkHeader, payload: &[u8]) -> Result<Self, DecodeError> {
        for attribute in NlasIterator::new(payload.get(HEADER..).unwrap_or_default()) {
            let attribute = attribute?;
            if attribute.kind() == NHA_GATEWAY {
                let v4 = <[u8; 4]>::try_from(attribute.value()).map(IpAddr::from);
                return Ok(Self(v4.or_else(|_| <[u8; 16]>::try_from(attribute.value()).map(IpAddr::from)).ok()));
            }
        }
        Ok(Self(None))
    }
}

pub fn gateways() -> io::Result<Vec<IpAddr>> {
    let mut found = Vec::new();
    exchange(NETLINK_ROUTE, Nexthop(None), Extent::All, |Nexthop(gateway)| found.extend(gateway)).map(|()| found)
}
