//! Saves a change just before the kernel commits it, and takes it back if the kernel does not.
//!
//! In that order a command that has returned is on disk, and one that has failed does not come true at the next start.

use anyhow::{Result, anyhow};

use super::rules::FileEdit;
use crate::{
    files,
    lists::stored::{Change, Store},
};

#[derive(Clone, Copy, Default)]
pub enum Save<'a> {
    #[default]
    Nothing,
    File(&'a FileEdit),
    Store(&'a [Change]),
}

impl Save<'_> {
    pub fn and_commit(self, store: &mut Store, commit: impl FnOnce() -> Result<()>) -> Result<()> {
        match self {
            Self::File(edit) if edit.changes_file() => files::replace(&edit.path, &edit.after)?,
            Self::Store(changes) => store.commit(changes)?,
            _ => return commit(),
        }
        commit().map_err(|error| {
            let undone = match self {
                Self::File(edit) => files::replace(&edit.path, &edit.before),
                _ => store.revoke(),
            };
            match undone {
                Ok(()) => error,
                Err(why) => anyhow!("{error:#}\nthe change is not in force, but is still saved: {why:#}"),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

    use anyhow::bail;

    use super::*;

    fn stored(folder: &Path) -> Vec<String> {
        let mut names = Vec::new();
        let replay = |change| match change {
            Change::Lists(paths) => names.extend(paths.iter().map(|path| path.display().to_string())),
            _ => unreachable!(),
        };
        Store::open(folder, replay).unwrap();
        names
    }

    #[test]
    fn the_store_keeps_just_the_changes_that_the_kernel_commits() {
        let folder = tempfile::tempdir().unwrap();
        let mut store = Store::open(folder.path(), drop).unwrap();
        for (name, commits) in [("a", false), ("b", true), ("c", false), ("d", true), ("e", false)] {
            let outcome = Save::Store(&[Change::Lists(vec![name.into()])]).and_commit(&mut store, || {
                assert_eq!(stored(folder.path()).last().unwrap(), name, "it is saved first");
                if commits { Ok(()) } else { bail!("refused") }
            });
            assert_eq!(outcome.is_ok(), commits);
        }
        assert_eq!(stored(folder.path()), ["b", "d"]);
    }

    #[test]
    fn the_file_gets_its_bytes_back_if_the_kernel_refuses() {
        let folder = tempfile::tempdir().unwrap();
        let mut store = Store::open(folder.path(), drop).unwrap();
        let edit = FileEdit { path: folder.path().join("limiter.toml"), before: "old".into(), after: "new".into() };
        fs::write(&edit.path, &edit.before).unwrap();
        let error = Save::File(&edit).and_commit(&mut store, || bail!("refused")).unwrap_err();
        assert_eq!((error.to_string(), fs::read(&edit.path).unwrap()), ("refused".into(), "old".into()));
        Save::File(&edit).and_commit(&mut store, || Ok(())).unwrap();
        assert_eq!(fs::read(&edit.path).unwrap(), b"new");
    }

    #[test]
    fn nothing_is_committed_that_cannot_be_saved() {
        let folder = tempfile::tempdir().unwrap();
        let mut store = Store::open(folder.path(), drop).unwrap();
        let edit = FileEdit { path: folder.path().join("no/such.toml"), before: "old".into(), after: "new".into() };
        assert!(Save::File(&edit).and_commit(&mut store, || panic!("it was committed")).is_err());
    }
}
