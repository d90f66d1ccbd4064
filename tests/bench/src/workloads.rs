//! What is measured: a policy, and the traffic that meets it.

use std::net::IpAddr;

use limiter_tests::{
    dns,
    figures::grouped,
    network::{CLIENT_V4, CLIENT_V6, DEVICE},
    packet::Packet,
};

use crate::prefixes;

/// The rules, and the textbook limiter, match this port.
pub const PORT: u16 = 9000;
/// As many as a flood of spoofed addresses has: far more than any table holds.
const SPOOFED: u32 = 2_000_000;

/// As many as the traffic can have, so that hardly one comes twice.
pub const RANDOM: u32 = 1 << 30;

/// The rule that the textbook limiter has compiled in.
const STANDARD: &str = "match = 'udp/9000'\nrate = '1000/s'\nburst = 100";

/// A store that is away changes nothing for a packet.
const FLEET: &str = "[fleet]\nurl = 'redis://127.0.0.1'";

pub fn all() -> Vec<Workload> {
    let standard_with = |keys: &str| rule("main", &format!("{STANDARD}\n{keys}"));
    let udp = |keys: &str| rule("main", &format!("match = 'udp/9000'\n{keys}"));
    let tcp = |keys: &str| rule("main", &format!("match = 'tcp/9000'\nrate = '1000/s'\nburst = 100\n{keys}"));
    let ports =
        |per: &str| rule("main", &format!("match = 'udp/9000-9999'\nrate = '1000/s'\nburst = 100\nper = {per}"));
    let total = |name, keys: &str| rule(name, &format!("match = 'udp/9000'\nper = 'total'\n{keys}"));
    let stacked = [
        standard_with(""),
        rule("subnet", "match = 'udp/9000'\nper = 'subnet'\nrate = '10k/s'"),
        total("total", "rate = '200k/s'"),
    ];

    let realistic = [
        format!("block_files = '{}'\n", prefixes::FILE),
        standard_with("ban = { after = 5000, within = '10s', for = '1min' }"),
        stacked[1..].concat(),
    ];

    let drop = |keys: &str| udp(&format!("rate = '0/s'\n{keys}"));
    let every_segment = |keys: &str| rule("main", &format!("match = 'tcp/9000'\nrate = '0/s'\n{keys}"));
    let crossing = |n| {
        let keys = format!("match = 'udp/9000'\nrate = '0/s'\nsource_port = {}\nlength = {}", 100 + n, 100 + n);
        rule(&format!("other-{n}"), &keys)
    };
    let named = format!("[[list]]\nname = 'some'\nfile = '{}'\n", prefixes::FILE) + &standard_with("except = '@some'");

    let row = Workload::new;
    let realistic = Workload { listed: 100_000, ..row("realistic policy", realistic.concat()) };
    let standard = row("token bucket", standard_with(""));
    let open_total = row("total that admits all", total("main", "rate = '1000M/s'"));
    let fair_total = row("fair total", total("main", "rate = '200k/s'\nshed = 'fair'"));
    let stacked = row("address, subnet and total", stacked.concat());
    let sliding = row("sliding window", udp("rate = '1000/s'\nalgorithm = 'sliding-window'"));
    vec![
        standard.sources(1),
        standard.sources(1024),
        standard.sources(65_536),
        standard.sources(SPOOFED),
        standard.sources(1).cpus(2),
        standard.sources(SPOOFED).cpus(2),
        standard.sources(1).ipv6(),
        standard.sources(1024).ipv6(),
        standard.sources(65_536).ipv6(),
        standard.sources(SPOOFED).ipv6(),
        standard.sources(SPOOFED).skewed(),
        row("no rule matches", standard_with("")).port(53),
        row("999 other rules", rules(1000)),
        row("plain drop", drop("")),
        row("plain drop by source port", drop("source_port = '19,53,123,389,1900,11211,30000-65535'")),
        row("plain drop by payload", drop("payload = 'ff ff ff ff 54'")),
        row("63 rules with conditions on its port", standard_with("") + &(1..64).map(crossing).collect::<String>()),
        Workload { listed: 1_000_000, ..row("named list of a million", named) },
        sliding.sources(1),
        sliding.sources(1024),
        sliding.sources(SPOOFED),
        row("fixed window", udp("rate = '1000/s'\nalgorithm = 'fixed-window'")),
        row("leaky bucket", udp("rate = '1000/s'\nalgorithm = 'leaky-bucket'")),
        row("fine clock", standard_with("clock = 'fine'")),
        row("bytes", udp("rate = '1Mbit/s'")),
        row("connections", tcp("count = 'connections'")).of(Kind::Syn),
        row("per subnet", standard_with("per = 'subnet'")),
        row("per destination", standard_with("per = 'destination'")),
        row("per port", ports("'port'")).ports(1000),
        row("per source and port", ports("['source', 'port']")).sources(16).ports(1000),
        fair_total.sources(1024),
        fair_total.sources(SPOOFED),
        fair_total.sources(SPOOFED).cpus(2),
        row("random total", total("main", "rate = '200k/s'\nshed = 'random'")),
        open_total.sources(1024),
        open_total.sources(1024).cpus(2),
        row("fleet total", total("main", "rate = '200k/s'\nscope = 'fleet'") + FLEET),
        row("fleet, per source", standard_with("scope = 'fleet'") + FLEET),
        row("warm-up", standard_with("warmup = '10s'")),
        row("observe", standard_with("action = 'observe'")),
        row("reject", tcp("count = 'connections'\naction = 'reject'")).of(Kind::Syn),
        row("SYN cookie", every_segment("action = 'challenge'")).of(Kind::Syn).sources(SPOOFED),
        row("truncated answer", drop("action = 'challenge'")).of(Kind::Query).sources(SPOOFED),
        row("stray segment", every_segment("state = 'invalid'")).of(Kind::Ack).sources(SPOOFED),
        stacked.sources(SPOOFED).skewed(),
        realistic.sources(SPOOFED).skewed(),
    ]
}

