//! Which packets a rule applies to.

use super::key;
use std::net::{IpAddr, SocketAddr};

use super::{Problem, Protocol, Traffic, section::Section};
use crate::types::addresses::AddressRange;

/// An empty list leaves its side open.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scope {
    pub traffic: Vec<Traffic>,
    pub from: Vec<AddressRange>,
    pub to: Vec<AddressRange>,
    pub except: Vec<AddressRange>,
}

fn holds(ranges: &[AddressRange], address: IpAddr) -> bool {
    ranges.iter().any(|range| range.contains(&address.into()))
}

impl Scope {
    pub(super) fn read(section: &Section) -> Result<Self, Problem> {
        let all = section.each(key::MATCH, |text| Ok(text.eq_ignore_ascii_case("all")))? == [true];
        let scope = Self {
            traffic: if all { Vec::new() } else { Traffic::list(section, key::MATCH)? },
            from: section.words(key::FROM, str::parse)?,
            to: section.words(key::TO, str::parse)?,
            except: section.words(key::EXCEPT, str::parse)?,
        };
        for (key, empty) in [
            (key::MATCH, scope.traffic.is_empty() && !all),
            (key::FROM, scope.from.is_empty()),
            (key::TO, scope.to.is_empty()),
        ] {
            if empty && section.has(key) {
                return Err(
                    section.problem(key, "an empty list could mean everything or nothing; fill it or remove it")
                );
            }
        }
        Ok(scope)
    }

    /// Gives a bit for each of the management ranges that it names a port of, counted from one.
    pub fn named(&self, management: &[Traffic]) -> u16 {
        let named = (1..).zip(management).filter(|(_, range)| self.traffic.iter().any(|own| own.shares_a_port(range)));
        named.map(|(number, _)| 1 << number).sum()
    }

    pub fn has_tcp(&self) -> bool {
        self.traffic.is_empty() || self.traffic.iter().any(|traffic| traffic.protocol == Protocol::Tcp)
    }

    /// Says whether it takes in TCP to a socket, which may be bound to any address.
    pub fn serves(&self, socket: SocketAddr) -> bool {
        let traffic = Traffic { protocol: Protocol::Tcp, ports: Some(socket.port()..=socket.port()) };
        self.traffic.iter().any(|own| own.overlaps(&traffic))
            && (self.to.is_empty() || socket.ip().is_unspecified() || holds(&self.to, socket.ip()))
    }

    pub fn admits(&self, source: IpAddr) -> bool {
        (self.from.is_empty() || holds(&self.from, source)) && !holds(&self.except, source)
    }

    /// Says whether some protocol and port is in both.
    pub fn shares_traffic(&self, other: &Self) -> bool {
        let shared = |own: &Traffic| other.traffic.iter().any(|theirs| own.overlaps(theirs));
        self.traffic.is_empty() || other.traffic.is_empty() || self.traffic.iter().any(shared)
    }

    /// Gives one line for people, like `udp/53 from 10.0.0.0/8 +2`.
    pub fn summary(&self) -> String {
        fn some<T: ToString>(items: &[T], shown: usize) -> String {
            let list = items.iter().take(shown).map(T::to_string).collect::<Vec<_>>().join(",");
            if items.len() > shown { format!("{list} +{}", items.len() - shown) } else { list }
        }
        let mut summary = if self.traffic.is_empty() { "all".into() } else { some(&self.traffic, 3) };
        for (word, ranges) in [(key::FROM, &self.from), (key::TO, &self.to), (key::EXCEPT, &self.except)] {
            if !ranges.is_empty() {
                summary += &format!(" {word} {}", some(ranges, 1));
            }
        }
        summary
    }
}
