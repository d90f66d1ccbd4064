//! The name of one limiter on a host, and the places that follow from it.

use std::{
    fmt,
    fs::{File, TryLockError},
    io::Read,
    net::Shutdown,
    os::unix::{fs::MetadataExt, net::UnixStream},
    path::{Path, PathBuf},
    str::FromStr,
    sync::Once,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use crate::{files::private_folder, types::error::Hinted};

pub const BPF_FILE_SYSTEM: &str = "/sys/fs/bpf";
pub const RUNTIME: &str = "/run/limiter";
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instance(String);

/// The one process that may change an instance's state in the kernel holds this.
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

    /// Says how to start a command for this instance, for messages.
    pub fn command(&self) -> String {
        if self.is_default() { "limiter".into() } else { format!("limiter --instance {self}") }
    }

    /// Gives `None` if another process keeps it. One that does not answer may be starting or on its way out, and is
    /// waited for.
    pub fn lock(&self) -> Result<Option<Lock>> {
        private_folder(Path::new(RUNTIME))?;
        let path = self.socket().with_extension("lock");
        let file = File::create(&path).with_context(|| format!("cannot create {}", path.display()))?;
        let (started, told) = (Instant::now(), Once::new());
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Some(Lock(file))),
                Err(TryLockError::WouldBlock) if started.elapsed() > LOCK_TIMEOUT || self.answers() => {
                    return Ok(None);
                }
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(error)) => {
                    return Err(error).context(format!("cannot lock {}", path.display()));
                }
            }
            told.call_once(|| log::info!("waiting for another limiter of this instance to start or to end"));
            thread::sleep(Duration::from_millis(20));
        }
    }

    /// A daemon that runs answers even an empty request.
    fn answers(&self) -> bool {
        let answer = UnixStream::connect(self.socket()).and_then(|mut stream| {
            stream.set_read_timeout(Some(Duration::from_millis(500)))?;
            stream.shutdown(Shutdown::Write)?;
            stream.read_exact(&mut [0])
        });
        answer.is_ok()
    }
}

/// Says whether the folder that holds every instance's pins is there. Anyone may create in a BPF file system that was
/// mounted with no mode, so there it must not be another user's, who could empty it or make it a link to anywhere.
pub fn has_pins_folder(pins: &Path) -> Result<bool> {
    let folder = pins.parent().context("the pins are in a folder")?;
    let Ok(owner) = folder.symlink_metadata().map(|metadata| metadata.uid()) else { return Ok(false) };
    let closed = Path::new(BPF_FILE_SYSTEM).metadata()?.mode() & 0o022 == 0;
    ensure!(
        closed || owner == 0 || owner == rustix::process::geteuid().as_raw(),
        Hinted::new(format!("{} belongs to user {owner}", folder.display()))
            .fix(format!("sudo chmod 700 {BPF_FILE_SYSTEM} && sudo rm -r {}", folder.display()))
    );
    Ok(true)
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
