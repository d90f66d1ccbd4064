//! Goes through a file's lines, and tells its form from them.

use super::{
    Fault, List,
    cell::{self, Numbers, find_address, is_separator},
    ipset::Dump,
    table::{self, ColumnNames},
};
use crate::types::{addresses::AddressRange, text::quoted};

/// This is how many lines of title may stand above a header.
const MAX_TITLE: usize = 10;

pub fn split(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive(if text.contains('\n') { '\n' } else { '\r' })
}

/// Files that were joined keep their byte order marks.
pub fn trim(line: &str) -> &str {
    line.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

/// Adds the entries of `text` to `list`. Gives a fault that shows only in the file as a whole, if there is one.
pub fn read(text: &str, list: &mut List) -> Result<Option<Fault>, Fault> {
    // Lines that are no entry are a title if a header follows them, and faults if not.
    let mut title: Vec<Fault> = Vec::new();
    let (mut offset, mut numbers, mut dump, mut commented_out) = (0, Numbers::default(), Dump::default(), None);
    for (number, raw) in (1..).zip(split(text)) {
        offset += raw.len();
        let line = trim(raw);
        let read = if line.contains('\r') {
            // What follows it would pass for part of a remark.
            Err("it has a carriage return inside it; save the file with one kind of line end".into())
        } else if is_comment(line) {
            let cell = line.strip_prefix(';').and_then(|rest| rest.trim_start_matches(';').split(';').next());
            if commented_out.is_none() && cell.is_some_and(|cell| cell::parse(cell).is_ok() && cell == cell.trim()) {
                commented_out = Some((number, "it could be a comment or a row of a table; add a header".to_owned()));
            }
            continue;
        } else if line.starts_with('{') {
            table::object(number, line, list, &mut numbers)
        } else if let Some(outcome) = dump.line(number, line) {
            outcome.map_err(|why| (number, why))?;
            continue;
        } else {
            plain(number, line, list, &mut numbers)
        };
        let Err(why) = read else { if list.is_empty() || title.is_empty() { continue } else { break } };
        let is_title = list.is_empty() && dump.is_empty() && !line.contains('\r') && find_address(line).is_none();
        if let Some(header) = ColumnNames::of(line, &text[offset..]).filter(|_| is_title) {
            return header.read(&text[offset..], number, list);
        }
        if is_title && is_former_comment(raw) {
            continue;
        }
        title.push((number, why + hint(line)));
        if !is_title || title.len() > MAX_TITLE {
            break;
        }
    }
    if let Some(fault) = title.into_iter().next() {
        return Err(fault);
    }
    dump.finish(list)?;
    Ok(numbers.doubt().or(commented_out.filter(|_| list.is_empty())))
}

/// Reads an entry, and perhaps a remark.
fn plain(number: usize, line: &str, list: &mut List, numbers: &mut Numbers) -> Result<(), String> {
    let (range, rest) = cell::leading_entry(line)?;
    if !rest.is_empty() {
        let uncommented = rest.split('#').next().unwrap_or("");
        // A semicolon starts a comment, or another cell.
        let (bare, cells) = uncommented.split_once(';').unwrap_or((uncommented, ""));
        let mut cells = cells.split([';', ',', '|', '\t']).filter_map(|cell| words(cell).next());
        if let Some(second) = find_address(bare).or_else(|| cells.find_map(find_address)) {
            let second = quoted(second);
            return Err(format!(
                "{range} and {second} could be two entries or a range; join them with -, or write one to a line"
            ));
        }
        if let Some(name) = words(bare).next().filter(|_| is_sinkhole(&range)) {
            return Err(format!(
                "this is a hosts file, which lists names such as {}, and limiter needs addresses",
                quoted(name)
            ));
        }
        words(uncommented).take(1).for_each(|word| numbers.note(number, &range, word));
    }
    let remark = rest.trim_start_matches(|c| is_separator(c) || matches!(c, '-' | '–' | '/'));
    list.add(number, range, remark.trim_matches('"'), 0)
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(is_separator).filter(|word| !word.is_empty())
}

/// Says where a hosts file sends the names that it blocks.
fn is_sinkhole(range: &AddressRange) -> bool {
    let address = range.first.ip(range.family);
    cell::is_single(range) && (address.is_unspecified() || address.is_loopback())
}

/// Also an empty line, or a spreadsheet's empty row.
pub fn is_comment(line: &str) -> bool {
    line.starts_with(['#', ';'])
        || line.starts_with("//")
        || line.chars().all(|c| c.is_whitespace() || ",\"".contains(c))
}

/// What a spreadsheet makes of a comment that began with a semicolon: an empty cell, and then words.
fn is_former_comment(line: &str) -> bool {
    let is_numeric = |word: &str| word.contains(['.', ':']) && word.contains(|c: char| c.is_ascii_digit());
    line.trim_start_matches('"').starts_with([',', ';', '\t'])
        && words(line).count() > 1
        && !words(line).any(is_numeric)
}

/// Says how to mend a line that is not wrong, but in a form that is not read.
fn hint(line: &str) -> &'static str {
    if matches!(line, "[" | "{") || line.starts_with("[\"") || line.starts_with("[{") {
        "; give JSON one entry to a line, as `jq -c '.[]'` does"
    } else if !line.starts_with('{')
        && words(line).position(cell::is_address_like).is_some_and(|place| place > 0 || line.starts_with(is_separator))
        && cell::leading_entry(line).is_err()
    {
        "; start the line with its address, or add a header that names that column `address`"
    } else {
        ""
    }
}
