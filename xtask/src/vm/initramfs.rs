//! The guest's only file system.

use std::{
    collections::BTreeSet,
    fs,
    io::{Seek, Write},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use tempfile::{NamedTempFile, TempDir};

use crate::process::Run;

pub struct Initramfs {
    root: TempDir,
    /// In this order a folder comes before what it holds, as the kernel needs.
    entries: BTreeSet<PathBuf>,
}

impl Initramfs {
    pub fn new() -> Result<Self> {
        Ok(Self { root: TempDir::new()?, entries: BTreeSet::new() })
    }

    pub fn add_file(&mut self, name: &str, from: &Path) -> Result<()> {
        let to = self.root.path().join(name);
        fs::create_dir_all(to.parent().expect("it is under the root"))?;
        fs::copy(from, to).with_context(|| format!("cannot copy {}", from.display()))?;
        self.entries.extend(Path::new(name).ancestors().map(|path| Path::new(".").join(path)));
        Ok(())
    }

    /// Adds a program, and its shared libraries where they are on this machine.
    pub fn add_program(&mut self, name: &str, from: &Path) -> Result<()> {
        // ldd fails on a static program.
        let libraries = Command::new("ldd").arg(from).probe().unwrap_or_default();
        for word in libraries.split_whitespace() {
            if let Some(relative) = word.strip_prefix('/') {
                self.add_file(relative, Path::new(word))?;
            }
        }
        self.add_file(name, from)
    }

    pub fn pack(self) -> Result<NamedTempFile> {
        let mut list = tempfile::tempfile()?;
        self.entries.iter().try_for_each(|entry| writeln!(list, "{}", entry.display()))?;
        list.rewind()?;
        let archive = NamedTempFile::new()?;
        Command::new("busybox")
            .args(["cpio", "-o", "-H", "newc", "-R", "0:0"])
            .current_dir(&self.root)
            .stdin(list)
            .stdout(archive.reopen()?)
            .run()?;
        Ok(archive)
    }
}
