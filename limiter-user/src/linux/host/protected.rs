//! Finds the addresses that this host cannot do without.

use std::{fs, net::IpAddr};

use anyhow::{Context, Result};
use limiter_ebpf::net::address::Family;
use netlink_packet_route::{
    RouteNetlinkMessage,
    address::AddressAttribute,
    route::{RouteAddress, RouteAttribute, RouteVia},
};

use super::{
    dhcp,
    netlink::{Extent, ask},
    nexthops,
};
use crate::{
    config::Config,
    lists::protected::{Protected, Role},
    types::addresses::AddressRange,
};

/// The system's list, and those behind the stubs of systemd-resolved, NetworkManager and dnsmasq.
const RESOLVER_FILES: [&str; 4] = [
    "/etc/resolv.conf",
    "/run/systemd/resolve/resolv.conf",
    "/run/NetworkManager/no-stub-resolv.conf",
    "/run/dnsmasq/resolv.conf",
];

pub fn discover(config: &Config) -> Result<Protected> {
    let dependencies = config.dependencies.iter().flat_map(|dependency| &dependency.addresses);
    let dependencies = dependencies.map(|address| (address.ip().to_canonical(), Role::Dependency));
    let mut protected: Protected = dependencies.chain(named_in_files()).collect();
    let mut note = |answer| match answer {
        RouteNetlinkMessage::NewRoute(route) => note_gateways(&mut protected, &route.attributes),
        RouteNetlinkMessage::NewAddress(message) => {
            for attribute in &message.attributes {
                if let &AddressAttribute::Address(address) = attribute {
                    let subnet = AddressRange::prefix(Family::of(address), address.into(), message.header.prefix_len);
                    protected.subnets.extend((subnet != address.into()).then_some(subnet));
                }
            }
            // On a point-to-point link, `Address` is the peer, and so the way out.
            let both = message.attributes.iter().any(|attribute| matches!(attribute, AddressAttribute::Local(_)));
            protected.addresses.extend(message.attributes.iter().filter_map(|attribute| match *attribute {
                AddressAttribute::Address(address) => Some((address, if both { Role::Gateway } else { Role::Host })),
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

fn note_gateways(protected: &mut Protected, attributes: &[RouteAttribute]) {
    for attribute in attributes {
        match attribute {
            &RouteAttribute::Gateway(RouteAddress::Inet(address)) | &RouteAttribute::Via(RouteVia::Inet(address)) => {
                protected.addresses.insert(address.into(), Role::Gateway);
            }
            &RouteAttribute::Gateway(RouteAddress::Inet6(address)) | &RouteAttribute::Via(RouteVia::Inet6(address)) => {
                protected.addresses.insert(address.into(), Role::Gateway);
            }
            RouteAttribute::MultiPath(hops) => hops.iter().for_each(|hop| note_gateways(protected, &hop.attributes)),
            _ => {}
        }
    }
}

/// Reads an address as resolv.conf and sshd write it: perhaps with a zone, perhaps mapped into IPv6.
fn zoned(text: &str) -> Option<IpAddr> {
    text.split('%').next()?.parse().ok().map(|address: IpAddr| address.to_canonical())
}

/// Gives the resolvers and the DHCP servers. The kernel announces no change to those.
pub fn named_in_files() -> Vec<(IpAddr, Role)> {
    let servers = dhcp::servers().into_iter().map(|address| (address, Role::DhcpServer));
    servers.chain(resolvers().into_iter().map(|address| (address, Role::Resolver))).collect()
}

fn resolvers() -> Vec<IpAddr> {
    let text: Vec<_> = RESOLVER_FILES.iter().filter_map(|path| fs::read(path).ok()).collect();
    let text = String::from_utf8_lossy(&text.join(&b'\n')).into_owned();
    let address = |line: &str| zoned(line.trim().strip_prefix("nameserver")?.split_whitespace().next()?);
    text.lines().filter_map(address).collect()
}

/// Says where this process's user is logged in from. sudo clears the variables that say so, so the processes above this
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
