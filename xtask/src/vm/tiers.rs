//! Runs the kernel and veth tiers inside a guest whose only file system is its initramfs.

use std::{
    env,
    fs::{self, File},
    io::{BufRead, BufReader},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use tempfile::{NamedTempFile, TempDir};

use super::{
    Selection,
    apt::{self, Apt},
    guest,
    kernel::Files,
};
use crate::{
    architecture::Architecture,
    cargo::Built,
    folders::{Cache, digest},
    process::{Run, step},
};

/// What the tests run. Busybox supplies the rest.
const PACKAGES: &[&str] = &[
    "acl",
    "busybox",
    "coreutils",
    "dash",
    "ethtool",
    "faketime",
    "iperf3",
    "iproute2",
    "iputils-ping",
    "kmod",
    "libc-bin",
    "libgcc-s1",
    "mount",
    "nftables",
    "nginx",
    "openssl",
    "redis-server",
    "tcpdump",
    "tmux",
    "util-linux",
    "wireguard-tools",
    "wireshark-common",
];

pub fn run(kernel: &Files, architecture: Architecture, selection: &Selection) -> Result<()> {
    let targets = ["--bin", "limiter", "--test", "kernel", "--test", "veth"];
    let (built, programs) = (Built::dev_for(architecture, &targets)?, TempDir::new()?);
    let bin = programs.path().join("usr/bin");
    fs::create_dir_all(&bin)?;
    // The tests' build may have replaced the file that this process was started from.
    fs::copy(built.program("xtask")?, programs.path().join("init"))?;
    fs::copy(env::var_os("LIMITER_BIN").map_or(built.program("limiter")?, PathBuf::from), bin.join("limiter"))?;
    for tier in ["kernel", "veth"] {
        fs::copy(built.program(tier)?, bin.join(tier))?;
    }

    // The kernel unpacks one archive after another.
    let initramfs = NamedTempFile::new()?;
    fs::copy(system(kernel, architecture)?, &initramfs)?;
    archive(programs.path(), File::options().append(true).open(&initramfs)?)?;
    step("Booting", &kernel.image.file_name().unwrap_or_default().to_string_lossy());
    boot(&kernel.image, initramfs.path(), architecture, selection)
}

/// The archive of the packages and the kernel's modules.
fn system(kernel: &Files, architecture: Architecture) -> Result<PathBuf> {
    Cache::open()?.get_or_make(&format!("initramfs-{}-{}", kernel.name, digest(PACKAGES)), |output| {
        let root = output.with_extension("root");
        for folder in ["bin", "sbin", "lib", "lib64"] {
            fs::create_dir_all(root.join("usr").join(folder))?;
            symlink(format!("usr/{folder}"), root.join(folder))?;
        }
        let apt = Apt::new(architecture)?;
        apt.download_all(PACKAGES)?.iter().try_for_each(|package| apt::unpack(package, &root))?;
        Command::new("cp").arg("--archive").arg(&kernel.modules).arg(root.join("usr/lib")).run()?;
        archive(&root, File::create(output)?)
    })
}

fn archive(root: &Path, output: File) -> Result<()> {
    let script = "find . | cpio --quiet --create --format=newc --owner=0:0";
    Command::new("sh").args(["-c", script]).current_dir(root).stdout(output).run()
}

fn boot(image: &Path, initramfs: &Path, architecture: Architecture, selection: &Selection) -> Result<()> {
    let (console, machine) = match architecture {
        Architecture::Amd64 => ("ttyS0", ["-machine", "pc", "-cpu", "max"]),
        // That of Graviton 2 and Ampere Altra.
        Architecture::Arm64 => ("ttyAMA0", ["-machine", "virt", "-cpu", "neoverse-n1"]),
    };
    // The kernel hands the words after `--` to init.
    let line = format!("console={console} quiet panic=-1 -- guest {}", selection.words());
    let deadline = if selection.is_quick() { "15m" } else { "2h" };
    // With a thread for each CPU, a guest has panicked on code that the other CPU had just patched.
    let mut qemu = Command::new("timeout")
        .args(["--foreground", deadline, architecture.emulator().program, "-accel", "tcg,thread=single"])
        .args(machine)
        .args(["-smp", "2", "-m", "4G", "-nodefaults", "-no-reboot", "-display", "none"])
        .args(["-serial", "stdio", "-append", &line, "-kernel"])
        .arg(image)
        .arg("-initrd")
        .arg(initramfs)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot start QEMU")?;
    let mut passed = false;
    for line in BufReader::new(qemu.stdout.take().expect("it was piped")).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        passed |= line == guest::PASSED;
        println!("{line}");
    }
    let status = qemu.wait()?;
    ensure!(status.success(), "QEMU failed, or ran for over {deadline} ({status})");
    ensure!(passed, "the tests failed in the guest; its output is above");
    Ok(())
}
