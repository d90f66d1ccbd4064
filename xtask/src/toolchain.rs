//! The pinned compiler, library source and linker that make the BPF object reproducible.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::{
    folders::{Cache, workspace},
    process::{Run, step},
};

const RUST: &str = "1.100.1";
const LINKER: &str = "0.13.0";
/// The linker's feature for the LLVM that comes with `RUST`.
const LINKER_LLVM: &str = "llvm-23";
/// Where the standard library's source is, under a sysroot.
pub const LIBRARY: &str = "lib/rustlib/src/rust/library";

pub struct Toolchain {
    pub sysroot: PathBuf,
    pub linker: PathBuf,
}

impl Toolchain {
    /// Finds each part, and installs those that are missing.
    pub fn install() -> Result<Self> {
        let cache = Cache::open()?;
        let sysroot = compiler()?;
        install_library_source(&sysroot)?;
        let linker = linker(&sysroot, &cache)?;
        Ok(Self { sysroot, linker })
    }

    pub fn cargo(&self) -> Command {
        cargo(&self.sysroot)
    }

    /// A cargo that takes `-Zbuild-std`.
    pub fn cargo_with_library_source(&self) -> Command {
        let mut cargo = self.cargo();
        cargo.env("RUSTC_BOOTSTRAP", "1");
        cargo
    }

    /// LLVM's objcopy, which comes with rustc.
    pub fn objcopy(&self) -> Result<Command> {
        let mut rustc = Command::new(self.sysroot.join("bin/rustc"));
        let libraries = PathBuf::from(rustc.args(["--print", "target-libdir"]).read()?);
        let mut objcopy = Command::new(libraries.with_file_name("bin").join("rust-objcopy"));
        objcopy.env("LD_LIBRARY_PATH", self.sysroot.join("lib"));
        Ok(objcopy)
    }
}

/// Adds rustfmt and clippy to the current toolchain, if its profile left them out.
pub fn install_linters() -> Result<()> {
    for (verb, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if Command::new("cargo").args([verb, "--version"]).probe().is_none() {
            Command::new("rustup").args(["component", "add", component]).run()?;
        }
    }
    Ok(())
}

fn cargo(sysroot: &Path) -> Command {
    let mut cargo = Command::new(sysroot.join("bin/cargo"));
    // Cargo looks for clippy here before it asks rustup for the default toolchain's.
    let path = env::var_os("PATH").unwrap_or_default();
    let path = [sysroot.join("bin")].into_iter().chain(env::split_paths(&path));
    cargo.env("PATH", env::join_paths(path).expect("the folders came from a path"));
    cargo.env("RUSTC", sysroot.join("bin/rustc")).current_dir(workspace());
    cargo
}

/// The sysroot of Rust `RUST`.
fn compiler() -> Result<PathBuf> {
    let print_sysroot = ["--print", "sysroot"];
    let version = Command::new("rustc").arg("--version").read()?;
    if version.split(' ').nth(1) == Some(RUST) {
        return Ok(Command::new("rustc").args(print_sysroot).read()?.into());
    }
    let pinned = || Command::new("rustup").args(["run", RUST, "rustc"]).args(print_sysroot).probe();
    if let Some(sysroot) = pinned() {
        return Ok(sysroot.into());
    }
    step("Installing", &format!("Rust {RUST}"));
    let failure = format!(
        "the BPF object is built with Rust {RUST}, and this is {version}\n  \
         fix: install rustup, then `rustup toolchain install {RUST}`"
    );
    Command::new("rustup")
        .args(["toolchain", "install", RUST, "--no-self-update", "--profile", "minimal"])
        .args(["--component", "clippy,rust-src"])
        .run()
        .context(failure.clone())?;
    pinned().map(PathBuf::from).context(failure)
}

/// The BPF target has no prebuilt `core`.
fn install_library_source(sysroot: &Path) -> Result<()> {
    if sysroot.join(LIBRARY).join("Cargo.lock").exists() {
        return Ok(());
    }
    step("Installing", &format!("rust-src {RUST}"));
    let toolchain = sysroot.file_name().unwrap_or_default();
    Command::new("rustup").args(["component", "add", "rust-src", "--toolchain"]).arg(toolchain).run().context(
        "the BPF target needs the standard library's source, and it could not be installed\n  \
         fix: rustup component add rust-src",
    )
}

/// Builds bpf-linker against the compiler's own LLVM, so that the system needs none.
fn linker(sysroot: &Path, cache: &Cache) -> Result<PathBuf> {
    let root = cache.entry(&format!("bpf-linker-{LINKER}-rust-{RUST}"));
    let linker = root.join("bin/bpf-linker");
    let works = || Command::new(&linker).arg("--version").probe().is_some();
    if works() {
        return Ok(linker);
    }
    // A linker that was built before needs only these links renewed, if the toolchain has moved.
    let llvm = root.join("llvm");
    link_llvm(sysroot, &llvm.join("lib"))?;
    if !works() {
        step("Installing", &format!("bpf-linker {LINKER}"));
        cargo(sysroot)
            .args(["install", "--quiet", "--force", "--locked", &format!("bpf-linker@{LINKER}")])
            .args(["--no-default-features", "--features", LINKER_LLVM, "--root"])
            .arg(&root)
            .env("LLVM_PREFIX", &llvm)
            .run()?;
    }
    ensure!(works(), "{} does not start\n  fix: remove {}", linker.display(), root.display());
    Ok(linker)
}

/// Fills `folder` with links to the compiler's LLVM, under the names for linking and for loading.
fn link_llvm(sysroot: &Path, folder: &Path) -> Result<()> {
    let library = fs::read_dir(sysroot.join("lib"))?
        .flatten()
        .find(|entry| entry.file_name().to_string_lossy().starts_with("libLLVM.so."))
        .context("this Rust has no LLVM library of its own\n  fix: install Rust with rustup")?;
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    fs::create_dir_all(folder)?;
    symlink(library.path(), folder.join(library.file_name()))?;
    symlink(library.path(), folder.join("libLLVM.so"))?;
    Ok(())
}
