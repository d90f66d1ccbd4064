//! A journal of changes on disk, for blocks, allows and bans, and for the fleet's copy.
//!
//! It is one file of JSON lines: a header with the format's version, and then changes in the order in which
//! they were made. A change is one appended line, so a crash can only cut the last one short, and that one was never
//! acknowledged. When most of the file is out of date, it is replaced whole.
//!
//! A header also says how the wall clock stood, and is repeated whenever that has changed. So a daemon that starts
//! after the clock has been set still knows how long each deadline has to run.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, BufRead, BufReader},
    marker::PhantomData,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    private_folder,
    wall_clock::{self, ClockSetting},
};
use crate::{files, types::error::Hinted};

const VERSION: u32 = 1;
/// The pause after a rewrite, as a multiple of the time that it took. It bounds the work of trying a full disk.
const REST: u32 = 20;

#[derive(Debug, Serialize, Deserialize)]
struct JournalHeader {
    version: u32,
    /// The setting of the wall clock by which the lines that follow were written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    clock: Option<ClockSetting>,
}

#[derive(Debug)]
pub struct Journal<C> {
    path: PathBuf,
    /// Opened by the first change, so a limiter that stores nothing needs no disk.
    file: Option<File>,
    /// This is where the last whole line ends.
    length: u64,
    /// That length, and `clock`, before the last write.
    previous: (u64, Option<ClockSetting>),
    /// That length when the file was last written whole.
    compacted: u64,
    unsynced: bool,
    changes: PhantomData<C>,
    /// The clock's setting, as the last header has it.
    clock: Option<ClockSetting>,
    /// The file lacks something that is in force, is damaged, or has times by a clock that has since been set.
    outdated: bool,
    next_rewrite: Instant,
}

impl<C: Serialize + DeserializeOwned> Journal<C> {
    /// Calls `replay` with each stored change. A damaged line is left out, and the file as it was is kept beside it.
    pub fn open(folder: &Path, mut replay: impl FnMut(C)) -> Result<Self> {
        Self::open_timed(folder, |change, _| replay(change))
    }

    /// Works like [`Self::open`], with the milliseconds by which the wall clock has been set since each change was
    /// written.
    pub fn open_timed(folder: &Path, mut replay: impl FnMut(C, i64)) -> Result<Self> {
        let mut store = Self {
            path: folder.join("store.jsonl"),
            file: None,
            length: 0,
            previous: (0, None),
            compacted: 0,
            unsynced: false,
            changes: PhantomData,
            clock: None,
            outdated: false,
            next_rewrite: Instant::now(),
        };
        let context = || format!("cannot read {}", store.path.display());
        let mut reader = match File::open(&store.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(store),
            file => BufReader::new(file.with_context(context)?),
        };
        // After a reboot, all that is known is that the last write is not in the future.
        let written = reader.get_ref().metadata().and_then(|file| file.modified()).with_context(context)?;
        let (now, rewound) = (ClockSetting::now(), written.duration_since(SystemTime::now()).unwrap_or(Duration::ZERO));
        let unknown = wall_clock::jump(-(rewound.as_millis() as i64));
        let mut shift = unknown;
        let (mut line, mut length, mut damaged) = (Vec::new(), 0, Vec::new());
        for number in 1.. {
            line.clear();
            if reader.read_until(b'\n', &mut line).with_context(context)? == 0 || !line.ends_with(b"\n") {
                break;
            }
            length += line.len() as u64;
            if let Ok(change) = serde_json::from_slice(&line) {
                replay(change, shift);
                store.outdated |= shift != 0;
            } else if let Ok(JournalHeader { version, clock }) = serde_json::from_slice(&line) {
                let path = store.path.display();
                ensure!(
                    version <= VERSION,
                    Hinted::new(format!("{path} has format {version}, from a later limiter")).fix("upgrade limiter")
                );
                shift = clock.as_ref().zip(now.as_ref()).and_then(|(then, now)| now.since(then)).unwrap_or(unknown);
                store.clock = clock;
            } else {
                damaged.push(number);
            }
        }
        // A whole file that is not even one line was not cut short by a crash, since the header is written atomically.
        if !damaged.is_empty() || length == 0 && !line.is_empty() {
            let copy = store.path.with_extension("damaged");
            // Without a copy, the file itself is all that someone could mend.
            let copied = fs::copy(&store.path, &copy);
            store.outdated |= copied.is_ok();
            let kept = copied.map_or_else(
                |error| format!("it cannot be copied: {error}"),
                |_| format!("a copy is at {}", copy.display()),
            );
            let (path, count, first) = (store.path.display(), damaged.len().max(1), damaged.first().unwrap_or(&1));
            log::warn!("{path} is damaged: left out {count} line(s), from line {first}; {kept}");
        }
        (store.length, store.compacted) = (length, length);
        Ok(store)
    }

