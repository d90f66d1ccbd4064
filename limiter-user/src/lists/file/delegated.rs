//! The delegated statistics of the regional registries: `registry|country|type|start|size|date|status|holder`.

use std::{collections::HashSet, net::Ipv4Addr};

use super::{Fault, Reading, cell, lines};
use crate::types::{addresses::AddressRange, text::quoted};

struct Record<'a> {
    country: &'a str,
    kind: &'a str,
    start: &'a str,
    /// The number of IPv4 addresses or AS numbers, or the length of an IPv6 prefix.
    size: u32,
    /// The extended form gives each holder an id, which holds within its registry.
    holder: Option<(&'a str, &'a str)>,
}

/// Says whether one of the first few lines is a summary or a record.
pub fn starts(text: &str) -> bool {
    let is_record =
        |line: &str| line.split('|').count() >= 6 && matches!(line.split('|').nth(2), Some("asn" | "ipv4" | "ipv6"));
    lines::split(text).take(3).any(is_record)
}

/// Gives the records that have been handed out, each with its line.
fn records(text: &str, first: usize) -> impl Iterator<Item = Result<(usize, Record<'_>), Fault>> {
    let lines = (first..).zip(lines::split(text).map(lines::trim)).filter(|(_, line)| !lines::is_comment(line));
    lines.filter_map(|(number, line)| match *Vec::from_iter(line.split('|')) {
        [_, _, _, _, _, "summary", ..] | [_, _, _, _, _, _, "available" | "reserved" | "ietf" | "iana", ..] => None,
        [version, _, _, _, _, _, _] if version.starts_with(|first: char| first.is_ascii_digit()) => None,
        [
            registry,
            country,
            kind @ ("asn" | "ipv4" | "ipv6"),
            start,
            size,
            _,
            "allocated" | "assigned" | "legacy",
            ref rest @ ..,
        ] if size.parse::<u32>().is_ok() => {
            let holder = rest.first().filter(|id| !id.is_empty()).map(|&id| (registry, id));
            Some(Ok((number, Record { country, kind, start, size: size.parse().ok()?, holder })))
        }
        _ => Some(Err((number, format!("{} is not a record of a registry's statistics", quoted(line))))),
    })
}

/// Adds the blocks of the list's countries. For its AS numbers, it adds the blocks that have the same holders.
pub fn read(text: &str, first: usize, Reading { list, selection, .. }: &mut Reading) -> Result<(), Fault> {
    if !selection.is_geographic() {
        return Err((
            first,
            "these are a registry's statistics; give them a [[list]] with a `country` or an `asn`".into(),
        ));
    }
    let mut holders = HashSet::new();
    for record in records(text, first).take_while(|_| !selection.asns.is_empty()) {
        let (number, Record { kind, start, size, holder, .. }) = record?;
        let has = |asn: &u32| start.parse().ok().and_then(|first| asn.checked_sub(first)).is_some_and(|at| at < size);
        if kind == "asn" && selection.asns.iter().any(has) {
            holders.insert(holder.ok_or((number, "only the extended statistics tie blocks to AS numbers".to_owned()))?);
        }
    }
    for record in records(text, first) {
        let (number, record) = record?;
        let is_of_country = selection.countries.iter().any(|code| code == record.country);
        if record.kind != "asn"
            && (is_of_country || selection.countries.is_empty())
            && (record.holder.is_some_and(|holder| holders.contains(&holder)) || selection.asns.is_empty())
        {
            record.range().and_then(|range| list.add(number, range, record.country, 0)).map_err(|why| (number, why))?;
        }
    }
    Ok(())
}

impl Record<'_> {
    fn range(&self) -> Result<AddressRange, String> {
        let Self { kind, start, size, .. } = *self;
        if kind == "ipv6" {
            return cell::parse(&format!("{start}/{size}"));
        }
        let first = start.parse::<Ipv4Addr>().ok();
        let last = first.and_then(|first| first.to_bits().checked_add(size.checked_sub(1)?));
        let last = last.ok_or_else(|| format!("there are no {size} addresses from {}", quoted(start)))?;
        format!("{start}-{}", Ipv4Addr::from_bits(last)).parse()
    }
}
