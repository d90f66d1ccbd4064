//! The packet path. An input is a byte whose lowest bit says that there is no Ethernet header, and then a frame.

use std::{cell::Cell, net::IpAddr, time::Duration};

use bytemuck::bytes_of;
use etherparse::{LinkExtSlice, NetSlice, SlicedPacket, TransportSlice};
use limiter::{
    compile,
    config::Config,
    sim::simulator::{HostFrame, Simulator},
};
use limiter_ebpf::{
    abi::verdict::Reason,
    net::{
        packet::{Packet, Part, Selector},
        parse,
    },
};
use limiter_tests::packet::{Extension, Packet as Built, arp};

use crate::Target;

pub const TARGET: Target = Target { name: "packet", seeds, check };

const POLICY: &str = "memory = '1MB'\n[[rule]]\nname = 'all'\nrate = '1/s'\naction = 'reject'";

thread_local! {
    static SIMULATOR: Simulator = {
        let compiled = compile::alone(&Config::parse(POLICY).unwrap(), &compile::Target::default()).unwrap();
        Simulator::new(compiled, compile::Words::default())
    };
    static NOW: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// Packets of every shape that the parser knows.
pub fn shapes() -> Vec<Built> {
    let mut shapes = Vec::new();
    for source in ["10.0.0.1", "2001:db8::1"].map(|text| text.parse::<IpAddr>().unwrap()) {
        let (udp, syn) = (Built::udp(source, 53).data(b"\xff\xff\xff\xffTSource"), Built::syn(source, 443));
        let longer = match source {
            IpAddr::V4(_) => syn.clone().options(3),
            IpAddr::V6(_) => {
                syn.clone().extensions(&[Extension::HopByHop, Extension::Routing, Extension::Authentication])
            }
        };
        shapes.extend([udp.clone().first_fragment(), udp.clone().later_fragment(), syn.clone().vlans(2), longer]);
        shapes.extend([udp, syn, Built::tcp(source, 443), Built::other(source, 47)]);
        shapes.extend([(3, 4), (2, 0), (135, 0)].map(|(kind, code)| Built::icmp(source, kind, code).ttl(255)));
    }
    shapes
}

fn seeds() -> Vec<Vec<u8>> {
    let both = |shape: Built| [[vec![0], shape.bytes()].concat(), [vec![1], shape.no_ethernet().bytes()].concat()];
    shapes().into_iter().flat_map(both).chain([[vec![0], arp([10, 0, 0, 1].into())].concat()]).collect()
}

fn check(input: &[u8]) -> bool {
    let Some((flags, bytes)) = input.split_first() else { return false };
    let bare = flags & 1 != 0;
    let frame = HostFrame { bytes: &mut bytes.to_vec(), length: bytes.len(), bare };
    let mut packet = Packet::blank();
    let parsed = parse::any(&frame, &mut packet).map(|()| packet).map_err(Reason::from);
    if let Some(short) = parse::plain(&frame) {
        assert!(parsed.is_ok() && bytes_of(&short) == bytes_of(&packet), "the short cut reads {short:?}");
    }
    assert!(packet.length as usize <= bytes.len(), "{packet:?} is longer than its frame");
    if let Some(sliced) = slice(bytes, bare) {
        agrees_with_etherparse(&sliced, parsed);
        parsed.iter().for_each(|packet| has_the_same_fields(&sliced, packet, &frame));
    }

    // Long enough after the last input for every bucket to be full again.
    NOW.set(NOW.get() + Duration::from_secs(2));
    let [first, second] = [(); 2].map(|()| judge(bytes, bare, &packet));
    if packet.part != Part::WHOLE {
        // The second is a copy within its datagram, and a datagram may leave a debt.
        NOW.set(NOW.get() + Duration::from_secs(300));
        return parsed.is_ok();
    }
    match parsed {
        Err(reason) => assert_eq!([first, second], [reason; 2]),
        Ok(packet) if packet.selector >= Selector::TOO_BIG_V4 => assert!(first.passes()),
        Ok(_) => assert!(first.passes() && !second.passes(), "{first:?} and {second:?} at one packet a second"),
    }
    parsed.is_ok()
}

fn judge(bytes: &[u8], bare: bool, packet: &Packet) -> Reason {
    let mut frame = HostFrame { bytes: &mut bytes.to_vec(), length: bytes.len(), bare };
    let reason = SIMULATOR.with(|simulator| simulator.judge(NOW.get(), &mut frame).reason);
    if reason.passes() {
        assert_eq!(frame.bytes, bytes, "a frame that passes was changed");
    } else if reason == Reason::Rejected {
        assert!(frame.length <= bytes.len(), "a reset is larger than its cause");
        // The tags stay as they were, and etherparse reads fewer of them.
        let length = if packet.source.ip(packet.family).is_ipv4() { 40 } else { 60 };
        is_a_reset_for(packet, &SlicedPacket::from_ip(&frame.bytes[frame.length - length..frame.length]).unwrap());
    }
    reason
}

fn slice(bytes: &[u8], bare: bool) -> Option<SlicedPacket<'_>> {
    let sliced = if bare { SlicedPacket::from_ip(bytes) } else { SlicedPacket::from_ethernet(bytes) }.ok()?;
    // MACsec is a device of its own, with its own hook.
    sliced.link_exts.iter().all(|extension| matches!(extension, LinkExtSlice::Vlan(_))).then_some(sliced)
}

