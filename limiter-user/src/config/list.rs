//! Lists of addresses, as feeds publish them and as tools and spreadsheets save them.
//!
//! A line holds one address, prefix or range, and perhaps a remark. It may instead be a JSON object or a line of
//! `ipset save`. Under a header that names an address column, the rest of the file is a table.

use std::{
    io::Read,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};

use super::AddressRange;
use crate::{
    files, input,
    text::{grouped, printable, quoted},
};

/// The most entries in all lists together.
pub const MAX_ENTRIES: usize = 16_000_000;
pub const MAX_BYTES: u64 = 1 << 30;
/// How much is tried before the rest is read, so that what is no list at all is refused at once.
const HEAD_BYTES: u64 = 256 << 10;
const MAX_REMARK: usize = 200;
/// How many lines of title may stand above a header.
const MAX_TITLE: usize = 10;

const ADDRESS_NAMES: [&str; 16] = [
    "address",
    "addresses",
    "addr",
    "ip",
    "ips",
    "ipaddress",
    "ipaddr",
    "ipprefix",
    "ipv6prefix",
    "iprange",
    "cidr",
    "network",
    "prefix",
    "range",
    "subnet",
    "host",
];
const REMARK_NAMES: [&str; 7] = ["reason", "comment", "description", "note", "notes", "remark", "sblid"];

#[derive(Clone, Copy, Debug)]
struct Entry {
    range: AddressRange,
    line: u32,
    /// Where its remark ends in the list's text of remarks.
    remark_end: u32,
}

#[derive(Clone, Debug, Default)]
pub struct List {
    pub path: PathBuf,
    entries: Vec<Entry>,
    remarks: String,
}

/// What is wrong, and on which line.
type Fault = (usize, String);

fn located(path: &Path, (line, why): Fault) -> anyhow::Error {
    anyhow!("{}: line {line}: {why}", path.display())
}

impl List {
    pub fn read(path: &Path) -> Result<Self> {
        let open = || {
            let file = input::open_at_once(path)?;
            let metadata = file.metadata()?;
            // The daemon would wait on its writer, at every reload.
            ensure!(!metadata.file_type().is_fifo(), "it is a pipe\n  fix: save the list to a file, or use `block -`");
            ensure!(metadata.len() <= MAX_BYTES, "it is larger than the limit of {} MiB", MAX_BYTES >> 20);
            Ok(file)
        };
        Self::read_from(path, open().with_context(|| format!("cannot read {}", path.display()))?)
    }

    /// `path` names the input in messages.
    pub fn read_from(path: &Path, mut input: impl Read) -> Result<Self> {
        let failure = || format!("cannot read {}", path.display());
        let mut head = Vec::new();
        input.by_ref().take(HEAD_BYTES).read_to_end(&mut head).with_context(failure)?;
        if head.len() as u64 == HEAD_BYTES {
            let text = files::read_text(head.as_slice(), HEAD_BYTES)?;
            // A fault near the end may come of the cut.
            let sure = lines(&text).count().div_ceil(2);
            if let Some(fault) = Self::default().fill(&text).err().filter(|&(line, _)| line <= sure) {
                return Err(located(path, fault));
            }
        }
        Self::parse(path, &files::read_text(head.as_slice().chain(input), MAX_BYTES).with_context(failure)?)
    }

