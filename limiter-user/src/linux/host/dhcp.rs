//! The DHCP servers that this host has its leases from, as each kind of client records them.

use std::{fs, net::IpAddr};

/// systemd-networkd, NetworkManager, dhclient and dhcpcd.
const FOLDERS: [&str; 7] = [
    "/run/systemd/netif/leases",
    "/run/NetworkManager/devices",
    "/var/lib/NetworkManager",
    "/var/lib/dhcp",
    "/var/lib/dhclient",
    "/var/lib/dhcpcd",
    "/var/db/dhcpcd",
];
const KEYS: [&str; 3] = ["SERVER_ADDRESS=", "dhcp4.dhcp_server_identifier=", "option dhcp-server-identifier "];
/// A DHCP server keeps its own leases in some of those folders, and that file can be large.
const MAX_BYTES: u64 = 1 << 20;

pub fn servers() -> Vec<IpAddr> {
    let files = FOLDERS.iter().filter_map(|folder| fs::read_dir(folder).ok()).flatten().flatten();
    let small = files.filter(|file| file.metadata().is_ok_and(|it| it.is_file() && it.len() <= MAX_BYTES));
    let mut servers: Vec<_> = small.filter_map(|file| server(&fs::read(file.path()).ok()?)).collect();
    servers.sort_unstable();
    servers
}

/// That of the latest lease in a file.
fn server(lease: &[u8]) -> Option<IpAddr> {
    const OPTIONS: usize = 236;
    const MAGIC: [u8; 4] = [99, 130, 83, 99];
    const SERVER_IDENTIFIER: u8 = 54;
    // dhcpcd keeps the server's message as it came.
    if let Some(mut options) = lease.get(OPTIONS..).and_then(|rest| rest.strip_prefix(&MAGIC)) {
        loop {
            options = match *options {
                [SERVER_IDENTIFIER, 4, a, b, c, d, ..] => return Some([a, b, c, d].into()),
                [0, ..] => &options[1..],
                [_, length, ..] => options.get(2 + usize::from(length)..)?,
                _ => return None,
            };
        }
    }
    let value =
        |line: &str| KEYS.iter().find_map(|key| line.trim().strip_prefix(key)?.trim_end_matches(';').parse().ok());
    String::from_utf8_lossy(lease).lines().rev().find_map(value)
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_client_s_lease_names_its_server() {
        let message = [&[0; 236][..], &[99, 130, 83, 99, 53, 1, 5, 0, 54, 4, 10, 0, 0, 2, 255]].concat();
        let leases = [
            &b"ADDRESS=10.0.0.9\nSERVER_ADDRESS=10.0.0.2\n"[..],
            b"[dhcp4]\ndhcp4.dhcp_server_identifier=10.0.0.2\n",
            b"lease {\n  option dhcp-server-identifier 10.0.0.1;\n}\nlease {\n  option dhcp-server-identifier 10.0.0.2;\n}",
            &message,
        ];
        assert_eq!(leases.map(super::server), [Some([10, 0, 0, 2].into()); 4]);
    }
}
