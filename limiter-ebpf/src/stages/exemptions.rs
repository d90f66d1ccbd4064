//! The protocols that keep a host on its link. Lists of bogons cover their sources, and anyone can get a source
//! banned, so neither a list file nor a ban stops them.

use crate::net::{
    address::{Address, Family},
    packet::{IGMP, Packet, Selector},
};

/// Whether a packet is DHCP, DHCPv6, VRRP or IGMP that cannot have come from across the Internet.
#[inline(always)]
pub fn is_from_link(packet: &Packet) -> bool {
    const DHCP: [Selector; 2] = [Selector::udp(67), Selector::udp(68)];
    const DHCPV6: [Selector; 2] = [Selector::udp(546), Selector::udp(547)];
    let is = |[server, client]: [Selector; 2]| packet.selector == server || packet.selector == client;
    if packet.selector == Selector::VRRP_ON_LINK {
        true
    } else if packet.family == Family::V6 {
        is(DHCPV6) && packet.source.is_link_local_v6()
    } else if is(DHCP) {
        within(packet.destination, [255; 4], 32) || is_unroutable(packet.source)
    } else {
        packet.selector == Selector::portless(IGMP) && within(packet.destination, [224, 0, 0, 0], 24)
    }
}

/// A client that has no address yet, and the private ranges where a server or a relay would be.
#[inline(always)]
fn is_unroutable(address: Address) -> bool {
    within(address, [0; 4], 32)
        || within(address, [10, 0, 0, 0], 8)
        || within(address, [100, 64, 0, 0], 10)
        || within(address, [169, 254, 0, 0], 16)
        || within(address, [172, 16, 0, 0], 12)
        || within(address, [192, 168, 0, 0], 16)
}

#[inline(always)]
fn within(address: Address, network: [u8; 4], length: u32) -> bool {
    (address.high ^ Address::v4(&network).high) >> (64 - length) == 0
}
