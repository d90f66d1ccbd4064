//! Databases in MaxMind's format: its own, and those of DB-IP, IPinfo and others.

use anyhow::{Result, anyhow, ensure};
use limiter_ebpf::net::address::Family;
use maxminddb::{LookupResult, PathElement, Reader, WithinOptions};
use rustc_hash::FxHashMap;

use super::Reading;
use crate::{
    config::{ListSelection, list},
    types::{addresses::AddressRange, error::Hinted},
};

/// The metadata follow this, within the last 128 KiB.
const MARKER: &[u8] = b"\xab\xcd\xefMaxMind.com";

/// Where records keep their country. That of the registration counts only where no location is known.
const COUNTRY: [&[&str]; 4] =
    [&["country", "iso_code"], &["country_code"], &["country"], &["registered_country", "iso_code"]];
const ASN: [&[&str]; 3] = [&["autonomous_system_number"], &["traits", "autonomous_system_number"], &["asn"]];

pub fn is_database(bytes: &[u8]) -> bool {
    bytes[bytes.len().saturating_sub(128 << 10)..].windows(MARKER.len()).any(|window| window == MARKER)
}

/// Adds the networks of the list's countries and AS numbers.
pub fn read(bytes: &[u8], Reading { list, selection, .. }: &mut Reading) -> Result<()> {
    ensure!(
        selection.is_geographic(),
        Hinted::new("it is a MaxMind database").fix("give it a [[list]] with a `country` or an `asn`")
    );
    let reader = Reader::from_source(bytes)?;
    // A tree has one more leaf than nodes. A damaged one could lead back into itself.
    let most = reader.metadata().node_count as usize + 1;
    // Many networks share one record.
    let mut is_wanted = FxHashMap::default();
    for (seen, found) in reader.networks(WithinOptions::default().include_networks_without_data())?.enumerate() {
        ensure!(seen <= most, "its tree is damaged");
        let found = found?;
        if found
            .offset()
            .is_some_and(|offset| *is_wanted.entry(offset).or_insert_with(|| is_selected(&found, selection)))
        {
            let network = found.network()?;
            let range = AddressRange::prefix(Family::of(network.ip()), network.ip().into(), network.prefix());
            list.add(0, range, "", 0).map_err(|why| anyhow!(why))?;
        }
    }
    Ok(())
}

fn is_selected(found: &LookupResult<&[u8]>, ListSelection { countries, asns, .. }: &ListSelection) -> bool {
    let path = |keys: &[&'static str]| Vec::from_iter(keys.iter().map(|&key| PathElement::Key(key)));
    let text = |keys| found.decode_path::<&str>(&path(keys)).ok().flatten();
    let number = |keys| found.decode_path::<u32>(&path(keys)).ok().flatten().or_else(|| list::asn(text(keys)?).ok());
    let is_country = |code: &str| countries.iter().any(|wanted| wanted == code);
    (countries.is_empty() || COUNTRY.into_iter().find_map(text).is_some_and(is_country))
        && (asns.is_empty() || ASN.into_iter().find_map(number).is_some_and(|asn| asns.contains(&asn)))
}
