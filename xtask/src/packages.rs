//! The system's programs that the tasks use, and the Debian packages that hold them.

use anyhow::{Result, ensure};

use crate::process::{Run, as_root, find, step};

#[derive(Clone, Copy)]
pub struct Tool {
    program: &'static str,
    package: &'static str,
}

const fn tool(program: &'static str, package: &'static str) -> Tool {
    Tool { program, package }
}

/// To make namespaces and devices.
pub const NETWORK: &[Tool] = &[tool("ip", "iproute2")];
/// To send real traffic in the tests.
pub const TRAFFIC: &[Tool] = &[tool("ping", "iputils-ping"), tool("iperf3", "iperf3")];
/// To boot another kernel.
pub const VM: &[Tool] = &[tool("qemu-system-x86_64", "qemu-system-x86"), tool("busybox", "busybox")];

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
    as_root("env")?
        .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-qq", "--yes"])
        .arg("--no-install-recommends")
        .args(packages)
        .run()
}

/// Brings the package lists up to date, as far as their sources can be reached.
pub fn refresh() -> Result<()> {
    // One broken third-party source fails the update, though the lists that matter did arrive.
    if let Err(error) = as_root("apt-get")?.args(["update", "-qq"]).run() {
        eprintln!("warning: {error}; going on with the package lists at hand");
    }
    Ok(())
}
