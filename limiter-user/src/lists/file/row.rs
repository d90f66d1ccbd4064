//! One row of a table, or one JSON object: cells that each have a name.

use smallvec::SmallVec;

use super::{
    Reading,
    cell::{self, find_address, is_address_like},
};
use crate::{
    config::{ListSelection, list},
    types::{addresses::AddressRange, text::quoted},
};

/// A row of the usual width needs no allocation.
pub type Cells<T> = SmallVec<T, 8>;

/// What a column's name says that it holds. Its cells have the last word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Column {
    Address,
    /// Names such as `prefix`, which are used for an address and for its length.
    AddressOrLength,
    LengthOrIgnored,
    Length,
    End,
    Remark,
    Other,
    /// The list names another column as that of its addresses.
    Ignored,
}

#[derive(Clone, Copy, Debug)]
pub struct Cell<'a> {
    pub name: &'a str,
    pub column: Column,
    pub text: &'a str,
}

impl Column {
    pub fn is_address(self) -> bool {
        matches!(self, Self::Address | Self::AddressOrLength)
    }

    /// `chosen` is the name of the column of addresses, if the list gives it.
    pub fn of(name: &str, chosen: Option<&str>) -> Self {
        match (Self::named(name), chosen) {
            (column, None) => column,
            (_, Some(chosen)) if name.trim().eq_ignore_ascii_case(chosen) => Self::Address,
            (Self::Address | Self::Other, _) => Self::Ignored,
            (Self::AddressOrLength, _) => Self::LengthOrIgnored,
            (column, _) => column,
        }
    }

    fn named(name: &str) -> Self {
        let mut letters = name.to_ascii_lowercase();
        letters.retain(|character| character.is_ascii_alphanumeric());
        // `End IP` is like `end`, and `ip_address` like `address`.
        let word = ["ipv4", "ipv6", "ip"].iter().find_map(|ip| letters.strip_prefix(ip).or(letters.strip_suffix(ip)));
        let word = word.unwrap_or(&letters);
        match ["address", "addr"].iter().find_map(|noun| word.strip_suffix(noun)).unwrap_or(word).trim_end_matches("ip")
        {
            "" if !letters.is_empty() => Self::Address,
            "s" | "addresses" | "network" | "host" | "range" | "start" | "first" | "from" | "begin" | "rangestart"
            | "iocvalue" => Self::Address,
            "prefix" | "cidr" | "subnet" | "netblock" => Self::AddressOrLength,
            "mask" | "netmask" | "subnetmask" | "prefixlen" | "prefixlength" | "masklen" | "masklength" | "bits" => {
                Self::Length
            }
            "end" | "last" | "to" | "stop" | "rangeend" => Self::End,
            "reason" | "scenario" | "comment" | "description" | "note" | "notes" | "remark" | "sblid" => Self::Remark,
            _ => Self::Other,
        }
    }
}

pub fn is_entry(text: &str) -> bool {
    text.split(cell::is_separator).next().is_some_and(is_address_like)
}

/// Says whether a row asks for no block of an address. CrowdSec and ThreatFox mix those in with the others.
pub fn is_no_block(cells: &[Cell]) -> bool {
    let is_any = |text: &str, words: &[&str]| words.iter().any(|word| text.eq_ignore_ascii_case(word));
    let is_other_scope = |text| is_any(text, &["country", "as", "username", "session"]);
    cells.iter().any(|&Cell { name, text, .. }| match name {
        "scope" => is_other_scope(text),
        "ip" => text.split_once(':').is_some_and(|(scope, _)| is_other_scope(scope)),
        "type" | "action" => is_any(text, &["captcha", "throttle"]),
        "simulated" => text == "true",
        "duration" | "expiration" => text.starts_with('-') && text.ends_with(['h', 'm', 's']),
        "ioc_type" => !text.starts_with("ip"),
        _ => false,
    })
}

/// Says whether these cells have the country, the AS number and the other values that the list asks for.
pub fn is_selected<'a>(cells: impl Iterator<Item = &'a Cell<'a>> + Clone, selection: &ListSelection) -> bool {
    let has = |names: &[&str], test: &dyn Fn(&str) -> bool| {
        cells
            .clone()
            .any(|cell| names.iter().any(|name| cell.name.trim().eq_ignore_ascii_case(name)) && test(cell.text))
    };
    let ListSelection { countries, asns, filters, .. } = selection;
    let is_country = |text: &str| countries.iter().any(|code| code.eq_ignore_ascii_case(text));
    let is_asn = |text: &str| list::asn(text.split(' ').next().unwrap_or("")).is_ok_and(|asn| asns.contains(&asn));
    let has_value = |column: &String| {
        let values = || filters.iter().filter(|(other, _)| other == column);
        has(&[column], &|text| values().any(|(_, value)| value.eq_ignore_ascii_case(text)))
    };
    (countries.is_empty() || has(&["country", "country_code", "cc"], &is_country))
        && (asns.is_empty() || has(&["asn", "as", "as_number", "autonomous_system_number"], &is_asn))
        && filters.iter().all(|(column, _)| has_value(column))
}

