//! Lists of addresses, as feeds publish them and as tools and spreadsheets save them.
//!
//! A file gives exactly the entries that it holds, or an error with a line. Whatever could be an address, a mask or
//! the end of a range is either part of an entry, inside a comment or a remark, or the cause of that error.

mod cell;
pub mod coverage;
mod delegated;
#[cfg(test)]
mod feeds;
mod ipset;
mod json;
mod lines;
mod maxmind;
mod nftables;
mod row;
#[cfg(test)]
mod shapes;
mod table;
#[cfg(test)]
mod tests;

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use flate2::read::MultiGzDecoder;
use limiter_ebpf::{
    base::time::Nanos,
    net::address::{Address, Family},
};

use crate::{
    compile::lists::FOR_EVER,
    config::ListSelection,
    files::{self, pipe},
    types::{
        addresses::AddressRange,
        error::Hinted,
        text::{grouped, printable},
    },
};

/// The most entries in all lists together.
pub const MAX_ENTRIES: usize = 16_000_000;
pub const MAX_BYTES: u64 = 1 << 30;
/// This is how much is tried before the rest is read, so that what is no list at all is refused at once.
const HEAD_BYTES: u64 = 256 << 10;
const MAX_REMARK: usize = 200;

#[derive(Clone, Copy, Debug)]
struct ListEntry {
    /// The ends of an IPv4 range. If they are out of order, the second is the index of an IPv6 one.
    ends: [u32; 2],
    line: u32,
    /// This is where its remark ends in the list's text of remarks.
    remark_end: u32,
}

/// An entry, as others see it.
#[derive(Clone, Copy, Debug)]
pub struct Item<'a> {
    pub range: AddressRange,
    pub line: u32,
    /// It may be empty.
    pub remark: &'a str,
    pub timeout: Option<Duration>,
}

#[derive(Clone, Debug)]
pub struct List {
    pub path: PathBuf,
    /// The checksum of its [`contents`].
    pub checksum: u32,
    /// The timeouts of its entries run from then.
    pub read_at: Instant,
    entries: Vec<ListEntry>,
    ipv6: Vec<[Address; 2]>,
    /// The seconds from when the list was read, or zero for an entry that stays. It ends with the last that has any.
    timeouts: Vec<u32>,
    remarks: String,
}

/// What is wrong, and on which line.
type Fault = (usize, String);

fn located(path: &Path, (line, why): Fault) -> anyhow::Error {
    anyhow!("{}: line {line}: {why}", path.display())
}

/// A list that is being read.
struct Reading<'a> {
    list: List,
    selection: &'a ListSelection,
    numbers: cell::Numbers,
}

pub fn open(path: &Path) -> Result<File> {
    let open = || {
        let file = pipe::open_at_once(path)?;
        let metadata = file.metadata()?;
        // The daemon would wait on its writer, at every reload.
        ensure!(
            !metadata.file_type().is_fifo(),
            Hinted::new("it is a pipe").fix("save the list to a file, or use `block -`")
        );
        ensure!(metadata.len() <= MAX_BYTES, "it is larger than the limit of {} MiB", MAX_BYTES >> 20);
        Ok(file)
    };
    open().with_context(|| format!("cannot read {}", path.display()))
}

/// Gives the bytes of a list, which gzip may have compressed.
pub fn contents<'a>(mut input: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    input.by_ref().take(2).read_to_end(&mut magic)?;
    let (is_gzip, input) = (magic == [0x1f, 0x8b], io::Cursor::new(magic).chain(input));
    Ok(if is_gzip { Box::new(MultiGzDecoder::new(input)) } else { Box::new(input) })
}

impl List {
    pub fn read(path: &Path, selection: &ListSelection) -> Result<Self> {
        Self::read_from(path, open(path)?, selection)
    }

