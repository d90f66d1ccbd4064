//! Rows under a header, and JSON objects, which are rows that each bring their own.

use std::borrow::Cow;

use serde_json::Value;
use smallvec::SmallVec;

use super::{
    Fault, List,
    cell::{self, Numbers, find_address, is_address_like},
    lines,
};
use crate::types::{addresses::AddressRange, text::quoted};

const DELIMITERS: [u8; 4] = *b",;\t|";

/// A row of the usual width needs no allocation.
type Cells<T> = SmallVec<[T; 8]>;

/// What a column's name says that it holds. Its cells have the last word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Column {
    Address,
    /// Names such as `prefix`, which are used for an address and for its length.
    AddressOrLength,
    Length,
    End,
    Remark,
    Other,
}

impl Column {
    fn named(name: &str) -> Self {
        let mut letters = name.to_ascii_lowercase();
        letters.retain(|character| character.is_ascii_alphanumeric());
        // `End IP` is like `end`, and `ip_address` like `address`.
        let word = ["ipv4", "ipv6", "ip"].iter().find_map(|ip| letters.strip_prefix(ip).or(letters.strip_suffix(ip)));
        let word = word.unwrap_or(&letters);
        match ["address", "addr"].iter().find_map(|noun| word.strip_suffix(noun)).unwrap_or(word).trim_end_matches("ip")
        {
            "" if !letters.is_empty() => Self::Address,
            "s" | "addresses" | "network" | "host" | "range" | "start" | "first" | "from" | "begin" | "rangestart" => {
                Self::Address
            }
            "prefix" | "cidr" | "subnet" | "netblock" => Self::AddressOrLength,
            "mask" | "netmask" | "subnetmask" | "prefixlen" | "prefixlength" | "masklen" | "masklength" | "bits" => {
                Self::Length
            }
            "end" | "last" | "to" | "stop" | "rangeend" => Self::End,
            "reason" | "comment" | "description" | "note" | "notes" | "remark" | "sblid" => Self::Remark,
            _ => Self::Other,
        }
    }
}

