//! What this host serves, for `[protect]` and `init`.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs,
    time::Instant,
};

use anyhow::Result;
use limiter_ebpf::{
    algorithms::tracker::Tracker,
    collections::expiring::Time,
    net::packet::{TCP, UDP},
};

use super::{
    Interface, addresses,
    conntrack::{self, Flows},
    sockets,
};
use crate::{
    config::{Protocol, Traffic},
    protect::Host,
};

/// Linux gives a client a port from here up.
const EPHEMERAL: u16 = 32_768;
/// DHCP clients read these ports through packet sockets, which are not listed.
pub const DHCP_CLIENTS: [u16; 2] = [68, 546];

/// Gives the TCP ports that can be reached from outside.
pub fn tcp_ports() -> Result<BTreeSet<u16>> {
    let addresses = sockets::listeners()?.into_iter().map(|listener| listener.address);
    Ok(addresses.filter(|address| !address.ip().is_loopback()).map(|address| address.port()).collect())
}

/// Gives the UDP sockets that can be.
pub fn udp_sockets() -> Result<Vec<sockets::Receiver>> {
    Ok(sockets::receivers()?.into_iter().filter(|socket| !socket.address.ip().is_loopback()).collect())
}

#[derive(Default)]
pub struct Survey {
    /// The drops of each UDP socket, by inode, and when they were read.
    drops: Option<(HashMap<u32, u32>, Instant)>,
    /// The protocols and ports that NAT has been seen to forward.
    forwarded: BTreeSet<(u8, u16)>,
}

impl Survey {
    pub fn read(&mut self, tracker: &Tracker, now: Time, management: &[Traffic]) -> Result<Host> {
        let interfaces = Interface::all()?;
        let forwards = |path| fs::read_to_string(format!("/proc/sys/net/{path}")).is_ok_and(|text| text.trim() != "0");
        conntrack::each(Flows::Forwarded, |flow| _ = self.forwarded.insert((flow.protocol, flow.original[1].port())))?;
        let mut host = Host {
            tcp_ports: tcp_ports()?,
            udp_ports: DHCP_CLIENTS.into(),
            addresses: addresses(&interfaces)?.into_iter().collect(),
            translates: !self.forwarded.is_empty()
                || forwards("ipv4/ip_forward")
                || forwards("ipv6/conf/all/forwarding"),
            has_tunnels: has_tunnels(&interfaces)?,
            overflow: BTreeMap::new(),
        };
        for (number, protocol) in [(TCP, Protocol::Tcp), (UDP, Protocol::Udp)] {
            let ports = host.ports_mut(number);
            ports.extend((0..=u16::MAX).filter(|&port| tracker.has_answered(number, port, now)));
            ports.extend(self.forwarded.iter().filter(|(own, _)| *own == number).map(|(_, port)| port));
            let named = management.iter().filter(|traffic| traffic.protocol == protocol);
            ports.extend(named.flat_map(|traffic| traffic.ports.clone().unwrap_or(0..=u16::MAX)));
        }

        let sockets = udp_sockets()?;
        let drops = sockets.iter().map(|socket| (socket.inode, socket.drops)).collect();
        let last = self.drops.replace((drops, Instant::now()));
        for socket in sockets {
            let (port, before) =
                (socket.address.port(), last.as_ref().map(|(drops, at)| (drops.get(&socket.inode), at)));
            // A resolver has thousands of sockets that last for one query.
            if port < EPHEMERAL || before.is_none_or(|(drops, _)| drops.is_some()) {
                host.udp_ports.insert(port);
            }
            if let Some((Some(&drops), at)) = before
                && drops != socket.drops
            {
                *host.overflow.entry(port).or_default() +=
                    f64::from(socket.drops.wrapping_sub(drops)) / at.elapsed().as_secs_f64();
            }
        }
        Ok(host)
    }
}

fn has_tunnels(interfaces: &[Interface]) -> Result<bool> {
    const KINDS: [&str; 10] =
        ["gre", "gretap", "ip6gre", "ip6gretap", "erspan", "ip6erspan", "ipip", "sit", "ip6tnl", "ppp"];
    /// The kernel makes these as soon as their modules are loaded.
    const FALLBACKS: [&str; 7] = ["gre0", "gretap0", "erspan0", "ip6gre0", "tunl0", "sit0", "ip6tnl0"];
    let tunnels =
        interfaces.iter().filter(|interface| interface.kind.as_deref().is_some_and(|kind| KINDS.contains(&kind)));
    let (fallbacks, made): (Vec<_>, Vec<_>) = tunnels.cloned().partition(|tunnel| FALLBACKS.contains(&&*tunnel.name));
    Ok(!made.is_empty() || !fallbacks.is_empty() && !addresses(&fallbacks)?.is_empty())
}
