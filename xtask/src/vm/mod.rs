//! Runs the kernel and veth tests on one of Debian's kernels, in QEMU.

pub mod guest;
mod initramfs;
mod kernel;
mod selection;

use std::{
    io::{BufRead, BufReader},
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
pub use kernel::Kernel;
pub use selection::Selection;

use self::initramfs::Initramfs;
use crate::{
    cargo::Built,
    packages,
    process::{find, step},
};

/// What the veth tests run, where busybox has none or one that takes other options.
const TOOLS: [&str; 18] = [
    "ip",
    "tc",
    "sh",
    "env",
    "install",
    "mount",
    "unshare",
    "setpriv",
    "setarch",
    "ping",
    "iperf3",
    "tcpdump",
    "editcap",
    "tmux",
    "ethtool",
    "redis-server",
    "redis-cli",
    "openssl",
];
/// tmux starts only with this.
const LOCALE: &str = "usr/lib/locale/C.utf8/LC_CTYPE";

pub fn run(kernel: &Kernel, selection: &Selection) -> Result<()> {
    ensure!(
        cfg!(target_arch = "x86_64"),
        "the guest runs this machine's binaries on an x86-64 kernel\n  fix: run this on x86-64"
    );
    packages::install(&[packages::NETWORK, packages::TRAFFIC, packages::VIEW, packages::FLEET, packages::VM])?;
    let kernel = kernel.fetch()?;
    let built = Built::dev(&["--bin", "xtask", "--bin", "limiter", "--test", "kernel", "--test", "veth"])?;

    let mut initramfs = Initramfs::new()?;
    // The tests' build may have replaced the file that this process was started from.
    initramfs.add_program("init", &built.program("xtask")?)?;
    for name in ["limiter", "kernel", "veth"] {
        initramfs.add_program(&format!("bin/{name}"), &built.program(name)?)?;
    }
    for name in ["busybox"].into_iter().chain(TOOLS) {
        let program = find(name).with_context(|| format!("{name} is not installed"))?;
        initramfs.add_program(&format!("bin/{name}"), &program)?;
    }
    initramfs.add_file(LOCALE, &Path::new("/").join(LOCALE))?;
    for (_, module) in guest::MODULES {
        initramfs.add_file(module, &kernel.modules.join(module))?;
    }

    step("Booting", &kernel.image.file_name().unwrap_or_default().to_string_lossy());
    boot(&kernel.image, initramfs.pack()?.path(), selection)
}

fn boot(image: &Path, initramfs: &Path, selection: &Selection) -> Result<()> {
    // The kernel hands the words after `--` to init.
    let line = format!("console=ttyS0 quiet panic=-1 -- guest {}", selection.words());
    let deadline = if selection.is_quick() { "15m" } else { "2h" };
    // With a thread for each CPU, a guest has panicked on code that the other CPU had just patched.
    let mut qemu = Command::new("timeout")
        .args(["--foreground", deadline, "qemu-system-x86_64", "-accel", "tcg,thread=single", "-cpu", "max"])
        .args(["-smp", "2", "-m", "3G", "-nodefaults", "-no-reboot", "-display", "none"])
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
