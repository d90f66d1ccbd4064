//! Tunnels. An input is a byte that chooses the outer header, and then what that carries.

use bytemuck::bytes_of;
use limiter::{config::Config, sim::simulator::HostFrame};
use limiter_ebpf::{
    env::Context,
    net::{
        packet::{Packet, Tunnel},
        parse,
        tunnel::Direction,
    },
};
use limiter_tests::packet::Packet as Built;

use crate::{Target, packet::shapes};

pub const TARGET: Target = Target { name: "tunnel", seeds, check };

const PEERS: [&str; 2] = ["198.51.100.1", "3fff::1"];
const PROTOCOLS: [u8; 3] = [4, 41, 47];

fn seeds() -> Vec<Vec<u8>> {
    let forms = |shape: Built| {
        let inner = shape.no_ethernet().bytes();
        let (choice, gre) = if inner[0] >> 4 == 4 { (0, [2, 0, 0, 8, 0]) } else { (1, [5, 0, 0, 0x86, 0xdd]) };
        [[&[choice], &inner[..]].concat(), [&gre, &inner[..]].concat()]
    };
    shapes().into_iter().flat_map(forms).collect()
}

/// An inner packet is read just as it would be by itself.
fn check(input: &[u8]) -> bool {
    let Some((&choice, carried)) = input.split_first() else { return false };
    let (peer, protocol) = (PEERS[usize::from(choice / 3 % 2)], PROTOCOLS[usize::from(choice % 3)]);
    let mut bytes = Built::other(peer.parse::<std::net::IpAddr>().unwrap(), protocol).data(carried).bytes();
    thread_local!(static CONFIG: Config = Config::parse(&format!("tunnel_peers = {PEERS:?}")).unwrap());
    let mut inner = Packet::blank();
    let parsed =
        HostFrame::ethernet(&mut bytes).parse_inner(&CONFIG.with(Config::peers), Direction::Incoming, &mut inner);
    assert!(inner.length as usize <= bytes.len(), "{inner:?} is longer than its frame");
    if parsed.is_err() || inner.delivery.tunnel == Tunnel::NONE {
        return false;
    }
    let (rest, mut alone) = (&mut bytes[inner.network.into()..], Packet::blank());
    parse::any(&HostFrame { length: rest.len(), bytes: rest, bare: true }, &mut alone).unwrap();
    (inner.transport, inner.network, inner.delivery) = (inner.transport - inner.network, 0, alone.delivery);
    assert!(bytes_of(&inner) == bytes_of(&alone), "{inner:?} is not {alone:?}");
    true
}
