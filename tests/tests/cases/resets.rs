use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use limiter_tests::packet::{ACK, CLIENT_MAC, Extension, FIN, Packet, RST, SERVER_MAC, SERVER_V4, SERVER_V6, SYN};

use super::rig::{Fate, Rig, from, ip, ms, source};

const REJECT: &str = "rate = '1/day'; action = 'reject'";

#[test]
fn a_refused_syn_is_answered_with_a_valid_reset() {
    let (v4, v6) = (Packet::syn(source(1), 80), Packet::syn(ip("2001:db8:1::1"), 80));
    let mut rig = Rig::new(&[REJECT]);
    assert!(rig.passes(&v4) && rig.passes(&v6));
    let forms = [
        (v4.clone(), 0, 0),
        (v4.clone().options(3).payload(9), 0, 9),
        (v4.vlans(2), 2, 0),
        (v6.clone(), 0, 0),
        (v6.vlans(1).extensions(&[Extension::HopByHop]), 1, 0),
    ];
    for (syn, tags, data) in forms {
        let request = syn.source_port(4321).seq(u32::MAX).bytes();
        let Fate::Answer(frame) = rig.fate(&request) else { panic!("no reset") };
        assert_eq!(frame[..12], [CLIENT_MAC, SERVER_MAC].concat());
        assert_eq!(frame[12..14 + 4 * tags], request[12..14 + 4 * tags]);
        let reply = SlicedPacket::from_ethernet(&frame).unwrap();
        let Some(TransportSlice::Tcp(tcp)) = reply.transport else { panic!("not TCP") };
        assert_eq!((tcp.source_port(), tcp.destination_port(), tcp.acknowledgment_number()), (80, 4321, data));
        assert!(tcp.rst() && tcp.ack() && !tcp.syn() && tcp.payload().is_empty());
        let (checksum, length) = match reply.net.unwrap() {
            NetSlice::Ipv4(net) => {
                let header = net.header();
                assert_eq!((header.source_addr(), source(1)), (SERVER_V4, header.destination_addr().into()));
                assert_eq!(header.header_checksum(), header.to_header().calc_header_checksum());
                (tcp.calc_checksum_ipv4(header.source(), header.destination()), 40)
            }
            NetSlice::Ipv6(net) => {
                assert_eq!(
                    (net.header().source_addr(), ip("2001:db8:1::1")),
                    (SERVER_V6, net.header().destination_addr().into())
                );
                (tcp.calc_checksum_ipv6(net.header().source(), net.header().destination()), 60)
            }
            NetSlice::Arp(_) => panic!("not IP"),
        };
        assert_eq!((tcp.checksum(), frame.len()), (checksum.unwrap(), 14 + 4 * tags + length));
    }
    assert_eq!((rig.counted("rejected"), rig.rule("a").limited.packets), (5, 5));
}

#[test]
fn nothing_but_a_bare_syn_between_two_hosts_is_answered() {
    let syn = || Packet::syn(source(1), 80);
    let mut rig = Rig::new(&[&format!("{REJECT}; per = 'total'")]);
    assert!(rig.passes(&syn()));
    let packets = [
        from(1),
        syn().flags(RST),
        syn().flags(SYN | RST),
        syn().flags(SYN | ACK),
        syn().flags(SYN | FIN),
        syn().payload(4).first_fragment(),
        syn().to(ip("224.0.0.1")),
        syn().to(ip("255.255.255.255")),
        Packet::syn(ip("224.0.0.1"), 80),
        Packet::syn(ip("0.0.0.0"), 80),
        Packet::syn(ip("2001:db8::2"), 80).to(ip("ff02::1")),
    ];
    let mut broadcast = syn().bytes();
    broadcast[..6].fill(0xff);
    for frame in packets.iter().map(Packet::bytes).chain([broadcast]) {
        assert_eq!(rig.fate(&frame), Fate::Drop, "{frame:02x?}");
    }
}

#[test]
fn past_their_budget_resets_are_silent_drops() {
    let (mut rig, syn) = (Rig::new(&[REJECT]), Packet::syn(source(1), 80));
    rig.burst(&syn, 1501);
    assert_eq!((rig.counted("rejected"), rig.counted("limited")), (1000, 500));
    rig.at(ms(100)).burst(&syn, 500);
    assert_eq!(rig.counted("rejected"), 1100);
}
