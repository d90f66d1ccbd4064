//! A real Unbound that knows one name, and the query for it.

use std::{fs, path::Path};

use anyhow::{Result, bail};

use crate::{
    namespace::Namespace,
    packet::{SERVER_V4, SERVER_V6},
    process::{Process, wait_for},
};

/// The query for the address of `www.example`.
pub const QUERY: &[u8] = b"\x12\x34\x01\x00\x00\x01\x00\x00\x00\x00\x00\x00\x03www\x07example\x00\x00\x01\x00\x01";
pub const ADDRESS: [u8; 4] = [203, 0, 113, 80];

pub fn is_truncated(answer: &[u8]) -> bool {
    answer.get(2).is_some_and(|flags| flags & 0x82 == 0x82)
}

/// Starts it on the server's addresses. It is killed on drop.
pub fn unbound(namespace: &Namespace, folder: &Path) -> Result<Process> {
    let config = format!(
        "server:\n interface: {SERVER_V4}\n interface: {SERVER_V6}\n access-control: 0.0.0.0/0 allow\n \
         access-control: ::/0 allow\n username: ''\n chroot: ''\n directory: ''\n pidfile: ''\n use-syslog: no\n verbosity: 1\n \
         module-config: iterator\n incoming-num-tcp: 200\n local-zone: . static\n \
         local-data: 'www.example. A 203.0.113.80'\n"
    );
    fs::write(folder.join("unbound.conf"), config)?;
    // `cargo xtask setup` unpacks it there.
    let program = Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/unbound/usr/sbin/unbound");
    let mut process = Process::spawn(namespace.command(program).args(["-d", "-c"]).arg(folder.join("unbound.conf")))?;
    wait_for("Unbound to listen", || match process.is_running()? {
        true => Ok(process.stderr()?.contains("start of service").then_some(())),
        false => bail!("Unbound ended: {}", process.wait()?),
    })?;
    Ok(process)
}
