//! Protocols and ports: the `match` key.

use std::{fmt, ops::RangeInclusive};

use limiter_ebpf::net::{
    packet::{ICMP, ICMPV6, IGMP, TCP, UDP, VRRP},
    parse::AUTHENTICATION,
};

use super::{
    Problem, numbers,
    section::{Section, keyword, words},
};
use crate::types::{Parsed, text::quoted};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Tcp,
    Udp,
    /// This is ICMP and ICMPv6.
    Icmp,
    /// The ports of such a protocol, if it has any, are not read.
    Other(u8),
}

const PROTOCOLS: [(&str, Protocol); 9] = [
    ("tcp", Protocol::Tcp),
    ("udp", Protocol::Udp),
    ("icmp", Protocol::Icmp),
    ("icmpv6", Protocol::Other(ICMPV6)),
    ("igmp", Protocol::Other(IGMP)),
    ("gre", Protocol::Other(47)),
    ("esp", Protocol::Other(50)),
    ("vrrp", Protocol::Other(VRRP)),
    ("sctp", Protocol::Other(132)),
];

impl Protocol {
    fn numbered(text: &str) -> Parsed<Self> {
        match text.parse().map_err(|_| format!("{} is not a protocol number from 0 to 255", quoted(text)))? {
            TCP => Ok(Self::Tcp),
            UDP => Ok(Self::Udp),
            AUTHENTICATION => Err("a packet with an authentication header counts by the protocol inside it".into()),
            other => Ok(Self::Other(other)),
        }
    }

    pub fn has_ports(self) -> bool {
        matches!(self, Self::Tcp | Self::Udp)
    }

    pub fn is_icmp(self) -> bool {
        matches!(self, Self::Icmp | Self::Other(ICMP | ICMPV6))
    }
}

/// A protocol, or a range of its destination ports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Traffic {
    pub protocol: Protocol,
    pub ports: Option<RangeInclusive<u16>>,
}

impl Traffic {
    /// Reads `udp/53`, `tcp/80,443`, `53/udp`, `ip/47` or several of those.
    pub fn parse(text: &str) -> Parsed<Vec<Self>> {
        let is_port = |text: &str| text.starts_with(|c: char| c.is_ascii_digit());
        let mut all: Vec<Self> = Vec::new();
        let mut by_number = false;
        for word in words(text) {
            by_number = word.to_lowercase().starts_with("ip/") || by_number && word.parse::<u32>().is_ok();
            let (protocol, ports) = match word
                .split_once('/')
                .or_else(|| word.split_once(':').filter(|_| !is_port(&word)))
            {
                Some((ip, number)) if ip.eq_ignore_ascii_case("ip") => (Protocol::numbered(number)?, None),
                Some((ports, name)) if is_port(ports) && !is_port(name) => (keyword(&PROTOCOLS)(name)?, Some(ports)),
                Some((name, ports)) => (keyword(&PROTOCOLS)(name)?, Some(ports)),
                // In `ip/47,50` the second number is a protocol too.
                None if is_port(&word) && by_number => (Protocol::numbered(&word)?, None),
                None if is_port(&word) => {
                    let ambiguous = || format!("{} names no protocol; write udp/{word} or tcp/{word}", quoted(&word));
                    let last = all.pop().ok_or_else(ambiguous)?;
                    let protocol = last.protocol;
                    // In `udp 53` the port narrows the protocol before it.
                    all.extend(last.ports.is_some().then_some(last));
                    (protocol, Some(word.as_str()))
                }
                None => (keyword(&PROTOCOLS)(&word)?, None),
            };
            if ports.is_some() && !protocol.has_ports() {
                return Err(format!("{} has a port, but only tcp and udp take one", quoted(&word)));
            }
            all.push(Self { protocol, ports: ports.map(numbers::ports).transpose()? });
        }
        if all.is_empty() { Err("expected a protocol, like udp/53, tcp or icmp".into()) } else { Ok(all) }
    }

    pub(super) fn list(section: &Section, key: &str) -> Result<Vec<Self>, Problem> {
        Ok(section.each(key, Self::parse)?.concat())
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.shares_a_port(other) || self.protocol == other.protocol && (self.ports.is_none() || other.ports.is_none())
    }

    /// Says whether it names ports, and all of them are the other's.
    pub fn is_within(&self, other: &Self) -> bool {
        let (Some(ours), Some(theirs)) = (&self.ports, &other.ports) else { return false };
        self.protocol == other.protocol && theirs.contains(ours.start()) && theirs.contains(ours.end())
    }

    /// Says whether both name ports, and share one.
    pub fn shares_a_port(&self, other: &Self) -> bool {
        let (Some(ours), Some(theirs)) = (&self.ports, &other.ports) else { return false };
        self.protocol == other.protocol && ours.start() <= theirs.end() && theirs.start() <= ours.end()
    }
}

impl fmt::Display for Traffic {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let name = PROTOCOLS.iter().find(|(_, protocol)| *protocol == self.protocol).map(|(name, _)| *name);
        match (self.protocol, name, &self.ports) {
            (Protocol::Other(number), None, _) => write!(formatter, "ip/{number}"),
            (_, name, None) => formatter.write_str(name.unwrap_or_default()),
            (_, name, Some(ports)) => write!(formatter, "{}/{}", name.unwrap_or_default(), numbers::shown(ports)),
        }
    }
}
