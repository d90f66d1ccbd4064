//! What the tests of several modules build their inputs with.

use std::net::{IpAddr, Ipv4Addr};

/// Gives source number `n`, in 100.64.0.0/10.
pub fn source(n: u32) -> IpAddr {
    Ipv4Addr::from_bits(0x6440_0000 + n).into()
}

/// Makes a configuration of rules named `a`, `b` and so on. A semicolon stands for a new line.
pub fn rules(all: &[&str]) -> String {
    let rule = |(name, keys): (char, &&str)| format!("[[rule]]\nname = '{name}'\n{}\n", keys.replace(';', "\n"));
    ('a'..).zip(all).map(rule).collect()
}
