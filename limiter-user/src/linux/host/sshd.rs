//! Where sshd listens, or will once it has started.

use std::{collections::BTreeSet, fs, os::unix::fs::MetadataExt, path::Path};

use super::sockets::{self, Listener};

const CONFIGURATION: &str = "/etc/ssh";
/// This is where the socket that starts sshd on demand is given other ports.
const SOCKET_UNITS: [&str; 3] = [
    "/etc/systemd/system/ssh.socket*",
    "/etc/systemd/system/ssh*.socket.d/*.conf",
    "/run/systemd/generator/ssh.socket.d/*.conf",
];
/// Under its own unit the daemon may not look into other processes, and knows sshd's sockets by these.
const CGROUPS: [&str; 2] = ["/sys/fs/cgroup/system.slice/ssh.service", "/sys/fs/cgroup/system.slice/sshd.service"];
const MAX_INCLUDE_DEPTH: u32 = 4;

#[derive(Default)]
pub struct Sshd {
    /// The listeners at the last look, by inode, and the ports that were found then.
    seen: Option<(BTreeSet<u32>, Vec<u16>)>,
}

impl Sshd {
    /// It searches again only when the host's listeners have changed. Without tcp_diag, it goes by the files alone.
    pub fn ports(&mut self) -> Vec<u16> {
        // Anyone can name a program sshd, and what a session forwards listens on loopback.
        let mut listeners = sockets::listeners().unwrap_or_default();
        listeners.retain(|listener| listener.user == 0 && !listener.address.ip().is_loopback());
        let inodes = listeners.iter().map(|listener| listener.inode).collect();
        if let Some((_, ports)) = self.seen.as_ref().filter(|(seen, _)| *seen == inodes) {
            return ports.clone();
        }
        let mut ports = BTreeSet::from_iter(listening(&listeners));
        for pattern in SOCKET_UNITS.into_iter().chain(["sshd_config"]) {
            configured(pattern, 0, &mut ports);
        }
        self.seen.insert((inodes, ports.into_iter().collect())).1.clone()
    }
}

fn listening(listeners: &[Listener]) -> impl Iterator<Item = u16> {
    let processes =
        fs::read_dir("/proc").into_iter().flatten().flatten().take(if listeners.is_empty() { 0 } else { usize::MAX });
    let is_sshd = |name: String| ["sshd", "dropbear"].contains(&name.trim());
    let servers = processes.filter(|process| fs::read_to_string(process.path().join("comm")).is_ok_and(is_sshd));
    let descriptors = servers.filter_map(|process| fs::read_dir(process.path().join("fd")).ok()).flatten().flatten();
    let held: BTreeSet<_> = descriptors.filter_map(|descriptor| fs::read_link(descriptor.path()).ok()).collect();
    let cgroups: Vec<_> = CGROUPS.iter().filter_map(|path| Some(fs::metadata(path).ok()?.ino())).collect();
    // What is started over SSH stays in sshd's cgroup on a host without logind, so that is only the second choice.
    let is_own = move |listener: &&Listener| match held.is_empty() {
        true => listener.cgroup.is_some_and(|id| cgroups.contains(&id)),
        false => held.contains(Path::new(&format!("socket:[{}]", listener.inode))),
    };
    listeners.iter().filter(is_own).map(|listener| listener.address.port())
}

/// Adds the ports that are named in the files which match a pattern, and in those that they include.
fn configured(pattern: &str, depth: u32, ports: &mut BTreeSet<u16>) {
    let paths = glob::glob(&Path::new(CONFIGURATION).join(pattern).to_string_lossy()).into_iter().flatten().flatten();
    for text in paths.filter_map(|path| fs::read(path).ok()) {
        for line in String::from_utf8_lossy(&text).lines() {
            let mut words = line.split([' ', '\t', '=', '"']).filter(|word| !word.is_empty());
            match words.next().map(str::to_lowercase).as_deref() {
                Some("include") if depth < MAX_INCLUDE_DEPTH => {
                    words.for_each(|more| configured(more, depth + 1, ports))
                }
                Some("port" | "listenaddress" | "listenstream") => ports.extend(words.next().and_then(port)),
                _ => {}
            }
        }
    }
}

/// Reads the port of `2222`, `192.0.2.1:2222` or `[::]:2222`. A bare IPv6 address has none.
fn port(word: &str) -> Option<u16> {
    match word.rsplit_once(':') {
        Some((host, port)) => port.parse().ok().filter(|_| !host.contains(':') || host.ends_with(']')),
        None => word.parse().ok(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_port_is_read_from_each_form_of_address() {
        let words = ["2222", "192.0.2.1:2222", "[::]:2222", "host:2222", "192.0.2.1", "2001:db8::22"];
        assert_eq!(words.map(super::port), [Some(2222), Some(2222), Some(2222), Some(2222), None, None]);
    }
}
