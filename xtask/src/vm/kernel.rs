//! Fetching Debian's cloud kernels, without installing them.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use super::apt::{self, Apt};
use crate::{
    architecture::Architecture,
    folders::Cache,
    process::{Run, find},
};

#[derive(clap::Args)]
pub struct Kernel {
    /// The guest's kernel: a series (6.1, 6.12), or the .deb of one of Debian's cloud kernels
    #[arg(long, env = "LIMITER_VM_KERNEL", default_value = "6.1")]
    kernel: String,
    /// The guest's processor
    #[arg(long = "arch", default_value = Architecture::HOST.name())]
    pub architecture: Architecture,
}

pub struct Files {
    /// Tells it from other kernels in the cache.
    pub name: String,
    pub image: PathBuf,
    /// What belongs at `/lib/modules`.
    pub modules: PathBuf,
}

impl Kernel {
    pub fn fetch(&self) -> Result<Files> {
        let given = Path::new(&self.kernel);
        let name = format!("{}-{}", given.file_name().unwrap_or_default().display(), self.architecture.name());
        let root = Cache::open()?.get_or_make(&format!("linux-{name}"), |root| {
            fs::create_dir_all(root.join("usr/lib"))?;
            std::os::unix::fs::symlink("usr/lib", root.join("lib"))?;
            match given.extension() == Some("deb".as_ref()) {
                true => apt::unpack(given, root)?,
                false => apt::unpack(&self.download(&Apt::new(self.architecture)?)?, root)?,
            }
            let release = only(&root.join("lib/modules"), "")?;
            let mut depmod = Command::new(find("depmod").context("depmod is not installed")?);
            depmod.arg("--basedir").arg(root).args(release.file_name()).run()
        })?;
        Ok(Files { name, image: only(&root.join("boot"), "vmlinuz")?, modules: root.join("lib/modules") })
    }

    fn download(&self, apt: &Apt) -> Result<PathBuf> {
        let (series, architecture) = (&self.kernel, self.architecture.name());
        let found =
            apt.search(&format!(r"^linux-image-{}\.[0-9].*-cloud-{architecture}$", series.replace('.', r"\.")))?;
        let numbers = |name: &&String| -> Vec<u32> {
            name.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok()).collect()
        };
        let package = found.iter().max_by_key(numbers).with_context(|| {
            format!(
                "this machine's package sources have no Debian cloud kernel {series} \
                 (Debian 12 has 6.1 and 6.12)\n  \
                 fix: download Debian's linux-image-{series}.*-cloud-{architecture}, and pass --kernel FILE.deb"
            )
        })?;
        apt.download(package)
    }
}

/// The entry of `folder` whose name starts with `prefix`.
fn only(folder: &Path, prefix: &str) -> Result<PathBuf> {
    let mut entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let entry = entries.find(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    Ok(entry.with_context(|| format!("{} has no {prefix}*", folder.display()))?.path())
}
