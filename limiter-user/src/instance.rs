//! The name of one limiter on a host, and the places that follow from it.

use std::{
    fmt,
    fs::{DirBuilder, File, TryLockError},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::{Context, Result};

pub const BPF_FILE_SYSTEM: &str = "/sys/fs/bpf";
const RUNTIME: &str = "/run/limiter";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instance(String);

/// Held by the one process that may change an instance's state in the kernel.
#[derive(Debug)]
pub struct Lock(#[expect(dead_code, reason = "closing the file releases the lock")] File);

impl Instance {
    pub fn socket(&self) -> PathBuf {
        Path::new(RUNTIME).join(format!("{self}.sock"))
    }

    pub fn pins(&self) -> PathBuf {
        Path::new(BPF_FILE_SYSTEM).join("limiter").join(&self.0)
    }

    pub fn store(&self) -> PathBuf {
        Path::new("/var/lib/limiter").join(&self.0)
    }

    pub fn is_default(&self) -> bool {
        self.0 == "default"
    }

    /// How to start a command for this instance, for messages.
    pub fn command(&self) -> String {
        if self.is_default() { "limiter".into() } else { format!("limiter --instance {self}") }
    }

    /// `None` if another process holds it.
    pub fn lock(&self) -> Result<Option<Lock>> {
        private_folder(Path::new(RUNTIME))?;
        let path = self.socket().with_extension("lock");
        let file = File::create(&path).with_context(|| format!("cannot create {}", path.display()))?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Lock(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {}", path.display())),
        }
    }
}

/// Makes a folder, and any above it, that only its owner can enter.
pub fn private_folder(path: &Path) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.with_context(|| format!("cannot create {}", path.display()))
}

impl FromStr for Instance {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        // The BPF file system takes no dot in a name, and a socket's path has 108 bytes.
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        if (1..=64).contains(&name.len()) && name.bytes().all(allowed) {
            Ok(Self(name.into()))
        } else {
            Err("use 1 to 64 letters, digits, - and _")
        }
    }
}

impl fmt::Display for Instance {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
