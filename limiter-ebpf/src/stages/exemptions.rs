//! Drops a blocked or banned source, unless the host needs the packet to stay reachable.
//!
//! | Passes | Forced block | Block | Block from a file, ban | Rules |
//! |---|---|---|---|---|
//! | A protected address | no | yes | yes | no |
//! | DHCP, VRRP and IGMP from the link | no | no | yes | no |
//! | "Packet too big", within its budget | no | no | yes | yes |
//!
//! Lists of bogons cover the sources of the last two, and anyone can get a source banned. A spoofable ban spares more,
//! so it is only noted here.

use super::{Denial, Flow, in_range};
use crate::{
    abi::{
        policy::{Policy, TrieId},
        verdict::{Reason, Verdict},
    },
    env::Env,
    net::{
        address::{Address, Family},
        packet::{IGMP, Packet, Selector},
    },
};

#[inline(always)]
pub fn run(env: &impl Env, policy: Policy, packet: &mut Packet, mut denial: Option<Denial>) -> Flow {
    if denial.is_some_and(|denial| denial != Denial::ForcedBlock)
        && in_range(policy.find(env, TrieId::Protected, packet.family, &packet.source))? != 0
    {
        denial = None;
    }
    Flow::Break(Verdict::of(match denial {
        Some(Denial::ForcedBlock | Denial::Block) => Reason::Blocked,
        _ if packet.selector.is_too_big() && env.shared().too_big.admit(env.coarse_now()) => Reason::PacketTooBig,
        Some(denial) if !is_from_link(packet) => match denial {
            Denial::SpoofableBan => {
                packet.is_banned = 1;
                return Flow::Continue(());
            }
            Denial::Ban => Reason::Banned,
            _ => Reason::Blocked,
        },
        _ => return Flow::Continue(()),
    }))
}

/// Says whether a packet is DHCP, DHCPv6, VRRP or IGMP that cannot have come from across the Internet.
#[inline(always)]
fn is_from_link(packet: &Packet) -> bool {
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

/// Says whether it is that of a client which has none yet, or in a private range where a server or a relay would be.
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
