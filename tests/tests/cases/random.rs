//! Seeded rules and traffic, crowded into a few addresses and ports so that they meet often.

use std::net::IpAddr;

use super::rig::Rig;
use fastrand::Rng;
use limiter::{
    compile::{self, Target},
    config::Config,
};
use limiter_ebpf::abi::verdict::Reason;
use limiter_tests::packet::{ACK, Extension, FIN, Packet, RST, SYN};

use super::rig::{ip, rules};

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
    if random.u32(..8) == 0 {
        keys = vec!["rate = '0/s'".into()];
    }
    keys.push(if !bytes && random.u32(..6) == 0 { "count = 'connections'" } else { pick(random, &traffic) }.into());
    let options: [&[&str]; 3] = [
        &[
            "per = 'subnet'",
            "per = 'destination'",
            "per = 'port'",
            "per = 'total'",
            "per = 'source, port'",
            "per = 'source, source_port'",
            "per = 'source, destination'",
            "per = 'subnet, destination, port'",
        ],
        &["ipv4_prefix = 16; ipv6_prefix = 128", "ipv6_prefix = 32"],
        &["action = 'observe'", "action = 'reject'", "shed = 'random'"],
    ];
    for (index, choices) in options.into_iter().enumerate() {
        keys.extend((random.u32(..4) <= u32::from(index == 0)).then(|| pick(random, choices).into()));
    }
    keys.extend(conditions(random, 10));
    keys.extend(exceptions(random));
    keys.join(";")
}

/// The lists that [`conditions`] name.
pub const LISTS: &str = "list = [{ name = 'a', addresses = ['10.0.0.0/24', '2001:db8::/64', '192.0.2.2'] }, \
    { name = 'b', addresses = ['10.0.0.2', '10.9.0.0/16', '2001:db8:f::1'] }, { name = 'c', addresses = ['@a', '10.0.1.1'] }]\n";

/// Each key comes with a chance of one in `odds`, or twice that for an address. They may contradict each other.
pub fn conditions(random: &mut Rng, odds: u32) -> Vec<String> {
    let options: [&[&str]; 10] = [
        &["from = '10.0.0.0/16'", "from = ['10.0.0.2', '2001:db8::/48']", "from = '@a'", "from = ['@b', '10.0.1.1']"],
        &["to = '192.0.2.1'", "to = ['192.0.2.2', '2001:db8:f::2']", "to = '@a'", "to = ['@b', '192.0.2.1']"],
        &["except = '10.0.0.0/24'", "except = ['2001:db8::1', '10.0.1.1']", "except = ['@c', '2001:db8:9::1']"],
        &["source_port = 0", "source_port = '123,40000'", "source_port = '>100'"],
        &["length = '<=100'", "length = '200-300,1248'", "length = '>60'"],
        &["ttl = 1", "ttl = '2-255'", "ttl = '1,255'"],
        &["tcp_flags = 'syn'", "tcp_flags = 'ack,!syn'", "tcp_flags = '!rst,!fin'"],
        &["icmp_type = 'echo-request'", "icmp_type = '0,129'"],
        &["fragment = true", "fragment = false"],
        &[
            "payload = 'ff'",
            "payload = 'ff ?? 54'",
            "payload = 'ff ff 54 00 00'",
            "payload = '00 ?? ?? ?? ?? ?? ?? 07'",
        ],
    ];
    let mut keys = Vec::new();
    for (index, choices) in options.into_iter().enumerate() {
        keys.extend((random.u32(..odds) <= u32::from(index < 3)).then(|| pick(random, choices).to_owned()));
    }
    if keys.last().is_some_and(|last| last.starts_with("payload")) && random.bool() {
        keys.push(format!("payload_offset = {}", pick(random, &[1, 3, 7])));
    }
    keys
}

/// Perhaps an `unless`.
pub fn exceptions(random: &mut Rng) -> Option<String> {
    let exception = |random: &mut Rng| {
        let traffic =
            pick(random, &["match = 'udp/1'", "match = 'tcp/2-3'", "match = 'icmp'", "match = 'udp'", "match = 'all'"]);
        format!("{{ {} }}", [vec![traffic.to_owned()], conditions(random, 8)].concat().join(", "))
    };
    let all: Vec<_> = (0..random.u32(..8).saturating_sub(4)).map(|_| exception(random)).collect();
    (!all.is_empty()).then(|| format!("unless = [{}]", all.join(", ")))
}

