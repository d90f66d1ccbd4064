//! The filters of a `clsact` qdisc.

use anyhow::{Context, Result};
use netlink_packet_route::{
    RouteNetlinkMessage,
    tc::{TcHandle, TcMessage},
};

use super::netlink::{Extent, ask};

/// Says whether one side of an interface has a filter of this priority and handle.
pub fn exists(interface: u32, egress: bool, priority: u16, handle: u32) -> Result<bool> {
    let mut question = TcMessage::with_index(interface.cast_signed());
    let minor = if egress { TcHandle::MIN_EGRESS } else { TcHandle::MIN_INGRESS };
    question.header.parent = TcHandle { minor, ..TcHandle::CLSACT };
    let mut found = false;
    let answered = ask(RouteNetlinkMessage::GetTrafficFilter(question), Extent::All, |answer| {
        if let RouteNetlinkMessage::NewTrafficFilter(TcMessage { header, .. }) = answer {
            found |= header.info >> 16 == u32::from(priority) && u32::from(header.handle) == handle;
        }
    });
    answered.map(|()| found).context("cannot list the traffic-control filters")
}
