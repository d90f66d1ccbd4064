//! Where things are kept.

use std::{
    env,
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tempfile::TempDir;

pub fn workspace() -> PathBuf {
    // Cargo sets this at run time too, which stays right when the checkout has been moved.
    let xtask = env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    Path::new(&xtask).parent().expect("xtask is inside the workspace").to_owned()
}

/// The user's folder of downloaded and built tools. Checkouts share it, so it is locked while held.
pub struct Cache {
    root: PathBuf,
    _lock: File,
}

impl Cache {
    pub fn open() -> Result<Self> {
        let root = env::var_os("XDG_CACHE_HOME")
            .filter(|folder| !folder.is_empty())
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".cache")))
            .context("cannot find a folder for tools\n  fix: set HOME or XDG_CACHE_HOME")?
            .join("limiter");
        let lock = fs::create_dir_all(&root).and_then(|()| File::create(root.join("lock")));
        let lock = lock.with_context(|| format!("cannot write to {}\n  fix: set XDG_CACHE_HOME", root.display()))?;
        lock.lock()?;
        Ok(Self { root, _lock: lock })
    }

    /// An entry. If it is missing, `make` writes a file or a folder at the path that it is given.
    pub fn get_or_make(&self, name: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let entry = self.entry(name);
        if !entry.exists() {
            let scratch = TempDir::new_in(&self.root)?;
            make(&scratch.path().join(name))?;
            fs::rename(scratch.path().join(name), &entry)?;
        }
        Ok(entry)
    }

    pub fn entry(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }
}

/// For the name of an entry, so that it is made again when what it is made from changes.
pub fn digest(inputs: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    inputs.hash(&mut hasher);
    format!("{:08x}", hasher.finish() as u32)
}
