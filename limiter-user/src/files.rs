//! Reading and replacing the files that people edit.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::{MetadataExt, fchown},
    path::Path,
};

use anyhow::{Context, Result, ensure};

/// All of `input` as text, in UTF-8 or in what its byte order mark says.
pub fn read_text(input: impl Read, max_bytes: u64) -> Result<String> {
    let mut bytes = Vec::new();
    input.take(max_bytes + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= max_bytes, "it is larger than the limit of {} MiB", max_bytes >> 20);
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

pub fn read(path: &Path, max_bytes: u64) -> Result<String> {
    let text = crate::input::open(path).and_then(|file| read_text(file, max_bytes));
    text.with_context(|| format!("cannot read {}", path.display()))
}

/// Replaces a file in one step that survives a power cut, keeping its owner, its mode and any link to it.
pub fn replace(path: &Path, contents: &[u8]) -> Result<()> {
    let write = || -> Result<()> {
        let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        let folder = target.parent().context("it is not in a folder")?;
        // Named for its target, so that what a killed writer left can be told from other writers' files.
        let prefix =
            format!(".limiter-{:08x}-", crc32fast::hash(target.file_name().unwrap_or_default().as_encoded_bytes()));
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        for left in entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes())) {
            _ = fs::remove_file(left.path());
        }
        // tempfile's errors name the random path, which would make each repeat of one fault look new.
        let made = tempfile::Builder::new().prefix(&prefix).tempfile_in(folder);
        let file = made.map_err(|error| io::Error::from(error.kind()))?;
        if let Ok(old) = fs::metadata(&target) {
            fchown(&file, Some(old.uid()), Some(old.gid()))?;
            file.as_file().set_permissions(old.permissions())?;
        }
        file.as_file().write_all(contents)?;
        file.as_file().sync_all()?;
        file.persist(&target)?;
        Ok(File::open(folder)?.sync_all()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
