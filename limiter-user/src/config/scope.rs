//! Which packets a rule applies to.

use std::net::{IpAddr, SocketAddr};

use limiter_ebpf::net::address::Family;

use super::{
    Addresses, Conditions, Problem, Protocol, Traffic, key,
    section::{EMPTY, Section},
};
use crate::types::{addresses::AddressRange, text::some};

/// An empty list leaves its side open.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scope {
    pub traffic: Vec<Traffic>,
    pub from: Addresses,
    pub to: Addresses,
    pub except: Addresses,
    pub conditions: Conditions,
    /// A packet that is in one of these is not in this.
    pub unless: Vec<Scope>,
}

/// Says whether the list of a name holds an address.
pub trait ListMembers {
    fn holds(&self, list: &str, address: IpAddr) -> bool;
}

fn holds(addresses: &Addresses, address: IpAddr, members: &impl ListMembers) -> bool {
    addresses.ranges.iter().any(|range| range.contains(&AddressRange::from(address)))
        || addresses.lists.iter().any(|list| members.holds(list, address))
}

impl Scope {
    pub(super) fn read(section: &Section) -> Result<Self, Problem> {
        let all = section.each(key::MATCH, |text| Ok(text.eq_ignore_ascii_case("all")))? == [true];
        let traffic = if all { Vec::new() } else { section.some(key::MATCH, Traffic::parse)? };
        let exception = |section: &Section| match Self::read(section)? {
            _ if section.is_empty() => Err(section.problem(key::UNLESS, "a table with no condition leaves no packet")),
            exception => Ok(exception),
        };
        let scope = Self {
            from: Addresses::read(section, key::FROM)?,
            to: Addresses::read(section, key::TO)?,
            except: Addresses::read(section, key::EXCEPT)?,
            conditions: Conditions::read(section, &traffic)?,
            unless: (section.sections(key::UNLESS, key::UNLESS, key::OF_UNLESS)?.iter().map(exception))
                .collect::<Result<_, _>>()?,
            traffic,
        };
        let has = |side: &Addresses, family| {
            side.ranges.is_empty() || !side.lists.is_empty() || side.ranges.iter().any(|range| range.family == family)
        };
        if scope.has_conditions()
            && !Family::BOTH.iter().any(|&family| has(&scope.from, family) && has(&scope.to, family))
        {
            return Err(section.problem(key::TO, "it is of another family than `from`, so no packet has both"));
        }
        for (key, addresses) in [(key::FROM, &scope.from), (key::TO, &scope.to)] {
            if addresses.is_empty() && section.has(key) {
                return Err(section.problem(key, EMPTY));
            }
        }
        Ok(scope)
    }

    /// Gives the names of the lists that it refers to.
    pub fn lists(&self) -> impl Iterator<Item = &String> {
        let scopes = std::iter::once(self).chain(&self.unless);
        scopes.flat_map(|scope| [&scope.from, &scope.to, &scope.except]).flat_map(|addresses| &addresses.lists)
    }

    /// Says whether it has any condition besides its traffic and its addresses.
    pub fn has_conditions(&self) -> bool {
        self.conditions != Conditions::default() || !self.unless.is_empty()
    }

    /// Says whether it, or one of its exceptions, names some of these ports and no others along with them.
    pub fn singles_out(&self, ports: &Traffic) -> bool {
        std::iter::once(self).chain(&self.unless).flat_map(|scope| &scope.traffic).any(|own| own.is_within(ports))
    }

    /// Gives a bit for each of the management ranges that it names a port of, counted from one.
    pub fn named(&self, management: &[Traffic]) -> u16 {
        let named = (1..).zip(management).filter(|(_, range)| self.traffic.iter().any(|own| own.shares_a_port(range)));
        named.map(|(number, _)| 1 << number).sum()
    }

    /// Gives its own conditions, and those of its exceptions.
    pub fn all_conditions(&self) -> impl Iterator<Item = &Conditions> {
        std::iter::once(self).chain(&self.unless).map(|scope| &scope.conditions)
    }

    pub fn names_udp(&self) -> bool {
        self.conditions.suit(Protocol::Udp) && self.traffic.iter().any(|traffic| traffic.protocol == Protocol::Udp)
    }

    pub fn has_tcp(&self) -> bool {
        self.conditions.suit(Protocol::Tcp)
            && (self.traffic.is_empty() || self.traffic.iter().any(|traffic| traffic.protocol == Protocol::Tcp))
    }

    /// Says whether it takes in TCP to a socket, which may be bound to any address.
    pub fn serves(&self, socket: SocketAddr, members: &impl ListMembers) -> bool {
        let traffic = Traffic { protocol: Protocol::Tcp, ports: Some(socket.port()..=socket.port()) };
        self.traffic.iter().any(|own| own.overlaps(&traffic))
            && (self.to.is_empty() || socket.ip().is_unspecified() || holds(&self.to, socket.ip(), members))
    }

    pub fn admits(&self, source: IpAddr, members: &impl ListMembers) -> bool {
        (self.from.is_empty() || holds(&self.from, source, members)) && !holds(&self.except, source, members)
    }

    /// Says whether some protocol and port is in both.
    pub fn shares_traffic(&self, other: &Self) -> bool {
        let shared = |own: &Traffic| other.traffic.iter().any(|theirs| own.overlaps(theirs));
        self.traffic.is_empty() || other.traffic.is_empty() || self.traffic.iter().any(shared)
    }

    /// Gives one line for people, like `udp/53 from 10.0.0.0/8 +2`.
    pub fn summary(&self) -> String {
        let mut parts = vec![if self.traffic.is_empty() { "all".into() } else { some(&self.traffic, 3) }];
        let sides = [(key::FROM, &self.from), (key::TO, &self.to), (key::EXCEPT, &self.except)];
        parts.extend(sides.iter().filter(|(_, side)| !side.is_empty()).map(|(word, side)| format!("{word} {side}")));
        parts.extend(self.conditions.summary());
        if !self.unless.is_empty() {
            let all: Vec<_> = self.unless.iter().map(|scope| format!("({})", scope.summary())).collect();
            parts.push(format!("{} {}", key::UNLESS, some(&all, 2)));
        }
        parts.join(" ")
    }
}
