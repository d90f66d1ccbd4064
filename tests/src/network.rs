//! A client and a server, joined by a veth and to nothing else.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::Result;

use crate::{
    namespace::Namespace,
    packet::{CLIENT_MAC, SERVER_MAC, SERVER_V4, SERVER_V6},
    process::{run, wait_for},
};

/// The name of the veth, at both ends.
pub const DEVICE: &str = "veth0";
pub const CLIENT_V4: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
pub const CLIENT_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 2);

pub struct Network {
    pub client: Namespace,
    pub server: Namespace,
}

impl Network {
    pub fn new() -> Result<Self> {
        let network = Self { client: Namespace::new()?, server: Namespace::new()? };
        network.add_veth(DEVICE)?;
        for address in [CLIENT_V4.into(), CLIENT_V6.into()] {
            network.add_client(address)?;
        }
        for address in [SERVER_V4.into(), SERVER_V6.into()] {
            add_address(&network.server, &network.client, address, SERVER_MAC)?;
        }
        Ok(network)
    }

    /// Another veth between the two, with no IP addresses. It takes the packet builder's frames.
    pub fn add_veth(&self, name: &str) -> Result<()> {
        let (server, client, peer) = (mac(SERVER_MAC), mac(CLIENT_MAC), self.client.path());
        self.server
            .ip(&format!("link add {name} address {server} type veth peer {name} address {client} netns {peer}"))?;
        for side in [&self.server, &self.client] {
            side.ip(&format!("link set {name} up"))?;
        }
        // The kernel starts a device's queue a moment after it has a carrier, and drops until then.
        for side in [&self.server, &self.client] {
            let is_up = || Ok(side.ip(&format!("link show {name}"))?.contains("state UP"));
            wait_for("the veth to come up", || is_up().map(|up| up.then_some(())))?;
        }
        Ok(())
    }

    /// Routes 100.64.0.0/10 and 2001:db8:f000::/36, where spoofed sources lie, to the client, which drops them. 198.18.0.0/16 becomes the
    /// client's.
    pub fn add_internet(&self) -> Result<()> {
        self.client.ip("route add local 198.18.0.0/16 dev lo")?;
        self.server.ip(&format!("route add 198.18.0.0/16 via {CLIENT_V4}"))?;
        self.server.ip(&format!("route add 2001:db8:f000::/36 via {CLIENT_V6}"))?;
        self.server.ip(&format!("route add 100.64.0.0/10 via {CLIENT_V4}")).map(drop)
    }

    /// Makes a container behind the server, at 172.17.0.2. As under Docker, its own traffic is masqueraded, and the
    /// server's port `published` is forwarded to its port `inner`.
    pub fn add_container(&self, published: u16, inner: u16) -> Result<Namespace> {
        let (host, container) = (&self.server, Namespace::new()?);
        host.ip(&format!("link add docker0 up type veth peer eth0 netns {}", container.path()))?;
        host.ip("address add 172.17.0.1/24 dev docker0")?;
        for words in ["link set eth0 up", "address add 172.17.0.2/24 dev eth0", "route add default via 172.17.0.1"] {
            container.ip(words)?;
        }
        host.set("ipv4/ip_forward", "1")?;
        let rules = format!(
            "table ip nat {{
               chain in {{ type nat hook prerouting priority -100; iifname {DEVICE} tcp dport {published} dnat to 172.17.0.2:{inner}; }}
               chain out {{ type nat hook postrouting priority 100; ip saddr 172.17.0.2 masquerade; }}
             }}"
        );
        run(host.command("nft").arg(rules))?.success()?;
        for (side, name) in [(host, "docker0"), (&container, "eth0")] {
            wait_for("the veth to come up", || {
                Ok(side.ip(&format!("link show {name}"))?.contains("state UP").then_some(()))
            })?;
        }
        Ok(container)
    }

    /// Gives the client another address, in 192.0.2.0/24 or 2001:db8::/32.
    pub fn add_client(&self, address: IpAddr) -> Result<()> {
        add_address(&self.client, &self.server, address, CLIENT_MAC)
    }
}

/// The peer is told where the address is, so that no packet waits for neighbour discovery.
fn add_address(owner: &Namespace, peer: &Namespace, address: IpAddr, at: [u8; 6]) -> Result<()> {
    let rest = if address.is_ipv4() { "/24" } else { "/32 nodad" };
    owner.ip(&format!("address add dev {DEVICE} {address}{rest}"))?;
    peer.ip(&format!("neighbour replace {address} lladdr {} dev {DEVICE}", mac(at)))?;
    Ok(())
}

fn mac(address: [u8; 6]) -> String {
    address.map(|byte| format!("{byte:02x}")).join(":")
}
