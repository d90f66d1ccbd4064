//! The `icmp_type` key.

use std::fmt;

use limiter_ebpf::net::address::Family;

use crate::types::{
    Parsed,
    text::{nearest, quoted},
};

/// The number of a type in ICMP and in ICMPv6, where it has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IcmpType([Option<u8>; 2]);

/// The names are those of nftables, and then those of iptables.
const NAMES: [(&str, [Option<u8>; 2]); 25] = [
    ("echo-reply", [Some(0), Some(129)]),
    ("destination-unreachable", [Some(3), Some(1)]),
    ("source-quench", [Some(4), None]),
    ("redirect", [Some(5), Some(137)]),
    ("echo-request", [Some(8), Some(128)]),
    ("router-advertisement", [Some(9), Some(134)]),
    ("router-solicitation", [Some(10), Some(133)]),
    ("time-exceeded", [Some(11), Some(3)]),
    ("parameter-problem", [Some(12), Some(4)]),
    ("timestamp-request", [Some(13), None]),
    ("timestamp-reply", [Some(14), None]),
    ("info-request", [Some(15), None]),
    ("info-reply", [Some(16), None]),
    ("address-mask-request", [Some(17), None]),
    ("address-mask-reply", [Some(18), None]),
    ("packet-too-big", [None, Some(2)]),
    ("mld-listener-query", [None, Some(130)]),
    ("mld-listener-report", [None, Some(131)]),
    ("mld-listener-done", [None, Some(132)]),
    ("nd-neighbor-solicit", [None, Some(135)]),
    ("nd-neighbor-advert", [None, Some(136)]),
    ("mld2-listener-report", [None, Some(143)]),
    ("ping", [Some(8), Some(128)]),
    ("pong", [Some(0), Some(129)]),
    ("ttl-exceeded", [Some(11), Some(3)]),
];

impl IcmpType {
    pub const ECHO_REQUEST: Self = Self([Some(8), Some(128)]);

    /// A name stands for its type in each family, and a number for that number in both.
    pub fn parse(text: &str) -> Parsed<Self> {
        let word = text.to_lowercase().replace('_', "-");
        let named = NAMES.iter().find(|(name, _)| *name == word).map(|&(_, numbers)| numbers);
        named.or_else(|| word.parse().ok().map(|number| [Some(number); 2])).map(Self).ok_or_else(|| {
            let hint = nearest(&word, NAMES.iter().map(|&(name, _)| name)).unwrap_or_default();
            format!("{} is not a number up to 255 or the name of a type; did you mean {hint}?", quoted(text))
        })
    }

    pub fn number(self, family: Family) -> Option<u8> {
        self.0[family.index()]
    }
}

impl fmt::Display for IcmpType {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match NAMES.iter().find(|(_, numbers)| *numbers == self.0) {
            Some((name, _)) => formatter.write_str(name),
            None => self.0[0].unwrap_or_default().fmt(formatter),
        }
    }
}
