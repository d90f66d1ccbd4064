//! Block lists. They lie where the floods' sources do, so that the traffic reaches every part of a list.

use std::{
    fmt::{self, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use anyhow::Result;
use limiter_tests::instance::Instance;

/// The list file, in the instance's folder.
pub const FILE: &str = "list.txt";

/// Prefix lengths, and how many entries in a thousand have each. As in public feeds, most are single hosts.
const MIX_V4: [(u8, usize); 5] = [(32, 900), (30, 25), (28, 25), (24, 49), (20, 1)];
const MIX_V6: [(u8, usize); 5] = [(128, 350), (64, 575), (60, 25), (56, 49), (52, 1)];

pub struct Prefix {
    pub first: IpAddr,
    length: u8,
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.first, self.length)
    }
}

/// The start of a random prefix of this length.
fn draw(random: &mut fastrand::Rng, ipv6: bool, length: u8) -> IpAddr {
    let number = random.u32(..1 << 30);
    if ipv6 {
        let bits = (0x2001_0db8_4000_0000 + u128::from(number)) << 64 | u128::from(random.u64(..));
        Ipv6Addr::from_bits(bits & !0 << (128 - length)).into()
    } else {
        Ipv4Addr::from_bits((0x0b00_0000 + number) & !0 << (32 - length)).into()
    }
}

/// The same list on every run.
pub fn list(count: u32, ipv6: bool) -> impl Iterator<Item = Prefix> {
    let mut random = fastrand::Rng::with_seed(1);
    let mix = if ipv6 { MIX_V6 } else { MIX_V4 };
    let lengths = mix.into_iter().flat_map(|(length, share)| std::iter::repeat_n(length, share)).cycle();
    lengths.take(count as usize).map(move |length| Prefix { first: draw(&mut random, ipv6, length), length })
}

pub fn write(instance: &Instance, count: u32, ipv6: bool) -> Result<()> {
    let mut text = String::new();
    list(count, ipv6).try_for_each(|prefix| writeln!(text, "{prefix}"))?;
    instance.write(FILE, &text)
}
