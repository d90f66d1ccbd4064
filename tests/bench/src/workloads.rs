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
pub const SPOOFED: u32 = 2_000_000;

/// As many as the traffic can have, so that hardly one comes twice.
pub const RANDOM: u32 = 1 << 30;

/// The rule that the textbook limiter has compiled in.
const STANDARD: &str = "match = 'udp/9000'\nrate = '1000/s'\nburst = 100";

pub fn standard_with(keys: &str) -> String {
    rule("main", &format!("{STANDARD}\n{keys}"))
}

pub fn udp(keys: &str) -> String {
    rule("main", &format!("match = 'udp/9000'\n{keys}"))
}

/// The manual's starting policy: the standard rule with further keys, and these rates for a subnet and in total.
pub fn stacked(keys: &str, subnet: &str, total: &str) -> String {
    let shared = |per, rate| rule(per, &format!("match = 'udp/9000'\nper = '{per}'\nrate = '{rate}'"));
    standard_with(keys) + &shared("subnet", subnet) + &shared("total", total)
}

/// What [`crate::policies`] leaves out, and what the README's chart shows.
pub fn all() -> Vec<Workload> {
    let tcp = |keys: &str| rule("main", &format!("match = 'tcp/9000'\nrate = '1000/s'\nburst = 100\n{keys}"));
    let drop = |keys: &str| udp(&format!("rate = '0/s'\n{keys}"));
    let every_segment = |keys: &str| rule("main", &format!("match = 'tcp/9000'\nrate = '0/s'\n{keys}"));
    let crossing = |n| {
        let keys = format!("match = 'udp/9000'\nrate = '0/s'\nsource_port = {}\nlength = {}", 100 + n, 100 + n);
        rule(&format!("other-{n}"), &keys)
    };
    let named = format!("[[list]]\nname = 'some'\nfile = '{}'\n", prefixes::FILE) + &standard_with("except = '@some'");
    let banning = stacked("ban = { after = 5000, within = '10s', for = '1min' }", "10k/s", "200k/s");

    let row = Workload::new;
    let realistic = row("realistic policy", format!("block_files = '{}'\n{banning}", prefixes::FILE)).listing(100_000);
    let standard = row("token bucket", standard_with(""));
    vec![
        standard.sources(1),
        standard.sources(1024),
        standard.sources(65_536),
        standard.sources(SPOOFED),
        realistic.sources(1),
        realistic.sources(1024),
        realistic.sources(65_536),
        realistic.sources(SPOOFED),
        standard.sources(SPOOFED).skewed(),
        realistic.sources(SPOOFED).skewed(),
        row("no rule matches", standard_with("")).port(53),
        row("`protect` alone", "[protect]\nthreshold = '1G/s'".into()),
        row("no rules", String::new()),
        row("999 other rules", rules(1000)),
        row("63 rules with conditions on its port", standard_with("") + &(1..64).map(crossing).collect::<String>()),
        row("named list of a million", named).listing(1_000_000),
        row("ICMP, in the general program", rule("main", "match = 'icmp'\nrate = '1000/s'\nburst = 100"))
            .of(Kind::Ping),
        row("fine clock", standard_with("clock = 'fine'")),
        row("random total", udp("rate = '200k/s'\nper = 'total'\nshed = 'random'")),
        row("reject", tcp("count = 'connections'\naction = 'reject'")).of(Kind::Syn),
        row("SYN cookie", every_segment("action = 'challenge'")).of(Kind::Syn).sources(SPOOFED),
        row("truncated answer", drop("action = 'challenge'")).of(Kind::Query).sources(SPOOFED),
        row("stray segment", every_segment("state = 'invalid'")).of(Kind::Ack).sources(SPOOFED),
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
    Ping,
}

#[derive(Clone)]
pub struct Workload {
    pub policy: &'static str,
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

    pub fn listing(self, listed: u32) -> Self {
        Self { listed, ..self }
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

    pub fn port(self, port: u16) -> Self {
        Self { port, ..self }
    }

    pub fn ports(self, ports: u32) -> Self {
        Self { ports, ..self }
    }

    pub fn cpus(self, cpus: usize) -> Self {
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
            Kind::Ping => Packet::icmp(source, 8, 0).bytes(),
            Kind::Ack => Packet::tcp(source, self.port).bytes(),
            Kind::Syn => Packet::syn(source, self.port).bytes(),
            Kind::Datagram => Packet::udp(source, self.port).data(b"\xff\xff\xff\xffTSource Engine").bytes(),
        }
    }
}