/// Draws until it has a rule whose conditions can hold.
pub fn valid(random: &mut Rng, draw: impl Fn(&mut Rng) -> String) -> String {
    let compiles = |keys: &String| {
        let config = Config::parse(&format!("memory = '1MB'\n{LISTS}{}", rules(&[keys])));
        config.and_then(|config| compile::alone(&config, &Target::default())).is_ok()
    };
    (0..1000).map(|_| draw(random)).find(compiles).expect("most rules are valid")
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
    pub source_port: u16,
    pub ttl: u8,
    /// The flags of TCP, or the type of ICMP.
    pub flags: u8,
    pub is_fragment: bool,
    pub payload: Vec<u8>,
    pub packet: Packet,
}

impl Arrival {
    /// Sends it, and says whether every rule has passed it. An orphan may be dropped after that.
    pub fn fits(&self, rig: &mut Rig) -> bool {
        let orphans = |rig: &Rig| self.is_fragment.then(|| rig.engine.totals().reason(Reason::OrphanFragment));
        let before = orphans(rig);
        rig.passes(&self.packet) || orphans(rig) != before
    }
}

thread_local!(static ID: std::cell::Cell<u16> = const { std::cell::Cell::new(0) });

pub fn arrival(random: &mut Rng) -> Arrival {
    let source = ip(pick(random, &SOURCES));
    let destination = ip(DESTINATIONS[2 * usize::from(source.is_ipv6()) + random.usize(..2)]);
    let (kind, port) =
        (pick(random, &[Kind::Udp, Kind::Udp, Kind::Tcp, Kind::Syn, Kind::Icmp, Kind::UdpTail]), random.u16(1..4));
    let (source_port, ttl) = (pick(random, &[0, 123, 40_000]), pick(random, &[1, 64, 64, 255]));
    let flags = match kind {
        Kind::Icmp => pick(random, if source.is_ipv4() { &[8, 0] } else { &[128, 129] }),
        Kind::Syn => pick(random, &[SYN, SYN, SYN | FIN]),
        _ => pick(random, &[ACK, ACK | SYN, RST]),
    };
    let packet = match kind {
        Kind::Udp => Packet::udp(source, port),
        Kind::Tcp | Kind::Syn => Packet::tcp(source, port).flags(flags),
        Kind::Icmp => Packet::icmp(source, flags, 0),
        Kind::UdpTail => Packet::udp(source, port).later_fragment(),
    };
    let starts: [&[u8]; 4] =
        [&[], &[0xff, 0xff, 0x54], &[0, 0xff, 0xff, 0x54, 0, 0, 0, 7], &[0xff, 0, 0x54, 0xff, 0, 0, 0, 0, 0, 0, 7]];
    let mut payload = pick(random, &starts).to_vec();
    payload.resize(pick(random, &[0, 3, 5, 8, 200, 1200]), 0);
    let is_first_fragment = kind != Kind::UdpTail && random.u32(..8) == 0;
    let packet = if is_first_fragment { packet.first_fragment() } else { packet };
    // No two fragments are of one datagram.
    let packet = packet.id(ID.replace(ID.get().wrapping_add(1)));
    let packet = packet.to(destination).source_port(source_port).ttl(ttl).data(&payload);
    let packet = match random.u32(..6) {
        0 => packet.vlans(random.usize(1..=4)),
        1 if source.is_ipv4() => packet.options(random.usize(1..=10)),
        1 => packet
            .extensions(&[Extension::HopByHop, Extension::Routing, Extension::Authentication][..random.usize(1..=3)]),
        _ => packet,
    };
    let (port, is_fragment) =
        ((!matches!(kind, Kind::Icmp | Kind::UdpTail)).then_some(port), is_first_fragment || kind == Kind::UdpTail);
    Arrival { source, destination, kind, port, source_port, ttl, flags, is_fragment, payload, packet }
}

/// A frame with some of its header bytes changed, and perhaps cut short.
pub fn mutant(random: &mut Rng) -> Vec<u8> {
    let mut frame =
        std::iter::repeat_with(|| arrival(random)).find(|arrival| arrival.payload.len() <= 8).unwrap().packet.bytes();
    for _ in 0..random.u32(..4) {
        let (place, any) = (random.usize(12..frame.len()), random.u8(..));
        frame[place] = pick(random, &[0, 1, 6, 17, 43, 44, 51, 58, 60, 0x81, 0xff, any, any, any]);
    }
    if random.u32(..5) == 0 {
        frame.truncate(random.usize(14..=frame.len()));
    }
    frame
}
