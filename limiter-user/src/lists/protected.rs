//! The addresses that this host cannot do without, which blocks and bans spare.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::IpAddr,
};

use crate::types::addresses::AddressRange;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Host,
    Gateway,
    Resolver,
    DhcpServer,
    Dependency,
    SshClient,
    FleetStore,
}

impl fmt::Display for Role {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Host => "this host's own address",
            Self::Gateway => "this host's gateway",
            Self::Resolver => "this host's resolver",
            Self::DhcpServer => "this host's DHCP server",
            Self::Dependency => "a dependency",
            Self::SshClient => "your SSH client",
            Self::FleetStore => "the fleet's store",
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Protected {
    pub addresses: BTreeMap<IpAddr, Role>,
    /// The subnets that this host is directly connected to.
    pub subnets: BTreeSet<AddressRange>,
}

impl Protected {
    pub fn with(mut self, more: impl IntoIterator<Item = (IpAddr, Role)>) -> Self {
        self.addresses.extend(more);
        self
    }

    /// Gives the protected addresses in `range`.
    pub fn within(&self, range: &AddressRange) -> impl Iterator<Item = (IpAddr, Role)> {
        let bounds = range.first.ip(range.family)..=range.last.ip(range.family);
        self.addresses.range(bounds).map(|(&address, &role)| (address, role))
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.addresses.contains_key(&address)
    }

    pub fn ranges(&self) -> Vec<AddressRange> {
        self.addresses.keys().map(|&address| address.into()).collect()
    }
}

impl FromIterator<(IpAddr, Role)> for Protected {
    fn from_iter<I: IntoIterator<Item = (IpAddr, Role)>>(addresses: I) -> Self {
        Self { addresses: addresses.into_iter().collect(), subnets: BTreeSet::new() }
    }
}