fn addresses(sliced: &SlicedPacket) -> Option<[IpAddr; 2]> {
    match sliced.net.as_ref()? {
        NetSlice::Ipv4(ip) => Some([ip.header().source_addr(), ip.header().destination_addr()].map(Into::into)),
        NetSlice::Ipv6(ip) => Some([ip.header().source_addr(), ip.header().destination_addr()].map(Into::into)),
        _ => None,
    }
}

/// What another parser reads as IP is dropped, or meets the rules by the same addresses and port.
fn agrees_with_etherparse(sliced: &SlicedPacket, parsed: Result<Packet, Reason>) {
    let Some(addresses) = addresses(sliced) else { return };
    let selector = match &sliced.transport {
        Some(TransportSlice::Udp(udp)) => Some(Selector::udp(udp.destination_port())),
        Some(TransportSlice::Tcp(tcp)) if tcp.syn() && !tcp.ack() => Some(Selector::syn(tcp.destination_port())),
        Some(TransportSlice::Tcp(tcp)) => Some(Selector::tcp(tcp.destination_port())),
        _ => None,
    };
    match parsed {
        Ok(packet) => {
            assert_eq!([packet.source, packet.destination].map(|address| address.ip(packet.family)), addresses);
            assert_eq!(packet.selector, selector.unwrap_or(packet.selector));
        }
        Err(Reason::NeighbourDiscovery) => assert_eq!(selector, None),
        Err(reason) => assert!(!reason.passes(), "an IP packet passes as {reason:?}"),
    }
}

/// Conditions read what the other parser does.
fn has_the_same_fields(sliced: &SlicedPacket, packet: &Packet, frame: &HostFrame) {
    match &sliced.net {
        Some(NetSlice::Ipv4(ip)) => assert_eq!(packet.ttl, ip.header().ttl()),
        Some(NetSlice::Ipv6(ip)) => assert_eq!(packet.ttl, ip.header().hop_limit()),
        _ => return,
    }
    let (source_port, payload) = match &sliced.transport {
        Some(TransportSlice::Udp(udp)) => (udp.source_port(), udp.payload()),
        Some(TransportSlice::Tcp(tcp)) => {
            assert_eq!(packet.flags, tcp.header_slice()[13]);
            (tcp.source_port(), tcp.payload())
        }
        _ => return,
    };
    assert_eq!(packet.source_port, source_port);
    // etherparse ends a datagram at its UDP length, and limiter at its IP length.
    for offset in (0..payload.len() + 2).filter(|_| packet.payload(frame).unwrap().len() == payload.len()).take(20) {
        let word = std::array::from_fn(|at| payload.get(offset + at).copied().unwrap_or(0));
        assert_eq!(packet.payload_word(frame, offset), Some(u64::from_be_bytes(word)), "at {offset}");
    }
}

fn is_a_reset_for(packet: &Packet, reset: &SlicedPacket) {
    let Some(TransportSlice::Tcp(tcp)) = &reset.transport else { panic!("{reset:?} is not TCP") };
    assert!(tcp.rst() && tcp.source_port() == packet.selector.port(), "{tcp:?}");
    assert_eq!(addresses(reset), Some([packet.destination, packet.source].map(|address| address.ip(packet.family))));
    let checksum = match &reset.net {
        Some(NetSlice::Ipv4(ip)) => {
            assert_eq!(ip.header().header_checksum(), ip.header().to_header().calc_header_checksum());
            tcp.calc_checksum_ipv4(ip.header().source(), ip.header().destination())
        }
        Some(NetSlice::Ipv6(ip)) => tcp.calc_checksum_ipv6(ip.header().source(), ip.header().destination()),
        _ => unreachable!("it has addresses"),
    };
    assert_eq!(tcp.checksum(), checksum.unwrap());
}
