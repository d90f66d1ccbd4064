//! A network interface, as the kernel describes it.

use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage,
    address::{AddressAttribute, AddressMessage, AddressScope},
    link::{InfoBridge, InfoData, InfoKind, LinkAttribute, LinkInfo, LinkLayerType, LinkMessage, LinkXdp},
    route::{RouteAttribute, RouteMessage},
};

use super::netlink::{Extent, ask};
use crate::types::{error::Hinted, text::quoted};

/// Where the pipeline runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Mode {
    /// As XDP, in the driver.
    Native,
    /// As XDP, once the kernel has made a socket buffer of the packet.
    Generic,
    /// At the traffic-control hook, after any XDP program and after GRO.
    Tc,
}

/// What comes before the IP header of a frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Framing {
    #[default]
    Ethernet,
    Bare,
    Other(LinkLayerType),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub index: u32,
    pub framing: Framing,
    pub mtu: u32,
    /// The kind of a virtual device: `veth`, `bridge`, `tun` and so on.
    pub kind: Option<String>,
    /// The device that a VLAN or the like sits on, and the bridge or bond that this is a port of.
    pub lower: Option<u32>,
    pub controller: Option<u32>,
    /// It is a VLAN device, or a bridge that tells VLANs apart.
    pub uses_vlans: bool,
    /// The id of the XDP program that it runs.
    pub program: Option<(Mode, u32)>,
}

impl Interface {
    /// Gives every interface of this network namespace.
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

    /// Works like [`Self::by_name`], with an error that lists the names there are.
    pub fn require(name: &str) -> Result<Self> {
        let Some(interface) = Self::by_name(name)? else {
            let names = Self::names()?;
            bail!(
                Hinted::new(format!("there is no interface named {}", quoted(name)))
                    .fix(format!("name one of {names} (see `ip link`)"))
            );
        };
        Ok(interface)
    }

    /// Gives the first few that there are, for a message.
    pub fn names() -> Result<String> {
        Ok(Self::all()?.into_iter().take(20).map(|interface| interface.name).collect::<Vec<_>>().join(", "))
    }

    /// Gives the one that the route to `address` leaves by.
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

    /// Gives the count of packets that the one with this index has dropped on their way out.
    pub fn failed_sends(index: u32) -> u64 {
        let (mut question, mut count) = (LinkMessage::default(), 0);
        question.header.index = index;
        _ = ask(RouteNetlinkMessage::GetLink(question), Extent::One, |answer| {
            let RouteNetlinkMessage::NewLink(link) = answer else { return };
            let dropped = |fact| if let LinkAttribute::Stats64(counts) = fact { counts.tx_dropped } else { 0 };
            count = link.attributes.into_iter().map(dropped).sum();
        });
        count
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

/// Gives the addresses of these interfaces, but for those that are good only on their link.
pub fn addresses(interfaces: &[Interface]) -> Result<Vec<IpAddr>> {
    let mut found = Vec::new();
    let answered = ask(RouteNetlinkMessage::GetAddress(AddressMessage::default()), Extent::All, |answer| {
        if let RouteNetlinkMessage::NewAddress(message) = answer
            && message.header.scope != AddressScope::Link
            && interfaces.iter().any(|interface| interface.index == message.header.index)
        {
            // On a point-to-point link `Address` is the peer's. Only then does IPv6 give `Local` too.
            let mut own = None;
            for attribute in message.attributes {
                match attribute {
                    AddressAttribute::Local(address) => own = Some(address),
                    AddressAttribute::Address(address) => own = own.or(Some(address)),
                    _ => {}
                }
            }
            found.extend(own);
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
        let mut interface = Self { index: link.header.index, framing, ..Self::default() };
        let mut lower_is_elsewhere = false;
        for attribute in link.attributes {
            match attribute {
                LinkAttribute::IfName(name) => interface.name = name,
                LinkAttribute::Mtu(mtu) => interface.mtu = mtu,
                LinkAttribute::Link(index) => interface.lower = Some(index),
                LinkAttribute::LinkNetNsId(_) => lower_is_elsewhere = true,
                LinkAttribute::Controller(index) => interface.controller = Some(index),
                LinkAttribute::LinkInfo(facts) => {
                    interface.uses_vlans = facts.iter().any(|fact| match fact {
                        LinkInfo::Kind(InfoKind::Vlan) => true,
                        LinkInfo::Data(InfoData::Bridge(bridge)) => bridge.contains(&InfoBridge::VlanFiltering(true)),
                        _ => false,
                    });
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
        // A veth names its peer there.
        interface.lower.take_if(|_| lower_is_elsewhere || interface.kind.as_deref() == Some("veth"));
        interface
    }
}