/// Adds the entry of one row, and gives the place of its address.
fn row(number: usize, cells: &[(Column, &str)], list: &mut List, numbers: &mut Numbers) -> Result<usize, String> {
    let is_entry = |text: &str| text.split(cell::is_separator).next().is_some_and(is_address_like);
    let named = |kinds: &[Column]| cells.iter().position(|&(kind, text)| kinds.contains(&kind) && is_entry(text));
    let Some(place) = named(&[Column::Address, Column::AddressOrLength]).or_else(|| named(&[Column::Other])) else {
        let expected = cells.iter().find(|(kind, _)| [Column::Address, Column::AddressOrLength].contains(kind));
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
                Some(other) if other == written || other == start => {}
                Some(other) if other.split('/').next() == Some(start) => widen(cell::parse(other)?)?,
                Some(other) => {
                    let other = quoted(other);
                    return Err(format!(
                        "two columns hold addresses, {written} and {other}; keep one, or name them `start` and `end`"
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

/// Reads a line that is a JSON object.
pub fn object(number: usize, line: &str, list: &mut List, numbers: &mut Numbers) -> Result<(), String> {
    let object: serde_json::Map<_, _> =
        serde_json::from_str(line).map_err(|_| format!("{} is not a JSON object", quoted(line)))?;
    let texts = object.values().map(|value| match value {
        Value::Null => Cow::from(""),
        Value::String(text) => text.trim().into(),
        other => other.to_string().into(),
    });
    let texts: Cells<_> = texts.collect();
    if object.get("type").is_some_and(|kind| kind == "metadata")
        && texts.iter().all(|text| find_address(text).is_none())
    {
        return Ok(());
    }
    let cells: Cells<_> = object.keys().map(|key| Column::named(key)).zip(texts.iter().map(AsRef::as_ref)).collect();
    row(number, &cells, list, numbers).map(drop)
}

fn reader(delimiter: u8, text: &str) -> csv::Reader<&[u8]> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes())
}

fn first_record(delimiter: u8, text: &str) -> Option<csv::StringRecord> {
    reader(delimiter, text).into_records().next()?.ok()
}

pub struct ColumnNames {
    delimiter: u8,
    names: csv::StringRecord,
}

impl ColumnNames {
    /// Takes `line` as the header of `rest`, if it names a column of addresses or stands above one with a name of its
    /// own.
    pub fn of(line: &str, rest: &str) -> Option<Self> {
        let next = lines::split(rest)
            .map(lines::trim)
            .find(|line| !line.starts_with('#') && line.contains(char::is_alphanumeric));
        let candidates =
            DELIMITERS.iter().filter_map(|&delimiter| Some(Self { delimiter, names: first_record(delimiter, line)? }));
        let header = candidates.rev().max_by_key(|header| header.names.len())?;
        let is_address = |name| [Column::Address, Column::AddressOrLength].contains(&Column::named(name));
        let below = next
            .and_then(|next| first_record(header.delimiter, next))
            .filter(|cells| cells.len() == header.names.len());
        let is_word = |name: &str| name.trim().starts_with(char::is_alphabetic) && !name.contains(['.', ':']);
        let stands_above = |cells: csv::StringRecord| {
            cells.len() > 1
                && cells.iter().zip(&header.names).any(|(cell, name)| is_address_like(cell.trim()) && is_word(name))
        };
        (header.names.iter().any(is_address) || below.is_some_and(stands_above)).then_some(header)
    }

    /// Adds the rows of `text`, which follows line `above`. Gives a fault that shows only in all of them together.
    pub fn read(&self, text: &str, above: usize, list: &mut List) -> Result<Option<Fault>, Fault> {
        let columns: Vec<_> = self.names.iter().map(Column::named).collect();
        let line_end = if text.contains('\n') { '\n' } else { '\r' };
        let (mut reader, mut record) = (reader(self.delimiter, text), csv::StringRecord::new());
        let (mut number, mut counted, mut numbers, mut usual_place) = (above + 1, 0, Numbers::default(), None);
        while reader.read_record(&mut record).map_err(|error| (number, error.to_string()))? {
            // The reader's own count is off where lines are blank or end in CRLF.
            let start = record.position().map_or(counted, |position| position.byte() as usize);
            let start = text.len() - text[start..].trim_start_matches(['\r', '\n']).len();
            number += text[counted..start].matches(line_end).count();
            counted = start;

            // An unclosed quote takes the rows after it into one cell.
            let swallows =
                |cell: &str| cell.split_once(['\n', '\r']).is_some_and(|(_, more)| find_address(more).is_some());
            if record.iter().any(swallows) {
                return Err((number, "a quote is not closed, so the rows after it would be lost".into()));
            }
            let cells = || record.iter().map(lines::trim);
            // Files that were joined repeat their header.
            let is_header = cells().eq(self.names.iter().map(lines::trim));
            if is_header || cells().all(str::is_empty) || lines::trim(&record[0]).starts_with('#') {
                continue;
            }
            let kinds = columns.iter().copied().chain(std::iter::repeat(Column::Other));
            let padded = cells().chain(std::iter::repeat("")).take(record.len().max(columns.len()));
            let cells: Cells<_> = kinds.zip(padded).collect();
            let mentions = |&(kind, text): &(Column, &str)| kind == Column::Remark && find_address(text).is_some();
            if cells[columns.len()..].iter().any(|(_, text)| !text.is_empty()) && cells.iter().any(mentions) {
                return Err((number, "it has more cells than the header, and looks like two rows".into()));
            }
            let place = row(number, &cells, list, &mut numbers).map_err(|why| (number, why))?;
            // Else a row that lacks its own address could give that of whoever reported it.
            if cells[place].0 == Column::Other
                && (*usual_place.get_or_insert(place) != place || columns.contains(&Column::Address))
            {
                return Err((number, format!("{} is not in the column of addresses", cells[place].1)));
            }
        }
        Ok(numbers.doubt())
    }
}
