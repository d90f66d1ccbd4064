//! What `[protect]` keeps on disk: the finder's state, and a short capture of each attack.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{
    files::{
        self,
        pcapng::{Pcapng, Record},
    },
    protect::{Finder, HEADERS, REMEMBERED},
};

const FORMAT_VERSION: u32 = 1;
const MAX_BYTES: u64 = 64 << 20;
/// The packets in the capture of an attack.
const CAPTURED: usize = 500;

#[derive(Serialize, Deserialize)]
struct Stored<F> {
    version: u32,
    saved: SystemTime,
    finder: F,
}

struct Capture {
    file: Pcapng<Vec<u8>>,
    packets: usize,
    written: usize,
}

pub struct Store {
    folder: PathBuf,
    captures: BTreeMap<u32, Capture>,
}

impl Store {
    pub fn new(instance: &Path) -> Self {
        Self { folder: instance.join("protect"), captures: BTreeMap::new() }
    }

    fn state(&self) -> PathBuf {
        self.folder.join("state.json")
    }

    pub fn capture(&self, attack: u32) -> PathBuf {
        self.folder.join(format!("attack-{attack}.pcapng"))
    }

    /// Gives the finder that was saved, and when.
    pub fn load(&self) -> Result<Option<(Finder, SystemTime)>> {
        let read = || -> Result<_> {
            let stored: Stored<Finder> = serde_json::from_str(&files::read(&self.state(), MAX_BYTES)?)?;
            ensure!(stored.version == FORMAT_VERSION, "it is from a later limiter");
            Ok((stored.finder, stored.saved))
        };
        self.state().exists().then(read).transpose().with_context(|| format!("cannot use {}", self.state().display()))
    }

    pub fn save(&self, finder: &Finder) -> Result<()> {
        files::private_folder(&self.folder)?;
        files::replace(
            &self.state(),
            &serde_json::to_vec(&Stored { version: FORMAT_VERSION, saved: SystemTime::now(), finder })?,
        )
    }

    pub fn start_capture(&mut self, attack: u32) -> Result<()> {
        _ = attack.checked_sub(REMEMBERED as u32).map(|forgotten| fs::remove_file(self.capture(forgotten)));
        self.captures
            .insert(attack, Capture { file: Pcapng::new(Vec::new(), HEADERS.into())?, packets: 0, written: 0 });
        Ok(())
    }

    pub fn is_capturing(&self) -> bool {
        !self.captures.is_empty()
    }

    pub fn add(&mut self, attack: u32, record: Record) -> Result<()> {
        let Some(capture) = self.captures.get_mut(&attack).filter(|capture| capture.packets < CAPTURED) else {
            return Ok(());
        };
        capture.packets += 1;
        capture.file.add(record)
    }

    /// Writes the captures that have grown, and closes those that are full or whose attack is over.
    pub fn write_captures(&mut self, is_active: impl Fn(u32) -> bool) -> Result<()> {
        let mut captures = std::mem::take(&mut self.captures);
        for (&attack, capture) in captures.iter_mut().filter(|(_, capture)| capture.packets > capture.written) {
            files::private_folder(&self.folder)?;
            files::replace(&self.capture(attack), capture.file.output())?;
            capture.written = capture.packets;
        }
        captures.retain(|&attack, capture| capture.packets < CAPTURED && is_active(attack));
        self.captures = captures;
        Ok(())
    }
}