    pub fn parse(path: &Path, text: &str) -> Result<Self> {
        let mut list = Self { path: path.into(), ..Self::default() };
        list.fill(text).map_err(|fault| located(path, fault))?;
        list.entries.shrink_to_fit();
        Ok(list)
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn ranges(&self) -> impl Iterator<Item = AddressRange> {
        self.entries.iter().map(|entry| entry.range)
    }

    /// Each range with its line and its remark, which may be empty.
    pub fn entries(&self) -> impl Iterator<Item = (AddressRange, u32, &str)> {
        let starts = std::iter::once(0).chain(self.entries.iter().map(|entry| entry.remark_end as usize));
        self.entries
            .iter()
            .zip(starts)
            .map(|(entry, start)| (entry.range, entry.line, &self.remarks[start..entry.remark_end as usize]))
    }

    fn add(&mut self, line: usize, address: &str, remark: &str) -> Result<(), String> {
        let range = address.parse()?;
        if self.entries.len() == MAX_ENTRIES {
            return Err(format!("lists can hold {} entries", grouped(MAX_ENTRIES as u64)));
        }
        let room =
            self.entries.try_reserve(1).and_then(|()| self.remarks.try_reserve(3 * remark.len().min(MAX_REMARK)));
        room.map_err(|_| "out of memory")?;
        if !remark.is_empty() {
            self.remarks += &printable(&remark[..remark.floor_char_boundary(MAX_REMARK)]).replace('\n', " ");
        }
        self.entries.push(Entry { range, line: line as u32, remark_end: self.remarks.len() as u32 });
        Ok(())
    }

    fn fill(&mut self, text: &str) -> Result<(), Fault> {
        // Lines that are no entry are a title if a header follows them, and faults if not.
        let mut title: Vec<Fault> = Vec::new();
        let mut offset = 0;
        for (number, raw) in (1..).zip(lines(text)) {
            offset += raw.len();
            // Files that were joined keep their byte order marks.
            let line = raw.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
            let Err(why) = self.line(number, line) else {
                if self.is_empty() || title.is_empty() { continue } else { break }
            };
            if let Some(header) = Header::of(line).filter(|_| self.is_empty()) {
                return self.table(&header, &text[offset..], number);
            }
            if self.is_empty() && is_former_comment(raw) {
                continue;
            }
            title.push((number, why + hint(line)));
            if !self.is_empty() || title.len() > MAX_TITLE {
                break;
            }
        }
        title.into_iter().next().map_or(Ok(()), Err)
    }

    fn line(&mut self, number: usize, line: &str) -> Result<(), String> {
        // What follows it would pass for part of a remark.
        if line.contains('\r') {
            return Err("it has a carriage return inside it; save the file with one kind of line end".into());
        }
        if is_comment(line) {
            return Ok(());
        }
        if line.starts_with('{') {
            return self.json(number, line);
        }
        let line = match line.split_once(char::is_whitespace) {
            Some(("create" | "flush", _)) => return Ok(()),
            Some(("add", _)) if line.ends_with(" nomatch") => {
                return Err("`nomatch` takes an address out of a set; put it under `allow` instead".into());
            }
            Some(("add", rest)) => {
                rest.trim_start().split_once(char::is_whitespace).map_or(rest, |(_set, entry)| entry)
            }
            _ => line,
        };
        let (address, remark) = split(line);
        let second = split(remark).0;
        if second.contains(['.', ':'])
            && !line.contains('#')
            && let Ok(second) = second.parse::<AddressRange>()
        {
            let address = address.parse::<AddressRange>()?;
            return Err(format!(
                "two addresses could be two entries or a range; write {address}-{second}, or one to a line"
            ));
        }
        self.add(number, address, remark.strip_prefix("comment ").unwrap_or(remark).trim_matches('"'))
    }

    fn json(&mut self, number: usize, line: &str) -> Result<(), String> {
        let object: serde_json::Map<_, _> =
            serde_json::from_str(line).map_err(|_| format!("{} is not a JSON object", quoted(line)))?;
        let field = |names: &[&str]| {
            object.iter().filter(|(key, _)| is_named(key, names)).find_map(|(_, value)| value.as_str())
        };
        match field(&ADDRESS_NAMES) {
            Some(address) => self.add(number, address, field(&REMARK_NAMES).unwrap_or("")),
            None if object.get("type").is_some_and(|kind| kind == "metadata") => Ok(()),
            None => Err("the object has no `cidr`, `ip` or `address`".into()),
        }
    }

    /// `text` follows line `above`.
    fn table(&mut self, header: &Header, text: &str, above: usize) -> Result<(), Fault> {
        let mut reader = table_reader(header.delimiter, text);
        let mut record = csv::StringRecord::new();
        let (mut number, mut counted) = (above + 1, 0);
        while reader.read_record(&mut record).map_err(|error| (number, error.to_string()))? {
            // The reader's own count is off where lines are blank or end in CRLF.
            let start = record.position().map_or(counted, |position| position.byte() as usize);
            let start = text.len() - text[start..].trim_start_matches(['\r', '\n']).len();
            number += text[counted..start].matches('\n').count();
            counted = start;
            let address = record.get(header.address).unwrap_or("").trim();
            if record.iter().all(|field| field.trim().is_empty())
                || record[0].starts_with('#')
                || is_named(address, &ADDRESS_NAMES)
            {
                continue;
            }
            let remark = header.remark.and_then(|column| record.get(column)).unwrap_or("");
            self.add(number, address, remark.trim()).map_err(|why| (number, why))?;
        }
        Ok(())
    }
}

fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive(if text.contains('\n') { '\n' } else { '\r' })
}

