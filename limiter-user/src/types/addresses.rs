//! Addresses, prefixes and ranges, all as ranges.

use std::{fmt, net::IpAddr, str::FromStr};

use ipnet::IpNet;
use limiter_ebpf::net::address::{Address, Family, SourceKind};
use serde::{Deserialize, Serialize};

use super::text::quoted;

/// Both ends are included. An IPv4 range ends with all ones below its 32 bits, so that ranges which touch do so in
/// both families alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct AddressRange {
    pub family: Family,
    pub first: Address,
    pub last: Address,
}

impl std::hash::Hash for AddressRange {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        (self.family, self.first.bits(), self.last.bits()).hash(state);
    }
}

impl AddressRange {
    /// Gives the prefix of this length that holds `address`.
    pub fn prefix(family: Family, address: Address, length: u8) -> Self {
        let host = u128::MAX.checked_shr(length.into()).unwrap_or(0);
        let [first, last] = [address.bits() & !host, address.bits() | host].map(Address::from_bits);
        Self { family, first, last }
    }

    /// Gives the one source that `address` belongs to, under a rule's prefix lengths for IPv4 and IPv6.
    pub fn source(family: Family, address: Address, lengths: [u8; 2]) -> Self {
        Self::prefix(family, address, SourceKind::of(family, address).length(lengths))
    }

    /// Gives the ends of an IPv4 range, which large lists keep in place of the whole.
    pub fn narrow(&self) -> Option<[u32; 2]> {
        (self.family == Family::V4).then(|| [self.first, self.last].map(|end| (end.high >> 32) as u32))
    }

    pub fn from_narrow([first, last]: [u32; 2]) -> Self {
        let [first, last] = [u128::from(first) << 96, u128::from(last) << 96 | u128::MAX >> 32].map(Address::from_bits);
        Self { family: Family::V4, first, last }
    }

    /// Gives the kind of source that a ban of this range is looked up for.
    pub fn source_kind(&self) -> SourceKind {
        SourceKind::of(self.family, self.first)
    }

    /// Gives what is left of it without `holes`, which are sorted.
    pub fn without<'a>(self, holes: impl IntoIterator<Item = &'a Self>) -> Vec<Self> {
        let (mut parts, mut next) = (Vec::new(), Some(self.first.bits()));
        let mut keep =
            |first, last| parts.push(Self { first: Address::from_bits(first), last: Address::from_bits(last), ..self });
        for hole in holes.into_iter().filter(|hole| hole.overlaps(&self)) {
            let Some(first) = next else { break };
            if first < hole.first.bits() {
                keep(first, hole.first.bits() - 1);
            }
            next = hole.last.bits().checked_add(1).map(|after| after.max(first));
        }
        next.filter(|&first| first <= self.last.bits()).into_iter().for_each(|first| keep(first, self.last.bits()));
        parts
    }

    /// Gives the length, if the range is a prefix.
    pub fn length(&self) -> Option<u8> {
        let length = (self.first.bits() ^ self.last.bits()).leading_zeros() as u8;
        (*self == Self::prefix(self.family, self.first, length)).then_some(length)
    }

    pub fn contains(&self, other: &Self) -> bool {
        self.family == other.family && self.first <= other.first && other.last <= self.last
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.family == other.family && self.first <= other.last && other.first <= self.last
    }
}

pub fn bits(family: Family) -> u8 {
    if family == Family::V4 { 32 } else { 128 }
}

impl From<IpAddr> for AddressRange {
    fn from(address: IpAddr) -> Self {
        Self::prefix(Family::of(address), address.into(), bits(Family::of(address)))
    }
}

fn address(text: &str) -> Option<IpAddr> {
    let text = text.trim();
    text.strip_prefix('[').and_then(|inner| inner.strip_suffix(']')).unwrap_or(text).parse().ok()
}

fn range(text: &str) -> Result<AddressRange, &'static str> {
    const UNKNOWN: &str = "is not an address, a prefix like 192.0.2.0/24 or a range like 192.0.2.1-192.0.2.9";
    if let Some((network, length)) = text.split_once('/') {
        let written = address(network).ok_or(UNKNOWN)?;
        let length = length.trim().parse().ok().or_else(|| ipnet::ip_mask_to_prefix(address(length)?).ok());
        let net = length.and_then(|length| IpNet::new(written, length).ok());
        let length = net.ok_or("has no valid prefix length: up to 32 for IPv4, and 128 for IPv6")?.prefix_len();
        // A dual-stack server logs its IPv4 clients as ::ffff:a.b.c.d.
        let (network, length) = match written.to_canonical() {
            mapped if mapped != written && length >= 96 => (mapped, length - 96),
            _ => (written, length),
        };
        Ok(AddressRange::prefix(Family::of(network), network.into(), length))
    } else {
        let single = |text| address(text).map(|address| AddressRange::from(address.to_canonical())).ok_or(UNKNOWN);
        let Some((first, last)) = text.split_once(['-', '–']) else { return single(text) };
        let (first, last) = (single(first)?, single(last)?);
        if first.family != last.family || first > last {
            return Err("ends before it starts, or mixes IPv4 and IPv6");
        }
        Ok(AddressRange { last: last.last, ..first })
    }
}

impl FromStr for AddressRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        range(text).map_err(|why| {
            let padded =
                !text.contains(':') && text.split(['.', '/', '-']).any(|part| part.len() > 1 && part.starts_with('0'));
            let why = if padded { "has leading zeros, which could be decimal or octal; leave them out" } else { why };
            format!("{} {why}", quoted(text))
        })
    }
}

impl fmt::Display for AddressRange {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let first = self.first.ip(self.family);
        match self.length() {
            Some(length) if length == bits(self.family) => write!(formatter, "{first}"),
            Some(length) => write!(formatter, "{first}/{length}"),
            None => write!(formatter, "{first}-{}", self.last.ip(self.family)),
        }
    }
}

impl From<AddressRange> for String {
    fn from(range: AddressRange) -> Self {
        range.to_string()
    }
}

impl TryFrom<String> for AddressRange {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
