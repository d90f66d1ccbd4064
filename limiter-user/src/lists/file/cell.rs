//! What one piece of a line is: an address, a mask, or something that could be taken for one.

use std::net::{IpAddr, Ipv4Addr};

use limiter_ebpf::net::address::Family;

use super::Fault;
use crate::types::{
    addresses::{AddressRange, bits},
    text::quoted,
};

/// What may stand between the two ends of a range, besides a dash.
const RANGE_WORDS: [&str; 5] = ["to", "through", "thru", "..", "~"];
const MASK_WORDS: [&str; 2] = ["netmask", "mask"];

pub fn is_separator(character: char) -> bool {
    character.is_whitespace() || matches!(character, ',' | ';' | '#' | '|' | '"')
}

/// Says whether a word is an address, a prefix or a range, or a damaged one. A date, a time and a version are not.
pub fn is_address_like(word: &str) -> bool {
    let word = word.trim_matches(|c: char| !c.is_alphanumeric() && c != ':');
    let start = word.split(['/', '-', '–', '%', ']']).next().unwrap_or("");
    let is_number = |part: &&[u8]| (1..=3).contains(&part.len()) && part.iter().all(u8::is_ascii_digit);
    let before_port = start.as_bytes().split(|&byte| byte == b':').next().unwrap_or_default();
    let dotted = before_port.split(|&byte| byte == b'.').take_while(is_number).count() >= 4;
    dotted || start.len() > 2 && start.parse::<IpAddr>().is_ok()
}

/// Gives the first word of a text that is like an address.
pub fn find_address(text: &str) -> Option<&str> {
    // Most remarks have neither of an address's signs.
    text.bytes().find(|byte| matches!(byte, b'.' | b':'))?;
    text.split(|c| is_separator(c) || matches!(c, '=' | '\'')).find(|word| is_address_like(word))
}

/// Reads an address, a prefix or a range, unless it looks like the end of a download that was cut short.
pub fn parse(text: &str) -> Result<AddressRange, String> {
    let range: AddressRange = text.parse()?;
    // To lose its last digits leaves a prefix's length under these, with bits set after it.
    let too_short = range.length().is_some_and(|length| length < if range.family == Family::V4 { 8 } else { 16 });
    let written =
        text.split_once('/').filter(|_| too_short).and_then(|(address, _)| address.parse::<AddressRange>().ok());
    if written.is_some_and(|written| written.first != range.first) {
        return Err(format!("{} would stand for all of {range}, and looks cut short", quoted(text)));
    }
    Ok(range)
}

/// Gives what [`parse`] does, but more quickly, for an address or a prefix about which there can be no doubt.
pub fn bare_entry(text: &str) -> Option<AddressRange> {
    let slash = text.bytes().rposition(|byte| byte == b'/');
    let address: IpAddr = text[..slash.unwrap_or(text.len())].parse().ok()?;
    let family = Family::of(address);
    let length = slash.map_or(Some(bits(family)), |at| text[at + 1..].parse().ok())?;
    ((16..=bits(family)).contains(&length) && address == address.to_canonical())
        .then(|| AddressRange::prefix(family, address.into(), length))
}

/// Gives a name without what tells its family, so that `bad` and `bad_ipv6` have the same.
pub fn family_stem(name: &str) -> String {
    let letters: String = name.to_lowercase().chars().filter(|c| !"46-_.".contains(*c)).collect();
    ["ipv", "inet", "ip", "v"].iter().fold(letters, |letters, word| letters.replace(word, ""))
}

pub fn is_single(range: &AddressRange) -> bool {
    range.length() == Some(bits(range.family))
}

/// Says whether a word is a netmask, such as 255.255.255.0. No host has such an address.
pub fn is_netmask(word: &str) -> bool {
    word.starts_with("255.") && word.parse::<Ipv4Addr>().is_ok_and(|mask| ipnet::ipv4_mask_to_prefix(mask).is_ok())
}

/// Gives the first word of a text, and the rest.
fn next_word(text: &str) -> (&str, &str) {
    let text = text.trim_start_matches(|c: char| c.is_whitespace() || c == '"');
    text.split_at(text.find(is_separator).unwrap_or(text.len()))
}

/// Gives the entry that a text starts with, in any of its spellings, and what follows it.
pub fn leading_entry(text: &str) -> Result<(AddressRange, &str), String> {
    let (first, rest) = next_word(text);
    if rest.is_empty() && !first.contains("..") {
        return Ok((parse(first)?, rest));
    }
    let joined = |first: &str, sign: char, second: &str| parse(&format!("{first}{sign}{second}"));
    if let Some((start, end)) = first.split_once("..").filter(|(_, end)| is_address_like(end)) {
        return Ok((joined(start, '-', end)?, rest));
    }

    // The sign may touch either word, or neither.
    let is_sign = |c: char| matches!(c, '-' | '–' | '/');
    let after = rest.trim_start();
    let (sign, after) = match (first.chars().last().filter(|&c| is_sign(c)), next_word(after)) {
        (Some(sign), _) => (Some(sign), after),
        _ if after.starts_with(is_sign) => (after.chars().next(), after.trim_start_matches(is_sign)),
        (_, (word, more)) if RANGE_WORDS.iter().any(|known| word.eq_ignore_ascii_case(known)) => (Some('-'), more),
        (_, (word, more)) if MASK_WORDS.iter().any(|known| word.eq_ignore_ascii_case(known)) => (Some('/'), more),
        _ => (None, rest.trim_start_matches(|c| is_separator(c) && c != '#')),
    };
    let (first, (second, more)) = (first.trim_end_matches(is_sign), next_word(after));
    let is_numeric = second.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    let is_hexadecimal = second.contains(':') && second.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b':');
    match sign {
        // A remark may start with a dash too.
        Some(sign) if is_numeric || is_address_like(second) || is_hexadecimal && first.contains(':') => {
            Ok((joined(first, sign, second)?, more))
        }
        None if is_netmask(second) => Ok((joined(first, '/', second)?, more)),
        _ => Ok((parse(first)?, rest)),
    }
}

/// Tells whether the numbers that follow addresses are their prefix lengths, or counts and the like.
#[derive(Default)]
pub struct Numbers {
    all: usize,
    fitting: usize,
    first: Option<Fault>,
}

impl Numbers {
    /// `word` follows the entry `range`, and is not known to be anything else.
    pub fn note(&mut self, line: usize, range: &AddressRange, word: &str) {
        let Some(number) = word.trim().trim_start_matches('/').parse::<u32>().ok().filter(|_| is_single(range)) else {
            return;
        };
        self.all += 1;
        // A count seldom happens to be a length at which the address is the first of its network.
        let length = u8::try_from(number).ok().filter(|length| (8..=bits(range.family)).contains(length));
        let Some(prefix) = length.map(|length| AddressRange::prefix(range.family, range.first, length)) else { return };
        self.fitting += usize::from(prefix.first == range.first);
        if prefix.first == range.first && !is_single(&prefix) {
            let why = || format!("{number} could be a prefix length; write {prefix}, or name the columns in a header");
            self.first.get_or_insert_with(|| (line, why()));
        }
    }

    pub fn doubt(&self) -> Option<Fault> {
        self.first.clone().filter(|_| 2 * self.fitting >= self.all)
    }
}
