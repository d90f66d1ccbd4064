//! Numbers and ranges of them: ports, lengths and hop limits.

use std::ops::RangeInclusive;

use super::section::words;
use crate::types::{Parsed, text::quoted};

pub type Numbers = RangeInclusive<u16>;

/// Reads `53`, `1000-2000`, `1000:2000`, `<=60` or `>1400`.
fn range(text: &str, noun: &str, most: u16, example: &str) -> Parsed<Numbers> {
    let number = |text: &str| text.parse::<u16>().ok().filter(|&number| number <= most);
    let bounds = match text.split_at(text.find(|c| !"<>=".contains(c)).unwrap_or(0)) {
        ("<=", rest) => number(rest).map(|last| (0, last)),
        ("<", rest) => number(rest).and_then(|end| Some((0, end.checked_sub(1)?))),
        (">=", rest) => number(rest).map(|first| (first, most)),
        (">", rest) => number(rest).filter(|&before| before < most).map(|before| (before + 1, most)),
        _ => {
            let (first, last) = text.split_once(['-', ':', '–']).unwrap_or((text, text));
            number(first).zip(number(last))
        }
    };
    match bounds {
        Some((first, last)) if first <= last => Ok(first..=last),
        Some((first, last)) => Err(format!("the {noun}s {first}-{last} run backwards; write {last}-{first}")),
        None => Err(format!("{} is not a {noun} from 0 to {most}, or a range like {example}", quoted(text))),
    }
}

pub fn ports(text: &str) -> Parsed<Numbers> {
    range(text, "port", u16::MAX, "27000-27100")
}

pub fn lengths(text: &str) -> Parsed<Numbers> {
    range(text, "length", u16::MAX, "1000-1500")
}

pub fn ttls(text: &str) -> Parsed<Numbers> {
    range(text, "hop count", u8::MAX.into(), "1-9")
}

/// Makes a parser of several ranges. A space may follow a sign such as `<=`.
pub fn several(parse: impl Fn(&str) -> Parsed<Numbers>) -> impl Fn(&str) -> Parsed<Vec<Numbers>> {
    move |text| {
        let text = ["<", ">", "="].iter().fold(text.to_owned(), |text, sign| text.replace(&format!("{sign} "), sign));
        words(&text).iter().map(|word| parse(word)).collect()
    }
}

pub fn shown(range: &Numbers) -> String {
    let (first, last) = (range.start(), range.end());
    if first == last { first.to_string() } else { format!("{first}-{last}") }
}
