//! Runs the machine tier, which boots a whole Debian system and installs the package on it.

use std::{fs, path::PathBuf, process::Command};

use anyhow::Result;
use tempfile::TempDir;

use super::{Selection, kernel::Files};
use crate::{
    architecture::Architecture,
    cargo::Built,
    folders::{Cache, digest, workspace},
    package::Package,
    process::{Run, as_root, step},
};

/// Makes the disk image `$1` of the release `$2`, with the modules in `$3` and the unit `$4`. The kernel has NVMe and
/// ext4 built in, so it needs no initramfs.
const MAKE_DISK: &str = r#"
root="$1.root"
trap 'rm -rf "$root"' EXIT
mmdebstrap --quiet --variant=minbase \
    --include=systemd-sysv,udev,dbus,kmod,iproute2,ethtool,procps,sudo,redis-server,openssh-server "$2" "$root"
cp --archive "$3" "$root/usr/lib"
cp "$4" "$root/etc/systemd/system"
systemctl --quiet --root="$root" enable "$(basename "$4")" systemd-networkd
systemctl --quiet --root="$root" disable redis-server ssh systemd-networkd-wait-online
echo guest > "$root/etc/hostname"
echo '127.0.0.1 localhost guest' > "$root/etc/hosts"
: > "$root/etc/resolv.conf"
mke2fs -q -t ext4 -d "$root" "$1" 2G > /dev/null
"#;

pub fn run(kernel: &Files, selection: &Selection) -> Result<()> {
    let built = Built::dev(&["--bin", "limiter", "--test", "machine"])?;
    let list = Command::new(built.program("machine")?).arg("--list").read()?;
    let names = list.lines().filter_map(|line| line.strip_suffix(": test"));
    let tests: Vec<_> = names.filter(|test| selection.includes(test)).collect();
    if tests.is_empty() {
        return Ok(());
    }

    // An emulated dpkg is slow over debugging information.
    let scratch = TempDir::new()?;
    let binary = scratch.path().join("limiter");
    Command::new("strip").arg(built.program("limiter")?).arg("-o").arg(&binary).run()?;
    let out = Some(scratch.path().into());
    let package = Package { binary: Some(binary), out, architecture: Architecture::HOST }.build()?;
    let files = [("KERNEL", &kernel.image), ("DISK", &disk(kernel)?), ("PACKAGE", &package)];
    step("Booting", &format!("Debian with systemd, on Linux {}", kernel.name));
    as_root("env")?
        .args(files.map(|(name, path)| format!("LIMITER_MACHINE_{name}={}", path.display())))
        .arg(built.program("machine")?)
        .args(["--test-threads=1", "--exact"])
        .args(tests)
        .run()
}

fn disk(kernel: &Files) -> Result<PathBuf> {
    // The package needs a C library as new as this machine's.
    let system = fs::read_to_string("/etc/os-release")?;
    let own = system.lines().find_map(|line| line.strip_prefix("VERSION_CODENAME="));
    let release = own.filter(|_| system.lines().any(|line| line == "ID=debian")).unwrap_or("stable");
    let unit = workspace().join("tests/tests/machine/test-shell.service");
    let name = format!("disk-{}-{}", kernel.name, digest((MAKE_DISK, release, fs::read(&unit)?)));
    Cache::open()?.get_or_make(&name, |output| {
        step("Installing", &format!("Debian {release} on a disk image"));
        as_root("sh")?.args(["-ec", MAKE_DISK, "sh"]).arg(output).arg(release).args([&kernel.modules, &unit]).run()
    })
}
