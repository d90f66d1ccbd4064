//! The addresses that this host cannot do without.

use std::{collections::BTreeMap, fmt, fs, net::IpAddr};

use anyhow::{Context, Result};
use netlink_packet_route::{
    RouteNetlinkMessage,
    address::AddressAttribute,
    route::{RouteAddress, RouteAttribute, RouteVia},
};

use super::{
    netlink::{Extent, ask},
    nexthops,
};
use crate::config::AddressRange;

/// The system's list, and those behind the stubs of systemd-resolved, NetworkManager and dnsmasq.
const RESOLVER_FILES: [&str; 4] = [
    "/etc/resolv.conf",
    "/run/systemd/resolve/resolv.conf",
    "/run/NetworkManager/no-stub-resolv.conf",
    "/run/dnsmasq/resolv.conf",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Host,
    Gateway,
    Resolver,
    SshClient,
    FleetStore,
}

impl fmt::Display for Role {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Host => "this host's own address",
            Self::Gateway => "this host's gateway",
            Self::Resolver => "this host's resolver",
            Self::SshClient => "your SSH client",
            Self::FleetStore => "the fleet's store",
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Protected(BTreeMap<IpAddr, Role>);

impl Protected {
    pub fn discover() -> Result<Self> {
        let mut protected: Self = resolvers().into_iter().map(|address| (address, Role::Resolver)).collect();
        let mut note = |answer| match answer {
            RouteNetlinkMessage::NewRoute(route) => protected.note_gateways(&route.attributes),
            RouteNetlinkMessage::NewAddress(message) => {
                // On a point-to-point link, `Address` is the peer, and so the way out.
                let both = message.attributes.iter().any(|attribute| matches!(attribute, AddressAttribute::Local(_)));
                protected.0.extend(message.attributes.iter().filter_map(|attribute| match *attribute {
                    AddressAttribute::Address(address) => {
                        Some((address, if both { Role::Gateway } else { Role::Host }))
                    }
                    AddressAttribute::Local(address) => Some((address, Role::Host)),
                    _ => None,
                }));
            }
            _ => {}
        };
        for question in
            [RouteNetlinkMessage::GetRoute(Default::default()), RouteNetlinkMessage::GetAddress(Default::default())]
        {
            ask(question, Extent::All, &mut note).context("cannot read this host's addresses and routes")?;
        }
        let gateways = nexthops::gateways().context("cannot read this host's nexthops")?;
        Ok(protected.with(gateways.into_iter().map(|address| (address, Role::Gateway))))
    }

    pub fn with(mut self, more: impl IntoIterator<Item = (IpAddr, Role)>) -> Self {
        self.0.extend(more);
        self
    }

    fn note_gateways(&mut self, attributes: &[RouteAttribute]) {
        for attribute in attributes {
            match attribute {
                &RouteAttribute::Gateway(RouteAddress::Inet(address))
                | &RouteAttribute::Via(RouteVia::Inet(address)) => {
                    self.0.insert(address.into(), Role::Gateway);
                }
                &RouteAttribute::Gateway(RouteAddress::Inet6(address))
                | &RouteAttribute::Via(RouteVia::Inet6(address)) => {
                    self.0.insert(address.into(), Role::Gateway);
                }
                RouteAttribute::MultiPath(hops) => hops.iter().for_each(|hop| self.note_gateways(&hop.attributes)),
                _ => {}
            }
        }
    }

    /// The protected addresses in `range`.
    pub fn within(&self, range: &AddressRange) -> impl Iterator<Item = (IpAddr, Role)> {
        let bounds = range.first.ip(range.family)..=range.last.ip(range.family);
        self.0.range(bounds).map(|(&address, &role)| (address, role))
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.0.contains_key(&address)
    }

    pub fn ranges(&self) -> Vec<AddressRange> {
        self.0.keys().map(|&address| address.into()).collect()
    }
}

impl FromIterator<(IpAddr, Role)> for Protected {
    fn from_iter<I: IntoIterator<Item = (IpAddr, Role)>>(addresses: I) -> Self {
        Self(addresses.into_iter().collect())
    }
}

/// An address as resolv.conf and sshd write it: perhaps with a zone, perhaps mapped into IPv6.
fn zoned(text: &str) -> Option<IpAddr> {
    text.split('%').next()?.parse().ok().map(|address: IpAddr| address.to_canonical())
}

pub fn resolvers() -> Vec<IpAddr> {
    let text: Vec<_> = RESOLVER_FILES.iter().filter_map(|path| fs::read(path).ok()).collect();
    let text = String::from_utf8_lossy(&text.join(&b'\n')).into_owned();
    let address = |line: &str| zoned(line.trim().strip_prefix("nameserver")?.split_whitespace().next()?);
    text.lines().filter_map(address).collect()
}

/// Where this process's user is logged in from. sudo clears the variables that say so, so the processes above this
/// one are asked too.
pub fn ssh_clients() -> Vec<IpAddr> {
    let parent = |process: &String| {
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status.lines().find_map(|line| Some(line.strip_prefix("PPid:")?.trim().to_owned()))
    };
    let client = |variable: &str| {
        let value = variable.strip_prefix("SSH_CLIENT=").or_else(|| variable.strip_prefix("SSH_CONNECTION="))?;
        zoned(value.split(' ').next()?)
    };
    let ancestors = std::iter::successors(Some("self".to_owned()), parent).take(64);
    let environments = ancestors.filter_map(|process| fs::read(format!("/proc/{process}/environ")).ok());
    environments
        .flat_map(|bytes| Vec::from_iter(String::from_utf8_lossy(&bytes).split('\0').filter_map(client)))
        .collect()
}
