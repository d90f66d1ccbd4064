//! What the finder is told about the host.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use limiter_ebpf::net::packet::TCP;

#[derive(Clone, Debug, Default)]
pub struct Host {
    /// The ports on which something listens, here or behind NAT.
    pub tcp_ports: BTreeSet<u16>,
    pub udp_ports: BTreeSet<u16>,
    /// No port of any other address is known to be closed. With none, every address is the host's.
    pub addresses: BTreeSet<IpAddr>,
    /// It has NAT, so a port that is idle may be open after all.
    pub translates: bool,
    /// It has a GRE or IP-in-IP tunnel, or may have.
    pub has_tunnels: bool,
    /// The datagrams a second that each UDP port's sockets have lately had no room for.
    pub overflow: BTreeMap<u16, f64>,
}

impl Host {
    pub fn ports(&self, protocol: u8) -> &BTreeSet<u16> {
        if protocol == TCP { &self.tcp_ports } else { &self.udp_ports }
    }

    pub fn ports_mut(&mut self, protocol: u8) -> &mut BTreeSet<u16> {
        if protocol == TCP { &mut self.tcp_ports } else { &mut self.udp_ports }
    }

    pub fn owns(&self, address: IpAddr) -> bool {
        self.addresses.is_empty() || self.addresses.contains(&address)
    }
}
