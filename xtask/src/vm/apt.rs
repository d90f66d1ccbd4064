//! Fetches packages for a guest from this machine's sources, with lists of its own, and installs nothing.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::{
    architecture::Architecture,
    process::{Run, step},
};

pub struct Apt {
    architecture: Architecture,
    folder: TempDir,
}

impl Apt {
    pub fn new(architecture: Architecture) -> Result<Self> {
        let apt = Self { architecture, folder: TempDir::new()? };
        for folder in ["lists/partial", "archives/partial"] {
            fs::create_dir_all(apt.folder.path().join(folder))?;
        }
        // One broken third-party source fails the update, though the lists that matter did arrive.
        apt.command("apt-get").args(["update", "-qq"]).probe();
        Ok(apt)
    }

    fn command(&self, program: &str) -> Command {
        let (name, folder) = (self.architecture.name(), self.folder.path().display());
        let options = [
            format!("APT::Architecture={name}"),
            format!("APT::Architectures={name}"),
            format!("Dir::State={folder}"),
            format!("Dir::Cache={folder}"),
            "Dir::State::status=/dev/null".into(),
            "Debug::NoLocking=true".into(),
            // As root, apt would otherwise warn that its own user cannot write to the folder.
            "APT::Sandbox::User=root".into(),
        ];
        let mut command = Command::new(program);
        command.args(options.map(|option| format!("-o{option}"))).current_dir(&self.folder);
        command
    }

    /// The names of the packages that match a regular expression.
    pub fn search(&self, pattern: &str) -> Result<Vec<String>> {
        let found = self.command("apt-cache").args(["search", "--names-only", pattern]).read()?;
        Ok(found.lines().filter_map(|line| line.split(' ').next()).map(Into::into).collect())
    }

    pub fn download(&self, package: &str) -> Result<PathBuf> {
        step("Downloading", package);
        self.command("apt-get").args(["download", "-qq", package]).run()?;
        debs(self.folder.path())?.pop().context("apt-get downloaded nothing")
    }

    /// These packages, and all that they depend on.
    pub fn download_all(&self, packages: &[&str]) -> Result<Vec<PathBuf>> {
        step("Downloading", &packages.join(" "));
        let words = ["install", "-qq", "--yes", "--download-only", "--no-install-recommends"];
        self.command("apt-get").args(words).args(packages).run()?;
        debs(&self.folder.path().join("archives"))
    }
}

fn debs(folder: &Path) -> Result<Vec<PathBuf>> {
    let files = fs::read_dir(folder)?.flatten().map(|entry| entry.path());
    Ok(files.filter(|file| file.extension() == Some("deb".as_ref())).collect())
}

/// Unpacks a package without its manuals and translations. `/lib` and the like stay links, if they are.
pub fn unpack(package: &Path, root: &Path) -> Result<()> {
    let mut reader = Command::new("dpkg-deb").arg("--fsys-tarfile").arg(package).stdout(Stdio::piped()).spawn()?;
    Command::new("tar")
        .args(["--extract", "--keep-directory-symlink", "--no-same-owner"])
        .args(["doc", "man", "locale", "info"].map(|folder| format!("--exclude=./usr/share/{folder}")))
        .current_dir(root)
        .stdin(reader.stdout.take().expect("it was piped"))
        .run()?;
    ensure!(reader.wait()?.success(), "cannot unpack {}", package.display());
    Ok(())
}
