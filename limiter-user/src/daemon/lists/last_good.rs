//! The last good copy of each list file, so that a bad or missing one cannot leave a host unprotected at its start.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;

use crate::{
    api::status::FailedList,
    daemon::rules::Running,
    files::{self, private_folder},
    lists::{
        configured::ConfiguredLists,
        feed::FeedCopies,
        file::{self, List, MAX_BYTES},
    },
};

/// A copy is named for the checksums of its file's path and of its contents.
#[derive(Clone)]
pub struct LastGood(PathBuf);

fn stem(path: &Path) -> String {
    format!("{:08x}-", crc32fast::hash(path.as_os_str().as_encoded_bytes()))
}

impl LastGood {
    pub fn new(store: &Path) -> Self {
        Self(store.join("lists"))
    }

    fn copies(&self) -> impl Iterator<Item = (String, PathBuf)> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))
    }

    /// Reads a configuration's lists. One that fails is replaced by its copy, or else left out.
    pub fn read(
        &self,
        running: &Running,
        feeds: &FeedCopies,
        is_sound: impl Fn(&List) -> Result<()>,
    ) -> Result<(ConfiguredLists, Vec<FailedList>)> {
        let mut failed = Vec::new();
        let sources = ConfiguredLists::read_with(&running.config, running.folder(), feeds, |request| {
            let error = match request.read().and_then(|list| is_sound(&list).map(|()| list)) {
                Ok(list) => return Ok(Some(list)),
                Err(error) => format!("{error:#}"),
            };
            // Two lists of one file have two copies if only one of them is refreshed.
            let copies = self.copies().filter(|(name, _)| name.starts_with(&stem(request.path)));
            let copy = copies.max_by_key(|(_, path)| path.metadata().and_then(|file| file.modified()).ok());
            let copy = copy.and_then(|(_, copy)| request.read_from(file::open(&copy).ok()?).ok());
            failed.push(FailedList { file: request.path.display().to_string(), error, uses_copy: copy.is_some() });
            Ok(copy)
        })?;
        Ok((sources, failed))
    }

    /// Copies the lists that have just come into force, unless they have been before, and removes all other copies
    /// but those of the `failed` ones.
    pub fn keep(&self, sources: &ConfiguredLists, failed: &[FailedList]) -> Result<()> {
        let mut kept: Vec<_> = failed.iter().map(|list| stem(list.file.as_ref())).collect();
        // A URL is no absolute path, and has a copy of its own.
        for list in sources.all().filter(|list| list.path.is_absolute()) {
            let name = format!("{}{:08x}", stem(&list.path), list.checksum);
            if !self.0.join(&name).exists() {
                let bytes = files::read_bytes(file::contents(file::open(&list.path)?)?, MAX_BYTES)?;
                if crc32fast::hash(&bytes) != list.checksum {
                    // It has been changed since it was checked, so the copy before it stays.
                    kept.push(stem(&list.path));
                    continue;
                }
                private_folder(&self.0)?;
                files::replace(&self.0.join(&name), &bytes)?;
            }
            kept.push(name);
        }
        let mut stale = self.copies().filter(|(name, _)| !kept.iter().any(|start| name.starts_with(start)));
        Ok(stale.try_for_each(|(_, path)| fs::remove_file(path))?)
    }
}
