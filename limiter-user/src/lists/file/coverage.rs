//! How much of the Internet an entry covers. Address space that nobody uses counts for nothing, so that lists of
//! bogons, which cover half of it with one entry, pass.

use limiter_ebpf::net::address::Family;

use super::List;
use crate::types::{addresses::AddressRange, error::Hinted};

/// Multicast and reserved addresses follow.
const UNICAST_V4_END: u128 = 224 << 120;
/// The first 16 bits, and the length, of the blocks from which the five registries have given out most of IPv6. Each
/// has wide gaps, which lists of bogons hold, so only a whole one counts.
const REGISTRY_BLOCKS: [(u128, u32); 6] =
    [(0x2001, 16), (0x2400, 12), (0x2600, 12), (0x2800, 12), (0x2a00, 12), (0x2c00, 12)];

/// Gives the share of its family's Internet that a range covers, from 0 to 1.
pub fn of(range: &AddressRange) -> f64 {
    let (first, last) = (range.first.bits(), range.last.bits());
    if range.family == Family::V4 {
        return (last.min(UNICAST_V4_END).saturating_sub(first) >> 96) as f64 / (UNICAST_V4_END >> 96) as f64;
    }
    let covered =
        REGISTRY_BLOCKS.iter().filter(|(top, length)| first <= top << 112 && top << 112 | u128::MAX >> length <= last);
    covered.count() as f64 / REGISTRY_BLOCKS.len() as f64
}

impl List {
    /// Refuses an entry that covers more than `most`. `fix` says how to load one that is meant.
    pub fn check_coverage(&self, most: f64, fix: &str) -> anyhow::Result<()> {
        let Some(entry) = self.entries().find(|entry| of(&entry.range) > most) else { return Ok(()) };
        let (range, percent) = (entry.range, (100.0 * of(&entry.range)).ceil());
        let family = if range.family == Family::V4 { "IPv4" } else { "IPv6" };
        let why = format!("{range} covers {percent}% of the {family} Internet");
        Err(Hinted::new(format!("{}: {why}", self.place(entry.line, ": line ")))
            .fix("fetch the list again")
            .fix(fix)
            .into())
    }
}
