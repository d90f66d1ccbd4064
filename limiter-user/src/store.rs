//! Blocks, allows and bans on disk.
//!
//! The store is one file of JSON lines: a header with the format's version, and then changes in the order in which
//! they were made. A change is one appended line, so a crash can only cut the last one short, and that one was never
//! acknowledged. When most of the file is out of date, it is replaced whole.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, BufRead, BufReader},
    marker::PhantomData,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{config::AddressRange, files, guard::entries::Kind, instance::private_folder};

const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
struct Header {
    version: u32,
}

/// Milliseconds since 1970. The wall clock is the only one that means the same after a reboot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WallTime(pub u64);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Add {
        kind: Kind,
        ranges: Vec<AddressRange>,
        until: Option<WallTime>,
        reason: Option<String>,
        forced: bool,
    },
    /// To remove a block also pardons the bans that are named.
    Remove {
        kind: Kind,
        ranges: Vec<AddressRange>,
        pardons: Vec<AddressRange>,
    },
    Ban {
        range: AddressRange,
        rule: String,
        length_ms: u64,
        until: WallTime,
        forgotten: WallTime,
    },
    /// The list files that had entries when they were last read.
    Lists(Vec<PathBuf>),
}

#[derive(Debug)]
pub struct Store<C = Change> {
    path: PathBuf,
    /// Opened by the first change, so a limiter that stores nothing needs no disk.
    file: Option<File>,
    /// Where the last whole line ends.
    length: u64,
    /// That length when the file was last written whole.
    compacted: u64,
    unsynced: bool,
    changes: PhantomData<C>,
}

impl<C: Serialize + DeserializeOwned> Store<C> {
    /// Calls `replay` with each stored change. A damaged line is left out, and the file as it was is kept beside it.
    pub fn open(folder: &Path, mut replay: impl FnMut(C)) -> Result<Self> {
        let mut store = Self {
            path: folder.join("store.jsonl"),
            file: None,
            length: 0,
            compacted: 0,
            unsynced: false,
            changes: PhantomData,
        };
        let context = || format!("cannot read {}", store.path.display());
        let mut reader = match File::open(&store.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(store),
            file => BufReader::new(file.with_context(context)?),
        };
        let (mut line, mut length, mut damaged) = (Vec::new(), 0, Vec::new());
        for number in 1.. {
            line.clear();
            if reader.read_until(b'\n', &mut line).with_context(context)? == 0 || !line.ends_with(b"\n") {
                break;
            }
            length += line.len() as u64;
            if let Ok(change) = serde_json::from_slice(&line) {
                replay(change);
            } else if let Ok(Header { version }) = serde_json::from_slice(&line) {
                let path = store.path.display();
                ensure!(
                    version <= VERSION,
                    "{path} has format {version}, from a later limiter\n  fix: upgrade limiter"
                );
            } else {
                damaged.push(number);
            }
        }
        // A whole file that is not even one line was not cut short by a crash, since the header is written atomically.
        if !damaged.is_empty() || length == 0 && !line.is_empty() {
            let copy = store.path.with_extension("damaged");
            _ = fs::copy(&store.path, &copy);
            let (path, count, first) = (store.path.display(), damaged.len().max(1), damaged.first().unwrap_or(&1));
            log::warn!(
                "{path} is damaged: left out {count} line(s), from line {first}; a copy is at {}",
                copy.display()
            );
        }
        (store.length, store.compacted) = (length, length);
        Ok(store)
    }

    /// Writes changes, which a killed daemon then keeps. After an error, none of them is stored.
    pub fn append(&mut self, changes: &[C]) -> Result<()> {
        self.write(changes, false)
    }

    /// Like [`Self::append`], and they outlast a power cut too.
    pub fn commit(&mut self, changes: &[C]) -> Result<()> {
        self.write(changes, true)
    }

    fn write(&mut self, changes: &[C], sync: bool) -> Result<()> {
        if self.length == 0 {
            self.rewrite([])?;
        }
        let bytes = lines(changes);
        let mut attempt = || {
            let file = match &mut self.file {
                Some(file) => file,
                none => none.insert(OpenOptions::new().write(true).open(&self.path)?),
            };
            let written = file.set_len(self.length).and_then(|()| file.write_all_at(&bytes, self.length));
            written
                .and_then(|()| if sync { file.sync_data() } else { Ok(()) })
                .inspect_err(|_| _ = file.set_len(self.length))
        };
        attempt().with_context(|| format!("cannot write {}", self.path.display()))?;
        self.length += bytes.len() as u64;
        self.unsynced = !sync;
        Ok(())
    }

    pub fn sync(&mut self) -> Result<()> {
        match &self.file {
            Some(file) if std::mem::take(&mut self.unsynced) => file.sync_data().context("cannot sync the store"),
            _ => Ok(()),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    pub fn is_bloated(&self) -> bool {
        self.length > 2 * self.compacted + (1 << 20)
    }

    /// Replaces the file with one that holds just these changes.
    pub fn rewrite(&mut self, changes: impl IntoIterator<Item = C>) -> Result<()> {
        // Also after a failure, so that it is not tried again until the file has doubled.
        self.compacted = self.length;
        let bytes = [lines([Header { version: VERSION }]), lines(changes)].concat();
        private_folder(self.path.parent().context("the store is in a folder")?)?;
        files::replace(&self.path, &bytes)?;
        (self.file, self.length, self.compacted) = (None, bytes.len() as u64, bytes.len() as u64);
        Ok(())
    }
}

fn lines(values: impl IntoIterator<Item = impl Serialize>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for value in values {
        serde_json::to_writer(&mut bytes, &value).expect("plain data, with paths that came from UTF-8 text");
        bytes.push(b'\n');
    }
    bytes
}
