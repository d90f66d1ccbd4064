//! A network interface, as the kernel describes it.

use std::{fmt, net::IpAddr};

use anyhow::{Context, Result, bail};
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage,
    address::{AddressAttribute, AddressMessage, AddressScope},
    link::{LinkAttribute, LinkInfo, LinkLayerType, LinkMessage, LinkXdp},
    route::{RouteAttribute, RouteMessage},
};

use super::netlink::{Extent, ask};
use crate::text::quoted;

/// Where an XDP program runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// In the driver.
    Native,
    /// Later, once the kernel has made a socket buffer of the packet.
    Generic,
}

impl fmt::Display for Mode {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(if *self == Self::Native { "native" } else { "generic" })
    }
}

/// What comes before the IP header of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Ethernet,
    Bare,
    Other(LinkLayerType),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub index: u32,
    pub framing: Framing,
    pub mtu: u32,
    /// For a virtual device: `veth`, `bridge`, `tun` and so on.
    pub kind: Option<String>,
    /// The id of the XDP program that it runs.
    pub program: Option<(Mode, u32)>,
}

impl Interface {
    /// Every interface of this network namespace.
    pub fn all() -> Result<Vec<Self>> {
        Self::query(LinkMessage::default(), Extent::All)
    }

    pub fn by_index(index: u32) -> Result<Option<Self>> {
        let mut question = LinkMessage::default();
        question.header.index = index;
        Ok(Self::query(question, Extent::One)?.pop())
    }

    pub fn by_name(name: &str) -> Result<Option<Self>> {
        if name.len() >= libc::IFNAMSIZ {
            return Ok(None);
        }
        let mut question = LinkMessage::default();
        question.attributes.push(LinkAttribute::IfName(name.into()));
        Ok(Self::query(question, Extent::One)?.pop())
    }

    /// Like [`Self::by_name`], with an error that lists the names there are.
    pub fn require(name: &str) -> Result<Self> {
        let Some(interface) = Self::by_name(name)? else {
            let names: Vec<_> = Self::all()?.into_iter().take(20).map(|interface| interface.name).collect();
            bail!(
                "there is no interface named {}\n  fix: name one of {} (see `ip link`)",
                quoted(name),
                names.join(", ")
            );
        };
        Ok(interface)
    }

    /// The one that the route to `address` leaves by.
    pub fn towards(address: IpAddr) -> Result<Option<Self>> {
        let mut question = RouteMessage::default();
        (question.header.address_family, question.header.destination_prefix_length) =
            if address.is_ipv4() { (AddressFamily::Inet, 32) } else { (AddressFamily::Inet6, 128) };
        question.attributes.push(RouteAttribute::Destination(address.into()));
        let mut exit = None;
        // An error says that there is no route for now.
        _ = ask(RouteNetlinkMessage::GetRoute(question), Extent::One, |answer| {
            if let RouteNetlinkMessage::NewRoute(route) = answer {
                exit = route
                    .attributes
                    .iter()
                    .find_map(|fact| if let RouteAttribute::Oif(index) = fact { Some(*index) } else { None });
            }
        });
        exit.map_or(Ok(None), Self::by_index)
    }

    pub fn is_loopback(&self) -> bool {
        self.index == 1
    }

    fn query(question: LinkMessage, extent: Extent) -> Result<Vec<Self>> {
        let mut found = Vec::new();
        let answered = ask(RouteNetlinkMessage::GetLink(question), extent, |answer| {
            if let RouteNetlinkMessage::NewLink(link) = answer {
                found.push(Self::from(link));
            }
        });
        match answered {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(found),
            other => other.map(|()| found).context("cannot ask the kernel about its interfaces"),
        }
    }
}

/// The addresses of these interfaces, but for those that are good only on their link.
pub fn addresses(interfaces: &[Interface]) -> Result<Vec<IpAddr>> {
    let mut found = Vec::new();
    let answered = ask(RouteNetlinkMessage::GetAddress(AddressMessage::default()), Extent::All, |answer| {
        if let RouteNetlinkMessage::NewAddress(message) = answer
            && message.header.scope != AddressScope::Link
            && interfaces.iter().any(|interface| interface.index == message.header.index)
        {
            // On a point-to-point link `Address` is the peer's, and `Local` follows it.
            found.extend(message.attributes.iter().rev().find_map(|attribute| match attribute {
                AddressAttribute::Local(address) | AddressAttribute::Address(address) => Some(*address),
                _ => None,
            }));
        }
    });
    answered.map(|()| found).context("cannot ask the kernel about its addresses")
}

impl From<LinkMessage> for Interface {
    fn from(link: LinkMessage) -> Self {
        let framing = match link.header.link_layer_type {
            LinkLayerType::Ether | LinkLayerType::Loopback => Framing::Ethernet,
            LinkLayerType::None | LinkLayerType::Ppp | LinkLayerType::Rawip => Framing::Bare,
            other => Framing::Other(other),
        };
        let mut interface =
            Self { name: String::new(), index: link.header.index, framing, mtu: 0, kind: None, program: None };
        for attribute in link.attributes {
            match attribute {
                LinkAttribute::IfName(name) => interface.name = name,
                LinkAttribute::Mtu(mtu) => interface.mtu = mtu,
                LinkAttribute::LinkInfo(facts) => {
                    interface.kind = facts.iter().find_map(|fact| match fact {
                        LinkInfo::Kind(kind) => Some(kind.to_string()),
                        _ => None,
                    });
                }
                LinkAttribute::Xdp(facts) => {
                    interface.program = facts.iter().find_map(|fact| match *fact {
                        LinkXdp::DrvProgId(id) => Some((Mode::Native, id)),
                        LinkXdp::SkbProgId(id) => Some((Mode::Generic, id)),
                        _ => None,
                    });
                }
                _ => {}
            }
        }
        interface
    }
}