/// Also an empty line, or a spreadsheet's empty row.
fn is_comment(line: &str) -> bool {
    line.starts_with(['#', ';'])
        || line.starts_with("//")
        || line.chars().all(|c| c.is_whitespace() || ",\"".contains(c))
}

/// What a spreadsheet makes of a comment that began with a semicolon: an empty cell, and then words.
fn is_former_comment(line: &str) -> bool {
    let is_numeric = |word: &str| word.contains(['.', ':']) && word.contains(|c: char| c.is_ascii_digit());
    line.trim_start_matches('"').starts_with([',', ';', '\t'])
        && cells(line).count() > 1
        && !cells(line).any(is_numeric)
}

/// How to mend a line that is not wrong, but in a form that is not read.
fn hint(line: &str) -> &'static str {
    if matches!(line, "[" | "{") || line.starts_with("[\"") || line.starts_with("[{") {
        "; give JSON one entry to a line, as `jq -c '.[]'` does"
    } else if split(line).0.parse::<AddressRange>().is_err()
        && cells(line).any(|cell| cell.parse::<AddressRange>().is_ok())
    {
        "; start the line with its address, or add a header that names that column `address`"
    } else {
        ""
    }
}

fn is_separator(character: char) -> bool {
    character.is_whitespace() || ",;#|\"".contains(character)
}

fn cells(line: &str) -> impl Iterator<Item = &str> {
    line.split(is_separator).filter(|cell| !cell.is_empty())
}

/// The address at the start of a line, and what follows it.
fn split(line: &str) -> (&str, &str) {
    let line = line.trim_start_matches(|c: char| c.is_whitespace() || c == '"');
    let token = |from: usize| line[from..].find(is_separator).map_or(line.len(), |length| from + length);
    let mut end = token(0);
    // A range or a prefix may have spaces in it, and a remark may start with a dash.
    let joiner = |c: char| c.is_whitespace() || "-–/".contains(c);
    let next = line.len() - line[end..].trim_start_matches(joiner).len();
    if line[..next].contains(['-', '–', '/']) && next > end && line[..token(next)].parse::<AddressRange>().is_ok() {
        end = token(next);
    }
    (&line[..end], line[end..].trim_start_matches(|c| is_separator(c) || joiner(c)))
}

fn is_named(field: &str, names: &[&str]) -> bool {
    let letters = || field.bytes().filter(u8::is_ascii_alphanumeric).map(|byte| byte.to_ascii_lowercase());
    names.iter().any(|name| letters().eq(name.bytes()))
}

fn table_reader(delimiter: u8, text: &str) -> csv::Reader<&[u8]> {
    csv::ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes())
}

struct Header {
    delimiter: u8,
    address: usize,
    remark: Option<usize>,
}

impl Header {
    fn of(line: &str) -> Option<Self> {
        b",;\t|".iter().find_map(|&delimiter| {
            let names = table_reader(delimiter, line).into_records().next()?.ok()?;
            let column = |known| names.iter().position(|name| is_named(name, known));
            Some(Self { delimiter, address: column(&ADDRESS_NAMES)?, remark: column(&REMARK_NAMES) })
        })
    }
}
