//! Builds the Debian package.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use clap::Args;
use tempfile::TempDir;

use crate::{
    architecture::Architecture,
    cargo::Built,
    folders::workspace,
    packages,
    process::{Run, step},
};

/// From `packaging`, and where each goes. Those under `etc` are the user's to edit.
const FILES: [(&str, &str); 5] = [
    ("limiter.toml", "etc/limiter/limiter.toml"),
    ("fail2ban/limiter.conf", "etc/fail2ban/action.d/limiter.conf"),
    ("limiter.service", "usr/lib/systemd/system/limiter.service"),
    ("prometheus/alerts.yml", "usr/share/limiter/alerts.yml"),
    ("grafana/dashboard.json", "usr/share/limiter/dashboard.json"),
];
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "usr/share/bash-completion/completions/limiter"),
    ("zsh", "usr/share/zsh/vendor-completions/_limiter"),
    ("fish", "usr/share/fish/vendor_completions.d/limiter.fish"),
];
const DOCS: &str = "usr/share/doc/limiter";

#[derive(Args)]
pub struct Package {
    /// Package this binary, in place of a release build
    #[arg(long, value_name = "FILE")]
    pub binary: Option<PathBuf>,
    /// Where to put the package [default: target/debian]
    #[arg(long, value_name = "FOLDER")]
    pub out: Option<PathBuf>,
    /// The processor that it is for
    #[arg(long = "arch", default_value = Architecture::HOST.name())]
    pub architecture: Architecture,
}

struct Tree {
    root: TempDir,
    kibibytes: usize,
}

impl Tree {
    fn add(&mut self, path: &str, mode: u32, contents: impl AsRef<[u8]>) -> Result<()> {
        let file = self.root.path().join(path);
        fs::create_dir_all(file.parent().context("a file has a folder")?)?;
        fs::write(&file, &contents)?;
        self.kibibytes += contents.as_ref().len().div_ceil(1024);
        // Whatever the builder's umask.
        for folder in file.ancestors().skip(1).take_while(|folder| folder.starts_with(&self.root)) {
            fs::set_permissions(folder, Permissions::from_mode(0o755))?;
        }
        Ok(fs::set_permissions(&file, Permissions::from_mode(mode))?)
    }

    /// Adds the files of `from` whose names pass `test`.
    fn add_all(&mut self, from: &Path, to: &str, test: impl Fn(&str) -> bool) -> Result<()> {
        for entry in fs::read_dir(from)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            if from.join(&name).is_file() && test(&name) {
                self.add(&format!("{to}/{name}"), 0o644, read(&from.join(&name))?)?;
            }
        }
        Ok(())
    }
}

impl Package {
    /// Returns its path.
    pub fn build(self) -> Result<PathBuf> {
        packages::install(&[packages::DEBIAN])?;
        let binary = match self.binary {
            Some(binary) => std::path::absolute(binary)?,
            None => Built::release(self.architecture)?.program("limiter")?,
        };
        // The manual and the completions come from a binary that can run here.
        let native = match self.architecture == Architecture::HOST {
            true => binary.clone(),
            false => Built::dev(&["--bin", "limiter"])?.program("limiter")?,
        };
        step("Packaging", &binary.display().to_string());
        let (packaging, program) = (workspace().join("packaging"), read(&binary)?);
        let mut tree = Tree { root: TempDir::new()?, kibibytes: 0 };
        tree.add("usr/bin/limiter", 0o755, &program)?;
        for (from, to) in FILES {
            tree.add(to, 0o644, read(&packaging.join(from))?)?;
        }
        for (shell, to) in COMPLETIONS {
            tree.add(to, 0o644, Command::new(&native).args(["completions", shell]).read()? + "\n")?;
        }
        let manual = TempDir::new()?;
        Command::new(&native).arg("manual").arg(manual.path()).run()?;
        Command::new("gzip").args(["--recursive", "--no-name", "--best"]).arg(manual.path()).run()?;
        tree.add_all(manual.path(), "usr/share/man/man1", |_| true)?;
        tree.add_all(&workspace().join("docs"), DOCS, |_| true)?;
        tree.add_all(&workspace(), DOCS, |name| name.starts_with("LICENSE"))?;
        let readme = fs::read_to_string(workspace().join("README.md"))?.replace("](docs/", "](");
        tree.add(&format!("{DOCS}/README.md"), 0o644, readme)?;
        tree.add(&format!("{DOCS}/copyright"), 0o644, concat!("License: ", env!("CARGO_PKG_LICENSE"), "\n"))?;

        let (version, architecture) = (env!("CARGO_PKG_VERSION"), self.architecture.name());
        let control = fs::read_to_string(packaging.join("debian/control"))?
            .replace("@VERSION@", version)
            .replace("@ARCHITECTURE@", architecture)
            .replace("@SIZE@", &tree.kibibytes.to_string())
            .replace("@LIBC@", &format!("2.{}", newest_glibc(&program)));
        tree.add("DEBIAN/control", 0o644, control)?;
        let edited = FILES.iter().filter(|(_, to)| to.starts_with("etc/")).map(|(_, to)| format!("/{to}\n"));
        tree.add("DEBIAN/conffiles", 0o644, edited.collect::<String>())?;
        let sums = "find usr -type f -print0 | sort -z | xargs -0 md5sum";
        let sums = Command::new("sh").args(["-c", sums]).current_dir(&tree.root).read()?;
        tree.add("DEBIAN/md5sums", 0o644, sums + "\n")?;
        for script in ["postinst", "prerm", "postrm"] {
            tree.add(&format!("DEBIAN/{script}"), 0o755, read(&packaging.join("debian").join(script))?)?;
        }

        let out = self.out.unwrap_or_else(|| workspace().join("target/debian"));
        fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;
        let package = out.join(format!("limiter_{version}_{architecture}.deb"));
        Command::new("dpkg-deb")
            .args(["--root-owner-group", "-Zgzip", "-z4", "--build"])
            .arg(tree.root.path())
            .arg(&package)
            .read()?;
        Ok(package)
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// The highest `N` among the program's symbol versions `GLIBC_2.N`.
fn newest_glibc(program: &[u8]) -> u32 {
    let minor = |name: &[u8]| str::from_utf8(name.strip_prefix(b"GLIBC_2.")?).ok()?.split('.').next()?.parse().ok();
    program.split(|&byte| byte == 0).filter_map(minor).max().unwrap_or(0)
}
