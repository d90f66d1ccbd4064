//! Protocols and ports: the `match` key.

use std::{fmt, ops::RangeInclusive};

use super::{
    Problem,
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

const PROTOCOLS: [(&str, Protocol); 6] = [
    ("tcp", Protocol::Tcp),
    ("udp", Protocol::Udp),
    ("icmp", Protocol::Icmp),
    ("gre", Protocol::Other(47)),
    ("esp", Protocol::Other(50)),
    ("sctp", Protocol::Other(132)),
];

/// A protocol, or a range of its destination ports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Traffic {
    pub protocol: Protocol,
    pub ports: Option<RangeInclusive<u16>>,
}

impl Traffic {
    /// Reads `udp/53`, `tcp/80,443`, `53/udp` or several of those.
    pub fn parse(text: &str) -> Parsed<Vec<Self>> {
        let is_port = |text: &str| text.starts_with(|c: char| c.is_ascii_digit());
        let mut all: Vec<Self> = Vec::new();
        for word in words(text) {
            let (protocol, ports) = match word
                .split_once('/')
                .or_else(|| word.split_once(':').filter(|_| !is_port(&word)))
            {
                Some((ports, name)) if is_port(ports) && !is_port(name) => (keyword(&PROTOCOLS)(name)?, Some(ports)),
                Some((name, ports)) => (keyword(&PROTOCOLS)(name)?, Some(ports)),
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
            if ports.is_some() && !matches!(protocol, Protocol::Tcp | Protocol::Udp) {
                return Err(format!("{} has a port, but only tcp and udp take one", quoted(&word)));
            }
            all.push(Self { protocol, ports: ports.map(port_range).transpose()? });
        }
        if all.is_empty() { Err("expected a protocol, like udp/53, tcp or icmp".into()) } else { Ok(all) }
    }

    pub(super) fn list(section: &Section, key: &str) -> Result<Vec<Self>, Problem> {
        Ok(section.each(key, Self::parse)?.concat())
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.shares_a_port(other) || self.protocol == other.protocol && (self.ports.is_none() || other.ports.is_none())
    }

    /// Says whether both name ports, and share one.
    pub fn shares_a_port(&self, other: &Self) -> bool {
        let (Some(ours), Some(theirs)) = (&self.ports, &other.ports) else { return false };
        self.protocol == other.protocol && ours.start() <= theirs.end() && theirs.start() <= ours.end()
    }
}

fn port_range(text: &str) -> Parsed<RangeInclusive<u16>> {
    let (first, last) = text.split_once(['-', ':', '–']).unwrap_or((text, text));
    match (first.parse(), last.parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        (Ok(first), Ok(last)) => Err(format!("the ports {first}-{last} run backwards; write {last}-{first}")),
        _ => Err(format!("{} is not a port from 0 to 65535, or a range like 27000-27100", quoted(text))),
    }
}

impl fmt::Display for Traffic {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let name = PROTOCOLS.iter().find(|(_, protocol)| *protocol == self.protocol).map_or("?", |(name, _)| name);
        match &self.ports {
            None => write!(formatter, "{name}"),
            Some(ports) if ports.start() == ports.end() => write!(formatter, "{name}/{}", ports.start()),
            Some(ports) => write!(formatter, "{name}/{}-{}", ports.start(), ports.end()),
        }
    }
}
