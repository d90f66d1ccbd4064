//! Fetching Debian's cloud kernels, without installing them.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::guest::MODULES;
use crate::{folders::Cache, packages, process::Run};

#[derive(clap::Args)]
pub struct Kernel {
    /// The guest's kernel: a series (6.1, 6.12), or the .deb of one of Debian's cloud kernels
    #[arg(long, env = "LIMITER_VM_KERNEL", default_value = "6.1")]
    kernel: String,
}

pub struct Files {
    pub image: PathBuf,
    /// The folder that holds `MODULES`.
    pub modules: PathBuf,
}

impl Kernel {
    pub fn fetch(&self) -> Result<Files> {
        let cache = Cache::open()?;
        let given = Path::new(&self.kernel);
        let name = given.file_name().unwrap_or_default().to_string_lossy();
        let kept = cache.entry(&format!("linux-{name}"));
        if !MODULES.iter().all(|(_, module)| kept.join(module).exists()) {
            let scratch = TempDir::new_in(cache.entry(""))?;
            let package = match name.ends_with(".deb") {
                true => given.to_owned(),
                false => download(&self.kernel, scratch.path())?,
            };
            let unpacked = unpack(&package, scratch.path())?;
            _ = fs::remove_dir_all(&kept);
            fs::rename(unpacked, &kept)?;
        }
        Ok(Files { image: only(&kept, "vmlinuz")?, modules: kept })
    }
}

fn download(series: &str, folder: &Path) -> Result<PathBuf> {
    packages::refresh()?;
    let pattern = format!(r"^linux-image-{}\.[0-9].*-cloud-amd64$", series.replace('.', r"\."));
    let found = Command::new("apt-cache").args(["search", "--names-only", &pattern]).probe();
    let found = found.unwrap_or_default();
    let numbers = |name: &&str| -> Vec<u32> {
        name.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok()).collect()
    };
    let newest = found.lines().filter_map(|line| line.split(' ').next()).max_by_key(numbers);
    let package = newest.with_context(|| {
        format!(
            "this machine's package sources have no Debian cloud kernel {series} \
             (Debian 12 has 6.1 and 6.12)\n  \
             fix: download Debian's linux-image-{series}.*-cloud-amd64, and pass --kernel FILE.deb"
        )
    })?;
    packages::download(package, folder)?;
    only(folder, "linux-image")
}

/// Returns a folder, inside `scratch`, with the files that the guest needs.
fn unpack(package: &Path, scratch: &Path) -> Result<PathBuf> {
    let (all, wanted) = (scratch.join("all"), scratch.join("wanted"));
    Command::new("dpkg-deb").arg("--extract").arg(package).arg(&all).run()?;
    fs::create_dir(&wanted)?;
    let image = only(&all.join("boot"), "vmlinuz")?;
    fs::rename(&image, wanted.join(image.file_name().unwrap_or_default()))?;

    let root = if all.join("lib").exists() { all } else { all.join("usr") };
    let tree = only(&root.join("lib/modules"), "")?.join("kernel");
    for (folder, name) in MODULES {
        let module = only(&tree.join(folder), name)?;
        let reader = if module.extension() == Some("xz".as_ref()) { "xzcat" } else { "cat" };
        let plain = File::create(wanted.join(name))?;
        Command::new("busybox").arg(reader).arg(module).stdout(plain).run()?;
    }
    Ok(wanted)
}

/// The entry of `folder` whose name starts with `prefix`.
fn only(folder: &Path, prefix: &str) -> Result<PathBuf> {
    let mut entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let entry = entries.find(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    Ok(entry.with_context(|| format!("{} has no {prefix}*", folder.display()))?.path())
}
