//! The system's programs that the tasks use, and the Debian packages that hold them.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::{
    folders,
    process::{Run, as_root, find, step},
};

#[derive(Clone, Copy)]
pub struct Tool {
    pub program: &'static str,
    package: &'static str,
}

pub const fn tool(program: &'static str, package: &'static str) -> Tool {
    Tool { program, package }
}

/// To make namespaces and devices.
pub const NETWORK: &[Tool] = &[tool("ip", "iproute2")];
/// To send real traffic, and to show a daemon another time, in the tests.
pub const TRAFFIC: &[Tool] = &[tool("ping", "iputils-ping"), tool("iperf3", "iperf3"), tool("faketime", "faketime")];
/// To ask a DNS server as a real client does.
pub const DNS: &[Tool] = &[tool("kdig", "knot-dnsutils")];
/// To run fail2ban.
pub const PYTHON: &[Tool] = &[tool("python3", "python3")];
/// The limiters and block lists that the benchmark and the tests compare with.
pub const RIVALS: &[Tool] =
    &[tool("xdp-filter", "xdp-tools"), tool("nft", "nftables"), tool("iptables-legacy", "iptables")];
/// To read a command's peak memory, in the benchmark.
pub const USAGE: &[Tool] = &[tool("time", "time")];
/// To run a fleet's store, cut hosts off from it and make its certificates, in the tests.
pub const FLEET: &[Tool] = &[
    tool("redis-server", "redis-server"),
    tool("nft", "nftables"),
    tool("openssl", "openssl"),
    tool("faketime", "faketime"),
];
/// To read what the operator's commands write, in the tests.
pub const VIEW: &[Tool] = &[
    tool("tcpdump", "tcpdump"),
    tool("tmux", "tmux"),
    tool("promtool", "prometheus"),
    tool("ethtool", "ethtool"),
    tool("systemd-analyze", "systemd"),
    tool("editcap", "wireshark-common"),
    tool("man", "man-db"),
    tool("setfacl", "acl"),
];
/// To build the package.
pub const DEBIAN: &[Tool] = &[tool("dpkg-deb", "dpkg")];
/// To build libFuzzer.
pub const CXX: &[Tool] = &[tool("c++", "g++")];
/// To build for arm64. The second is a file of the C library's headers.
pub const CROSS: &[Tool] = &[
    tool("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu"),
    tool("/usr/aarch64-linux-gnu/include/stdio.h", "libc6-dev-arm64-cross"),
];
/// To make the guests' file systems.
pub const VM: &[Tool] = &[
    tool("cpio", "cpio"),
    tool("depmod", "kmod"),
    tool("mmdebstrap", "mmdebstrap"),
    tool("mke2fs", "e2fsprogs"),
    tool("strip", "binutils"),
];

/// Installs those of the tools that are missing.
pub fn install(groups: &[&[Tool]]) -> Result<()> {
    let missing = groups.concat().into_iter().filter(|tool| find(tool.program).is_none());
    let packages: Vec<_> = missing.map(|tool| tool.package).collect();
    if packages.is_empty() {
        return Ok(());
    }
    let names = packages.join(" ");
    ensure!(
        find("apt-get").is_some(),
        "some programs are missing, and there is no apt-get to install them\n  \
         fix: install your distribution's equivalents of: {names}"
    );
    step("Installing", &names);
    refresh()?;
    apt_get("install")?.args(packages).run()
}

fn apt_get(verb: &str) -> Result<Command> {
    let mut command = as_root("env")?;
    command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", verb, "-qq", "--yes", "--no-install-recommends"]);
    Ok(command)
}

/// Puts a package in `target/NAME`, and installs the libraries that it needs. To install it would start a service on
/// this machine.
pub fn unpack(name: &str) -> Result<()> {
    let target = folders::workspace().join("target");
    if target.join(name).exists() {
        return Ok(());
    }
    refresh()?;
    fs::create_dir_all(&target)?;
    let scratch = TempDir::new_in(&target)?;
    download(name, scratch.path())?;
    let package = fs::read_dir(&scratch)?.next().context("apt-get downloaded nothing")??.path();
    let needs =
        String::from_utf8(Command::new("dpkg-deb").arg("--field").arg(&package).arg("Depends").output()?.stdout)?;
    let libraries: Vec<_> = needs.split(',').map(str::trim).filter(|need| need.starts_with("lib")).collect();
    if !libraries.is_empty() {
        apt_get("satisfy")?.args(libraries).run()?;
    }
    let unpacked = scratch.path().join("unpacked");
    Command::new("dpkg-deb").arg("--extract").arg(package).arg(&unpacked).run()?;
    Ok(fs::rename(unpacked, target.join(name))?)
}

/// Makes `target/valkey/bin/valkey-server`. Debian has had Valkey since release 13, and conda-forge serves the rest.
pub fn install_valkey() -> Result<()> {
    let prefix = folders::workspace().join("target/valkey");
    let server = prefix.join("bin/valkey-server");
    if server.exists() {
        return Ok(());
    }
    if let (None, Some(micromamba)) = (find("valkey-server"), find("micromamba")) {
        step("Installing", "valkey-server");
        let words = ["create", "--yes", "--quiet", "--channel", "conda-forge", "valkey-server", "--prefix"];
        return Command::new(micromamba).args(words).arg(prefix).run();
    }
    install(&[&[tool("valkey-server", "valkey-server")]])
        .context("the tests need Valkey\n  fix: put valkey-server or micromamba on the PATH")?;
    fs::create_dir_all(prefix.join("bin"))?;
    Ok(std::os::unix::fs::symlink(find("valkey-server").context("valkey-server did not install")?, server)?)
}

fn download(package: &str, folder: &Path) -> Result<()> {
    step("Downloading", package);
    Command::new("apt-get")
        // As root, apt would otherwise warn that its own user cannot write to the folder.
        .args(["download", "-qq", "-oAPT::Sandbox::User=root", package])
        .current_dir(folder)
        .run()
}

/// Brings the package lists up to date, as far as their sources can be reached.
fn refresh() -> Result<()> {
    // One broken third-party source fails the update, though the lists that matter did arrive.
    if let Err(error) = as_root("apt-get")?.args(["update", "-qq"]).run() {
        eprintln!("warning: {error}; going on with the package lists at hand");
    }
    Ok(())
}