    /// Writes changes that are already in force, which a killed daemon then keeps. After an error, they are left to
    /// the next rewrite.
    pub fn append(&mut self, changes: &[C]) -> Result<()> {
        self.write(changes, false).inspect_err(|_| self.outdated = true)
    }

    /// Writes changes so that they outlast a power cut too. After an error, none of them is stored.
    pub fn commit(&mut self, changes: &[C]) -> Result<()> {
        self.write(changes, true)
    }

    /// Takes back what [`Self::commit`] has just written. After an error, the next rewrite does.
    pub fn revoke(&mut self) -> Result<()> {
        (self.length, self.clock) = self.previous.clone();
        let cut = self.file.iter().try_for_each(|file| file.set_len(self.length).and_then(|()| file.sync_data()));
        self.outdated |= cut.is_err();
        cut.with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn write(&mut self, changes: &[C], sync: bool) -> Result<()> {
        if self.length == 0 || self.is_lost() {
            let outdated = self.outdated || self.length != 0;
            self.rewrite([])?;
            self.outdated = outdated;
        }
        let clock = ClockSetting::now().filter(|now| self.clock.as_ref().and_then(|then| now.since(then)) != Some(0));
        let header = clock.is_some().then(|| JournalHeader { version: VERSION, clock: clock.clone() });
        let bytes = [lines(header), lines(changes)].concat();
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
        self.previous = (self.length, self.clock.clone());
        self.length += bytes.len() as u64;
        self.unsynced = !sync;
        self.clock = clock.or(self.clock.take());
        Ok(())
    }

    /// Says whether something else has removed the file, replaced it or cut it short.
    fn is_lost(&self) -> bool {
        let open = self.file.as_ref().and_then(|file| file.metadata().ok());
        match fs::metadata(&self.path) {
            Ok(file) => file.len() < self.length || open.is_some_and(|open| open.ino() != file.ino()),
            Err(error) => error.kind() == io::ErrorKind::NotFound && self.length != 0,
        }
    }

    pub fn sync(&mut self) -> Result<()> {
        match &self.file {
            Some(file) if std::mem::take(&mut self.unsynced) => file.sync_data().context("cannot sync the store"),
            _ => Ok(()),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0 && !self.outdated
    }

    /// Says whether a rewrite is due: most of the file is out of date, or it does not hold what is in force.
    pub fn wants_rewrite(&self) -> bool {
        let bloated = self.length > 2 * self.compacted + (1 << 20);
        (bloated || self.outdated || self.is_lost()) && Instant::now() >= self.next_rewrite
    }

    /// Replaces the file with one that holds just these changes.
    pub fn rewrite(&mut self, changes: impl IntoIterator<Item = C>) -> Result<()> {
        let (started, clock) = (Instant::now(), ClockSetting::now());
        let bytes = [lines([JournalHeader { version: VERSION, clock: clock.clone() }]), lines(changes)].concat();
        let folder = self.path.parent().context("the store is in a folder")?;
        let written = private_folder(folder).and_then(|()| files::replace(&self.path, &bytes));
        self.outdated |= self.length != 0;
        self.next_rewrite = Instant::now() + REST * started.elapsed();
        written?;
        (self.clock, self.outdated) = (clock, false);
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