    /// `path` names the input in messages.
    pub fn read_from(path: &Path, input: impl Read, selection: &ListSelection) -> Result<Self> {
        let failure = || format!("cannot read {}", path.display());
        let (mut input, mut head) = (contents(input).with_context(failure)?, Vec::new());
        input.by_ref().take(HEAD_BYTES).read_to_end(&mut head).with_context(failure)?;
        // A MaxMind database says what it is only at its end.
        let may_be_database = selection.is_geographic() || path.to_string_lossy().contains(".mmdb");
        if head.len() as u64 == HEAD_BYTES && !may_be_database {
            let text = files::decode(&head);
            // A fault near the end may come of the cut.
            let sure = lines::split(&text).count().div_ceil(2);
            if let Some(fault) =
                lines::read(&text, &mut Reading::new(path, &head, selection)).err().filter(|&(line, _)| line <= sure)
            {
                return Err(located(path, fault));
            }
        }
        let bytes = files::read_bytes(head.as_slice().chain(input), MAX_BYTES).with_context(failure)?;
        let mut reading = Reading::new(path, &bytes, selection);
        if maxmind::is_database(&bytes) {
            maxmind::read(&bytes, &mut reading).with_context(failure)?;
        } else {
            let doubt = lines::read(&files::decode(&bytes), &mut reading);
            doubt.and_then(|doubt| doubt.map_or(Ok(()), Err)).map_err(|fault| located(path, fault))?;
        }
        let Reading { mut list, .. } = reading;
        ensure!(!list.is_empty() || !selection.picks_rows(), "{}: no entry has {selection}", path.display());
        list.entries.shrink_to_fit();
        list.ipv6.shrink_to_fit();
        Ok(Self { read_at: Instant::now(), ..list })
    }

    pub fn parse(path: &Path, text: &str) -> Result<Self> {
        Self::read_from(path, text.as_bytes(), &ListSelection::default())
    }

    /// Says when an entry ends, on the clock that now reads `now`.
    pub fn deadline(&self, now: Nanos) -> impl Fn(&Item) -> Nanos + Copy + use<> {
        let read_at = Nanos(now.0.saturating_sub(self.read_at.elapsed().as_nanos() as u64));
        move |item| item.timeout.map_or(FOR_EVER, |timeout| read_at.after(timeout))
    }

    /// Says where an entry stands. A database has no lines.
    pub fn place(&self, line: u32, before_line: &str) -> String {
        if line == 0 { self.path.display().to_string() } else { format!("{}{before_line}{line}", self.path.display()) }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn ranges(&self) -> impl Iterator<Item = AddressRange> {
        self.entries.iter().map(|entry| self.range(entry))
    }

    fn range(&self, &ListEntry { ends: ends @ [first, index], .. }: &ListEntry) -> AddressRange {
        if first <= index {
            return AddressRange::from_narrow(ends);
        }
        let [first, last] = self.ipv6[index as usize];
        AddressRange { family: Family::V6, first, last }
    }

    pub fn entries(&self) -> impl Iterator<Item = Item<'_>> {
        self.entries_from(0)
    }

    pub fn entries_from(&self, first: usize) -> impl Iterator<Item = Item<'_>> {
        (first..self.len()).map(|index| {
            let entry @ ListEntry { line, remark_end, .. } = self.entries[index];
            let start = index.checked_sub(1).map_or(0, |before| self.entries[before].remark_end);
            let timeout = self
                .timeouts
                .get(index)
                .filter(|&&seconds| seconds != 0)
                .map(|&seconds| Duration::from_secs(seconds.into()));
            Item {
                range: self.range(&entry),
                line,
                remark: &self.remarks[start as usize..remark_end as usize],
                timeout,
            }
        })
    }

    fn add(&mut self, line: usize, range: AddressRange, remark: &str, timeout: u32) -> Result<(), String> {
        if self.entries.len() == MAX_ENTRIES {
            return Err(format!("lists can hold {} entries", grouped(MAX_ENTRIES as u64)));
        }
        let room = self
            .entries
            .try_reserve(1)
            .and(self.ipv6.try_reserve(1))
            .and_then(|()| self.remarks.try_reserve(3 * remark.len().min(MAX_REMARK)));
        room.map_err(|_| "out of memory")?;
        if !remark.is_empty() {
            self.remarks += &printable(&remark[..remark.floor_char_boundary(MAX_REMARK)]).replace('\n', " ");
        }
        if timeout != 0 {
            self.timeouts.resize(self.entries.len(), 0);
            self.timeouts.push(timeout);
        }
        let ends = range.narrow().unwrap_or_else(|| {
            self.ipv6.push([range.first, range.last]);
            [u32::MAX, self.ipv6.len() as u32 - 1]
        });
        self.entries.push(ListEntry { ends, line: line as u32, remark_end: self.remarks.len() as u32 });
        Ok(())
    }
}

impl<'a> Reading<'a> {
    fn new(path: &Path, bytes: &[u8], selection: &'a ListSelection) -> Self {
        let (entries, ipv6, timeouts, remarks, numbers) = Default::default();
        let list = List {
            path: path.into(),
            checksum: crc32fast::hash(bytes),
            read_at: Instant::now(),
            entries,
            ipv6,
            timeouts,
            remarks,
        };
        Self { list, selection, numbers }
    }
}