pub fn rule(name: &str, keys: &str) -> String {
    format!("[[rule]]\nname = '{name}'\n{keys}\n")
}

/// The standard rule, named `main`, and others that its traffic does not match.
pub fn rules(count: u16) -> String {
    let other = |n| rule(&format!("other-{n}"), &format!("match = 'udp/{}'\nrate = '1000/s'", 20_000 + n));
    rule("main", STANDARD) + &(1..count).map(other).collect::<String>()
}

pub fn config(rules: &str) -> String {
    format!("interfaces = ['{DEVICE}']\n{rules}")
}

#[derive(Clone, Copy)]
enum Kind {
    Datagram,
    Query,
    Syn,
    Ack,
}

#[derive(Clone)]
pub struct Workload {
    policy: &'static str,
    /// The configuration file, less its interfaces.
    pub rules: String,
    /// How many prefixes are in the list file.
    pub listed: u32,
    pub ipv6: bool,
    kind: Kind,
    pub port: u16,
    /// Packets go to this many ports, from `port` up.
    pub ports: u32,
    pub sources: u32,
    /// A few sources send most of the packets.
    pub skewed: bool,
    pub cpus: usize,
}

impl Workload {
    /// UDP over IPv4 to `PORT`, from 1,024 sources alike, on one CPU.
    pub fn new(policy: &'static str, rules: String) -> Self {
        let (ipv6, kind, skewed) = (false, Kind::Datagram, false);
        Self { policy, rules, listed: 0, ipv6, kind, port: PORT, ports: 1, sources: 1024, skewed, cpus: 1 }
    }

    pub fn sources(&self, sources: u32) -> Self {
        Self { sources, ..self.clone() }
    }

    fn skewed(self) -> Self {
        Self { skewed: true, ..self }
    }

    pub fn ipv6(self) -> Self {
        Self { ipv6: true, ..self }
    }

    fn of(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    fn port(self, port: u16) -> Self {
        Self { port, ..self }
    }

    fn ports(self, ports: u32) -> Self {
        Self { ports, ..self }
    }

    fn cpus(self, cpus: usize) -> Self {
        Self { cpus, ..self }
    }

    pub fn name(&self) -> String {
        let plural = if self.sources == 1 { "" } else { "s" };
        let parts = [
            Some(self.policy.to_owned()),
            self.ipv6.then(|| "IPv6".to_owned()),
            Some(format!("{} source{plural}", grouped(self.sources.into()))),
            self.skewed.then(|| "skewed".to_owned()),
            (self.ports > 1).then(|| format!("{} ports", grouped(self.ports.into()))),
            (self.cpus > 1).then(|| format!("{} CPUs", self.cpus)),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    pub fn frame(&self) -> Vec<u8> {
        let source: IpAddr = if self.ipv6 { CLIENT_V6.into() } else { CLIENT_V4.into() };
        match self.kind {
            Kind::Query => Packet::udp(source, self.port).data(dns::QUERY).bytes(),
            Kind::Ack => Packet::tcp(source, self.port).bytes(),
            Kind::Syn => Packet::syn(source, self.port).bytes(),
            Kind::Datagram => Packet::udp(source, self.port).data(b"\xff\xff\xff\xffTSource Engine").bytes(),
        }
    }
}