/// Gives a cell without the scope that CrowdSec puts before an address, or the port that ThreatFox puts after one.
fn bare<'a>(&Cell { name, column, text }: &Cell<'a>, has_port: bool) -> (Column, &'a str) {
    match text.split_once(':') {
        Some((scope, rest)) if name == "ip" && ["ip", "range"].contains(&&*scope.to_lowercase()) => (column, rest),
        _ if has_port && name == "ioc_value" => (column, text.rsplit_once(':').map_or(text, |(address, _)| address)),
        // Its tags and references name further addresses.
        _ if has_port => (Column::Ignored, text),
        _ => (column, text),
    }
}

/// Adds the entry of one row, and gives the place of its address.
pub fn add(number: usize, cells: &[Cell], Reading { list, numbers, .. }: &mut Reading) -> Result<usize, String> {
    let has_port = cells.iter().any(|cell| cell.name == "ioc_type" && cell.text == "ip:port");
    let cells: Cells<_> = cells.iter().map(|cell| bare(cell, has_port)).collect();
    let named = |kinds: &[Column]| cells.iter().position(|&(kind, text)| kinds.contains(&kind) && is_entry(text));
    let Some(place) = named(&[Column::Address, Column::AddressOrLength]).or_else(|| named(&[Column::Other])) else {
        let expected = cells.iter().find(|(kind, _)| kind.is_address());
        return Err(expected.and_then(|(_, text)| cell::parse(text).err()).unwrap_or("it has no address".into()));
    };
    let (written, mut remark) = (cells[place].1, "");
    let (mut range, rest) = cell::leading_entry(written)?;
    if !rest.trim().is_empty() {
        return Err(format!("{} is not one address, prefix or range", quoted(written)));
    }
    // A row may give a range in several ways, which must agree.
    let mut widen = |wider: AddressRange| match std::mem::replace(&mut range, wider) {
        before if cell::is_single(&before) || before == wider => Ok(()),
        before => Err(format!("it has both {before} and {wider}")),
    };
    let start = written.split(['/', '-']).next().unwrap_or("").trim();
    let mut following = None;
    for (index, &(kind, text)) in cells.iter().enumerate().filter(|&(index, _)| index != place) {
        let is_length = || text.trim_start_matches('/').parse::<u32>().is_ok();
        match kind {
            // Its row may have been cut short.
            Column::Length if text.is_empty() && start == written => return Err("it has no prefix length".into()),
            _ if text.is_empty() => {}
            Column::LengthOrIgnored if is_length() => {
                widen(cell::parse(&format!("{start}/{}", text.trim_start_matches('/')))?)?
            }
            Column::Ignored | Column::LengthOrIgnored => {}
            _ if cell::is_netmask(text) && kind != Column::End => widen(cell::parse(&format!("{start}/{text}"))?)?,
            Column::Length | Column::AddressOrLength if kind == Column::Length || is_length() => {
                widen(cell::parse(&format!("{start}/{}", text.trim_start_matches('/')))?)?;
            }
            Column::End if text.starts_with(|c: char| c.is_ascii_digit()) && !is_time(text) || is_entry(text) => {
                widen(cell::parse(&format!("{start}-{text}"))?)?;
            }
            // A sentence may mention an address.
            Column::Remark
                if !is_entry(text)
                    || text.contains(' ') && cell::leading_entry(text).is_ok_and(|(_, rest)| !rest.is_empty()) =>
            {
                remark = text
            }
            _ => match find_address(text) {
                Some(other) if other == written || other == start || is_host_name(other) => {}
                Some(other) if other.split('/').next() == Some(start) => widen(cell::parse(other)?)?,
                Some(other) => {
                    let other = quoted(other);
                    return Err(format!(
                        "two columns hold addresses, {written} and {other}; choose one with a list's `column`, or name them `start` and `end`"
                    ));
                }
                None => following = following.or((index == place + 1).then_some(text)),
            },
        }
    }
    following.into_iter().for_each(|text| numbers.note(number, &range, text));
    list.add(number, range, remark, 0).map(|()| place)
}

/// A column named `end` may say when a block ends.
fn is_time(text: &str) -> bool {
    let is_stamp = text.len() >= 8 && text.bytes().all(|byte| byte.is_ascii_digit());
    !is_address_like(text) && (is_stamp || text.contains(['-', '/', ' ']))
}

/// Reverse names often start with an address, as in `198.51.100.7.static.example.net`.
fn is_host_name(text: &str) -> bool {
    text.rsplit_once('.').is_some_and(|(_, last)| last.len() > 1 && last.bytes().all(|byte| byte.is_ascii_alphabetic()))
}
