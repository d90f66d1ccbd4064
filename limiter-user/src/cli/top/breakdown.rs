//! Breaks the daemon's samples down by one field of their packets.

use std::{
    collections::{BTreeMap, HashMap},
    time::Instant,
};

use clap::ValueEnum;
use limiter_ebpf::{
    abi::sample::Sample,
    net::packet::{ICMP, ICMPV6, Part, Selector, TCP, UDP},
};
use serde::Serialize;

use crate::{
    config::{SUBNET_PREFIXES, TcpFlags},
    types::{addresses::AddressRange, text::short},
};

pub const LISTED: usize = 100;
/// With fewer samples than this, an estimate could be one of a million spoofed sources that was drawn by luck.
pub const CREDIBLE: u64 = 8;
/// A turn counts this many values of a field. Any more come from a flood in which none is common.
const COUNTED: usize = 1 << 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum By {
    Source,
    Subnet,
    Port,
    SourcePort,
    Length,
    Flags,
}

impl By {
    /// Sources have a table of their own.
    pub const FIELDS: [Self; 5] = [Self::Subnet, Self::Port, Self::SourcePort, Self::Length, Self::Flags];

    pub fn next(self) -> Self {
        Self::value_variants().get(self as usize + 1).copied().unwrap_or(Self::Source)
    }

    pub fn columns(self) -> [&'static str; 6] {
        let name = ["SOURCE", "SUBNET", "PORT", "SOURCE PORT", "LENGTH", "TCP FLAGS"][self as usize];
        [name, "SHARE", "", "PASSED/s", "DROPPED/s", "BITS/s"]
    }

    fn value(self, Sample { packet, .. }: &Sample) -> Option<FieldValue> {
        let selector = packet.selector;
        Some(match self {
            Self::Source | Self::Subnet => {
                FieldValue::Subnet(AddressRange::source(packet.family, packet.source, SUBNET_PREFIXES))
            }
            Self::Port if selector.is_syn() => FieldValue::Port(Selector::tcp(selector.port()).0),
            Self::Port => FieldValue::Port(selector.0),
            Self::SourcePort if selector.is_udp() => FieldValue::Port(Selector::udp(packet.source_port).0),
            Self::SourcePort => FieldValue::Port(selector.is_tcp().then(|| Selector::tcp(packet.source_port))?.0),
            Self::Length => FieldValue::Length(packet.length),
            Self::Flags => {
                FieldValue::Flags((selector.is_tcp() && packet.part != Part::FOLLOWING).then_some(packet.flags)?)
            }
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum FieldValue {
    Subnet(AddressRange),
    /// It is a [`Selector`].
    Port(u32),
    Length(u32),
    Flags(u8),
}

impl FieldValue {
    fn text(self) -> String {
        match self {
            Self::Subnet(subnet) => subnet.to_string(),
            Self::Port(selector) => traffic(Selector(selector)),
            Self::Length(length) => length.to_string(),
            Self::Flags(0) => "none".into(),
            Self::Flags(set) => TcpFlags { set, clear: 0 }.to_string(),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct FieldRow {
    pub value: String,
    pub passed_per_second: u64,
    pub dropped_per_second: u64,
    pub bits_per_second: u64,
    /// Of all packets.
    pub share: f64,
    pub estimated: bool,
}

impl FieldRow {
    pub fn cells(&self) -> [String; 6] {
        let number = |count| format!("{}{}", if self.estimated && count > 0 { "~" } else { "" }, short(count));
        let [passed, dropped, bits] =
            [self.passed_per_second, self.dropped_per_second, self.bits_per_second].map(number);
        [self.value.clone(), format!("{:.1}%", 100.0 * self.share), String::new(), passed, dropped, bits]
    }
}

#[derive(Clone, Copy, Default)]
struct Tally {
    /// Those that passed, and those that were dropped.
    packets: [u64; 2],
    bytes: u64,
    samples: u64,
}

pub struct Breakdown {
    began: Instant,
    packets: u64,
    fields: [HashMap<FieldValue, Tally>; By::FIELDS.len()],
}

impl Breakdown {
    pub fn new() -> Self {
        Self { began: Instant::now(), packets: 0, fields: Default::default() }
    }

    pub fn add(&mut self, sample: &Sample) {
        let weight = u64::from(sample.weight);
        self.packets += weight;
        for (by, tallies) in By::FIELDS.into_iter().zip(&mut self.fields) {
            let Some(value) = by.value(sample).filter(|value| tallies.len() < COUNTED || tallies.contains_key(value))
            else {
                continue;
            };
            let tally = tallies.entry(value).or_default();
            tally.packets[usize::from(!sample.passes())] += weight;
            (tally.bytes, tally.samples) = (tally.bytes + weight * u64::from(sample.packet.length), tally.samples + 1);
        }
    }

    /// Gives the most common values of each field since the last turn.
    pub fn turn(&mut self) -> BTreeMap<By, Vec<FieldRow>> {
        let Self { began, packets: all, fields } = std::mem::replace(self, Self::new());
        let (sum, seconds) = (|tally: &Tally| tally.packets[0] + tally.packets[1], began.elapsed().as_secs_f64());
        let row = |(value, tally): (FieldValue, Tally)| {
            let [passed_per_second, dropped_per_second, bits_per_second] =
                [tally.packets[0], tally.packets[1], 8 * tally.bytes]
                    .map(|count| (count as f64 / seconds).ceil() as u64);
            let (share, estimated) = (sum(&tally) as f64 / all as f64, sum(&tally) > tally.samples);
            FieldRow { value: value.text(), passed_per_second, dropped_per_second, bits_per_second, share, estimated }
        };
        let rows = |tallies: HashMap<_, _>| {
            let is_credible = |(_, tally): &(_, Tally)| tally.samples >= CREDIBLE || tally.samples == sum(tally);
            let mut top = Vec::from_iter(tallies.into_iter().filter(is_credible));
            top.sort_unstable_by_key(|(value, tally)| (std::cmp::Reverse(sum(tally)), *value));
            top.into_iter().take(LISTED).map(row).collect()
        };
        By::FIELDS.into_iter().zip(fields.map(rows)).collect()
    }
}

pub fn traffic(selector: Selector) -> String {
    match selector {
        _ if selector < Selector::tcp(0) => format!("udp/{}", selector.port()),
        _ if selector.is_syn() => format!("syn/{}", selector.port()),
        _ if selector < Selector::portless(0) => format!("tcp/{}", selector.port()),
        Selector::TOO_BIG_V4 | Selector::TOO_BIG_V6 => "icmp".into(),
        Selector(code) => match code as u8 {
            ICMP | ICMPV6 => "icmp".into(),
            TCP | UDP => "fragment".into(),
            protocol => format!("proto {protocol}"),
        },
    }
}
