//! Seeded rules and traffic, crowded into a few addresses and ports so that they meet often.

use std::net::IpAddr;

use fastrand::Rng;
use limiter_tests::packet::{Extension, Packet};

use super::rig::ip;

const SOURCES: [&str; 8] =
    ["10.0.0.1", "10.0.0.2", "10.0.1.1", "10.9.0.1", "2001:db8::1", "2001:db8::2", "2001:db8:0:1::1", "2001:db8:9::1"];
const DESTINATIONS: [&str; 4] = ["192.0.2.1", "192.0.2.2", "2001:db8:f::1", "2001:db8:f::2"];

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

/// The keys of one rule, with `;` between them.
pub fn rule(random: &mut Rng) -> String {
    let bytes = random.u32(..3) == 0;
    let amount =
        |random: &mut Rng| if bytes { format!("{}B", 100 * random.u32(15..60)) } else { random.u32(1..12).to_string() };
    let mut keys = vec![format!("rate = '{}/{}'", amount(random), pick(random, &["s", "500ms", "3s"]))];
    keys.push(match random.u32(..5) {
        0 => format!("burst = '{}'", amount(random)),
        1 => format!("algorithm = 'sliding-window'; cells = {}", pick(random, &[1, 2, 10, 25])),
        2 => "algorithm = 'fixed-window'".into(),
        3 => "algorithm = 'leaky-bucket'".into(),
        _ => String::new(),
    });
    let traffic = ["match = 'udp/1'", "match = ['udp/1-2', 'icmp']", "match = 'udp'", "match = 'tcp/2,3'", "", ""];
    keys.push(if !bytes && random.u32(..6) == 0 { "count = 'connections'" } else { pick(random, &traffic) }.into());
    let options: [&[&str]; 6] = [
        &[
            "per = 'subnet'",
            "per = 'destination'",
            "per = 'port'",
            "per = 'total'",
            "per = 'source, port'",
            "per = 'source, destination'",
            "per = 'subnet, destination, port'",
        ],
        &["ipv4_prefix = 16; ipv6_prefix = 128", "ipv6_prefix = 32"],
        &["from = '10.0.0.0/16'", "from = ['10.0.0.2', '2001:db8::/48']"],
        &["to = '192.0.2.1'", "to = ['192.0.2.2', '2001:db8:f::2']"],
        &["except = '10.0.0.0/24'", "except = ['2001:db8::1', '10.0.1.1']"],
        &["action = 'observe'", "action = 'reject'", "shed = 'random'"],
    ];
    for (index, choices) in options.into_iter().enumerate() {
        keys.extend((random.u32(..4) <= u32::from(index == 0)).then(|| pick(random, choices).into()));
    }
    keys.join(";")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Udp,
    Tcp,
    Syn,
    Icmp,
    UdpTail,
}

/// What a packet means, and one of the ways to write it.
#[derive(Clone, Debug)]
pub struct Arrival {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub kind: Kind,
    pub port: Option<u16>,
    pub packet: Packet,
}

pub fn arrival(random: &mut Rng) -> Arrival {
    let source = ip(pick(random, &SOURCES));
    let destination = ip(DESTINATIONS[2 * usize::from(source.is_ipv6()) + random.usize(..2)]);
    let (kind, port) =
        (pick(random, &[Kind::Udp, Kind::Udp, Kind::Tcp, Kind::Syn, Kind::Icmp, Kind::UdpTail]), random.u16(1..4));
    let packet = match kind {
        Kind::Udp => Packet::udp(source, port),
        Kind::Tcp => Packet::tcp(source, port),
        Kind::Syn => Packet::syn(source, port),
        Kind::Icmp => Packet::icmp(source, if source.is_ipv4() { 8 } else { 128 }, 0),
        Kind::UdpTail => Packet::udp(source, port).later_fragment(),
    };
    let packet = packet.to(destination).payload(pick(random, &[8, 200, 1200]));
    let packet = match random.u32(..6) {
        0 => packet.vlans(random.usize(1..=4)),
        1 if source.is_ipv4() => packet.options(random.usize(1..=10)),
        1 => packet
            .extensions(&[Extension::HopByHop, Extension::Routing, Extension::Authentication][..random.usize(1..=3)]),
        _ => packet,
    };
    Arrival { source, destination, kind, port: (!matches!(kind, Kind::Icmp | Kind::UdpTail)).then_some(port), packet }
}

/// A frame with some of its header bytes changed, and perhaps cut short.
pub fn mutant(random: &mut Rng) -> Vec<u8> {
    let mut frame = arrival(random).packet.payload(8).bytes();
    for _ in 0..random.u32(..4) {
        let (place, any) = (random.usize(12..frame.len()), random.u8(..));
        frame[place] = pick(random, &[0, 1, 6, 17, 43, 44, 51, 58, 60, 0x81, 0xff, any, any, any]);
    }
    if random.u32(..5) == 0 {
        frame.truncate(random.usize(14..=frame.len()));
    }
    frame
}
