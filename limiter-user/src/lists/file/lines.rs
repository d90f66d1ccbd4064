//! Goes through a file's lines, and tells its form from them.

use super::{
    Fault, Reading,
    cell::{self, find_address, is_separator},
    delegated,
    ipset::Dump,
    json, nftables,
    table::ColumnNames,
};
use crate::types::{addresses::AddressRange, text::quoted};

/// This is how many lines of title may stand above a header.
const MAX_TITLE: usize = 10;

pub fn split(text: &str) -> impl Iterator<Item = &str> {
    let (end, mut rest) = (if text.contains('\n') { b'\n' } else { b'\r' }, text);
    std::iter::from_fn(move || {
        let (line, after) = rest.split_at(memchr::memchr(end, rest.as_bytes()).map_or(rest.len(), |at| at + 1));
        rest = after;
        (!line.is_empty()).then_some(line)
    })
}

/// Files that were joined keep their byte order marks.
pub fn trim(line: &str) -> &str {
    line.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

/// Adds the entries of `text` to the list. Gives a fault that shows only in the file as a whole, if there is one.
pub fn read(text: &str, reading: &mut Reading) -> Result<Option<Fault>, Fault> {
    // Lines that are no entry are a title if a header follows them, and faults if not.
    let (mut title, mut comments): (Vec<Fault>, _) = Default::default();
    let (mut offset, mut json_end, mut dump, mut commented_out) = (0, 0, Dump::default(), None);
    let (chosen_column, chosen_set) = (reading.selection.column.as_deref(), reading.selection.ipset.as_deref());
    let mut follows_entry = false;
    for (number, whole) in (1..).zip(split(text)) {
        let start = json_end.clamp(offset, offset + whole.len());
        offset += whole.len();
        let (raw, from_here) = (&text[start..offset], &text[start..]);
        // Nearly every line of a large list is an entry alone, after others like it.
        if let Some(range) = cell::bare_entry(raw.trim_ascii_end()).filter(|_| follows_entry) {
            reading.list.add(number, range, "", 0).map_err(|why| (number, why))?;
            continue;
        }
        let (line, is_first) = (trim(raw), reading.list.is_empty() && dump.is_empty());
        let read = if is_comment(line) && !line.contains('\r') {
            let cell = line.strip_prefix(';').and_then(|rest| rest.trim_start_matches(';').split(';').next());
            if commented_out.is_none() && cell.is_some_and(|cell| cell::parse(cell).is_ok() && cell == cell.trim()) {
                commented_out = Some((number, "it could be a comment or a row of a table; add a header".to_owned()));
            }
            Vec::extend(&mut comments, line.strip_prefix('#').filter(|_| is_first).map(trim));
            continue;
        } else if line.contains('\r') {
            // What follows it would pass for part of a remark.
            Err("it has a carriage return inside it; save the file with one kind of line end".into())
        } else if json::starts(line) {
            let value = start + raw.find(line).unwrap_or(0);
            json_end = match json::read(&text[value..], number, reading)? {
                json::Outcome::Read(length) => value + length,
                json::Outcome::CutShort(fault) => return Ok(Some(fault)),
            };
            match text.get(json_end..offset).map(trim).filter(|rest| !rest.is_empty()) {
                Some(rest) => Err(format!("{} follows a JSON value", quoted(rest))),
                None => Ok(()),
            }
        } else if is_first && title.is_empty() && nftables::starts(line) {
            let cut_short = nftables::read(from_here, number, chosen_set, &mut dump)?;
            return Ok(cut_short.or(dump.finish(reading)?));
        } else if is_first && title.is_empty() && line.contains('|') && delegated::starts(from_here) {
            return delegated::read(from_here, number, reading).map(|()| None);
        } else if let Some(outcome) = dump.line(number, line, chosen_set) {
            outcome.map_err(|why| (number, why))?;
            continue;
        } else {
            plain(number, line, reading).inspect(|()| follows_entry = title.is_empty())
        };
        let Err(why) = read else { if reading.list.is_empty() || title.is_empty() { continue } else { break } };
        let may_be_row = reading.list.is_empty() && dump.is_empty() && !line.contains('\r') && json_end == 0;
        let is_title = may_be_row && find_address(line).is_none();
        // Some feeds have their header in a comment, which a line that names its column of addresses outranks.
        let own = ColumnNames::of(line, false, &text[offset..], chosen_column).filter(|_| is_title);
        let commented = |comment: &&str| ColumnNames::of(comment, true, from_here, chosen_column);
        let is_unnamed = may_be_row && title.is_empty() && !own.as_ref().is_some_and(ColumnNames::names_address);
        let header = match comments.iter().rev().take(if is_unnamed { MAX_TITLE } else { 0 }).find_map(commented) {
            Some(header) if own.is_none() || header.names_address() => Some((header, from_here, number - 1)),
            _ => own.map(|header| (header, &text[offset..], number)),
        };
        if let Some((header, rows, above)) = header {
            header.read(rows, above, reading)?;
            return Ok(dump.finish(reading)?.or(reading.numbers.doubt()));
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
    let absent = dump.finish(reading)?;
    Ok(absent.or(reading.numbers.doubt()).or(commented_out.filter(|_| reading.list.is_empty())))
}

/// Reads DShield's rows, which start with the first address, the last, and the prefix length that agrees with those.
fn netblock(line: &str) -> Option<AddressRange> {
    let mut words = words(line);
    let [first, last, length] = [words.next()?, words.next()?, words.next()?];
    cell::parse(&format!("{first}/{length}"))
        .ok()
        .filter(|&prefix| cell::parse(&format!("{first}-{last}")) == Ok(prefix))
}

/// Reads an entry, and perhaps a remark.
fn plain(number: usize, line: &str, Reading { list, selection, numbers }: &mut Reading) -> Result<(), String> {
    let (range, rest) = cell::leading_entry(line)?;
    if selection.picks_rows() {
        return Err(format!("it has no header to name its columns, so no entry has {selection}"));
    }
    if !rest.is_empty() {
        let uncommented = rest.split('#').next().unwrap_or("");
        // A semicolon starts a comment, or another cell.
        let (bare, cells) = uncommented.split_once(';').unwrap_or((uncommented, ""));
        let mut cells = cells.split([';', ',', '|', '\t']).filter_map(|cell| words(cell).next());
        if let Some(second) = find_address(bare).or_else(|| cells.find_map(find_address)) {
            if let Some(netblock) = netblock(line)
                .filter(|_| line.split([' ', '\t']).filter(|word| find_address(word).is_some()).count() == 2)
            {
                return list.add(number, netblock, "", 0);
            }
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
    if !line.starts_with('{')
        && words(line).position(cell::is_address_like).is_some_and(|place| place > 0 || line.starts_with(is_separator))
        && cell::leading_entry(line).is_err()
    {
        "; start the line with its address, or add a header that names that column `address`"
    } else {
        ""
    }
}
