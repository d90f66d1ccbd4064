//! Packets in GRE and IP-in-IP.

use limiter::compile::{Target, lists::Listed};
use limiter_ebpf::abi::policy::Listing;
use limiter_tests::{
    packet::{Extension, Packet},
    tunnel::Tunnel,
};

use super::{
    inputs::rules,
    rig::{Fate, Rig, ip},
};

const PEERS: [&str; 2] = ["198.51.100.1", "3fff:1::1"];
const CLIENTS: [&str; 2] = ["203.0.113.7", "3fff:2::7"];

fn rig(all: &[&str]) -> Rig {
    Rig::with(&format!("tunnel_peers = ['198.51.100.0/30', '3fff:1::1']\n{}", rules(all)), Target::default())
}

#[test]
fn a_peers_packets_share_the_allowance_of_their_inner_source_in_every_form() {
    let mut rig = rig(&["match = 'udp/53'\nrate = '10/day'"]);
    for client in CLIENTS.map(ip) {
        let inner = Packet::udp(client, 53);
        let mut forms =
            Vec::from_iter(PEERS.iter().flat_map(|peer| Tunnel::ALL.map(|kind| kind.carry(ip(peer), &inner))));
        forms.push(Tunnel::IpInIp.carry(ip(PEERS[1]), &inner).extensions(&[Extension::DestinationOptions]).vlans(2));
        forms.push(inner);
        assert_eq!([rig.fates(&forms), rig.fates(&forms)], ["P".repeat(10), "D".repeat(10)]);
    }
    let bytes = CLIENTS.map(|client| 10 * Packet::udp(ip(client), 53).ip_len() as u64);
    assert_eq!(rig.status().dropped.bytes, bytes.iter().sum::<u64>());
}

#[test]
fn anyone_elses_count_by_the_outer_header() {
    let mut rig = rig(&["rate = '2/day'"]);
    let victim = Packet::udp(ip(CLIENTS[0]), 53);
    // The last has the bits of an IPv4 peer.
    for stranger in ["198.51.100.4", "3fff:1::2", "c633:6401::"].map(ip) {
        assert_eq!(rig.fates(&Tunnel::ALL.map(|kind| kind.carry(stranger, &victim))), "PPDD");
    }
    assert_eq!(rig.burst(&victim, 3), 2);
}

#[test]
fn lists_and_conditions_see_the_inner_packet() {
    let mut rig = rig(&["match = 'udp'\npayload = 'ff 54'\nrate = '0/s'"]);
    rig.lists.recent = vec![Listed::permanent(ip(CLIENTS[1]).into(), Listing::BLOCK)];
    rig.apply(None);
    let inner = |client: usize, payload: &[u8]| Packet::udp(ip(CLIENTS[client]), 53).data(payload);
    let packets = [inner(0, b"\xffT"), inner(0, b"\xffU"), inner(1, b"\xffU")];
    assert_eq!(rig.fates(&packets.map(|packet| Tunnel::Gre(0x20).carry(ip(PEERS[0]), &packet))), "DPD");
    assert_eq!(rig.counted("blocked"), 1);
}

#[test]
fn no_answer_is_written_over_a_tunnelled_packet() {
    let mut rig = rig(&["match = 'tcp/80'\nrate = '0/s'\naction = 'reject'"]);
    let syn = Packet::syn(ip(CLIENTS[0]), 80);
    assert!(matches!(rig.fate(&syn.bytes()), Fate::Answer(_)));
    for kind in Tunnel::ALL {
        assert_eq!(rig.fate(&kind.carry(ip(PEERS[0]), &syn).bytes()), Fate::Drop);
    }
}

#[test]
fn the_fragments_of_an_outer_packet_follow_its_inner_header() {
    let mut rig = rig(&["rate = '4/day'"]);
    for (peer, client) in PEERS.into_iter().zip(CLIENTS) {
        let inner = Packet::udp(ip(client), 53).payload(2000);
        let mut fates = |id| rig.fates(&Tunnel::Gre(0).carry(ip(peer), &inner).id(id).fragments());
        assert_eq!([fates(1), fates(2), fates(3)], ["PP", "PP", "DD"]);
    }
}

#[test]
fn an_inner_packet_that_is_cut_short_is_malformed_and_one_that_is_not_ip_counts_by_the_outer() {
    let mut rig = rig(&["match = 'gre'\nrate = '1/day'"]);
    let short = &Packet::udp(ip(CLIENTS[0]), 53).no_ethernet().bytes()[..24];
    let ethernet = Packet::other(ip(PEERS[0]), 47).data(&[0, 0, 0x65, 0x58, 0, 0, 0, 0]);
    assert_eq!(rig.fates(&[Packet::other(ip(PEERS[0]), 4).data(short), ethernet.clone(), ethernet]), "DPD");
    assert_eq!([rig.counted("malformed"), rig.counted("limited")], [1, 1]);
}
