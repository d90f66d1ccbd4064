//! Tells the tracker of the flows that began before its hooks were there.

use std::{collections::HashSet, fs, net::SocketAddr};

use anyhow::{Context, Result};
use limiter_ebpf::{
    algorithms::tracker::{PortRole, Tracker},
    collections::expiring::Time,
    net::{
        flow::Flow,
        packet::{TCP, UDP},
    },
};

use super::{
    Interface, addresses,
    conntrack::{self, Flows, Tracked},
    sockets::{self, Ends},
};

/// Within this many seconds, every client that is talking to a UDP server has been heard.
const SETTLING: u64 = 2;

pub struct OlderFlows {
    udp: Vec<Ends>,
}

fn warn(error: &anyhow::Error) {
    log::warn!("replies on connections that are already open may meet the rules: {error:#}");
}

impl OlderFlows {
    /// Runs before the hooks are attached, so that they take no server's answer for the start of a flow.
    pub fn mark_ports(tracker: &Tracker, now: Time) -> Self {
        let udp = sockets::udp().inspect_err(warn).unwrap_or_default();
        for (local, _) in udp.iter().filter(|(_, remote)| remote.port() == 0) {
            tracker.set_role(local.port(), PortRole::Older, now.after(SETTLING));
        }
        Self { udp }
    }

    /// Runs after they are attached, so that no flow begins unseen in between.
    pub fn adopt(self, tracker: &Tracker, interfaces: &[Interface], now: Time) {
        _ = self.adopt_sockets(tracker, now).inspect_err(warn);
        _ = adopt_forwarded(tracker, interfaces, now).inspect_err(warn);
    }

    /// A connection is taken for this host's own if its port is one for clients, and nothing listens there.
    fn adopt_sockets(self, tracker: &Tracker, now: Time) -> Result<()> {
        let range = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range")?;
        let lowest: u16 = range.split_whitespace().next().unwrap_or_default().parse()?;
        let listening = HashSet::from_iter(sockets::listeners()?.iter().map(|listener| listener.address.port()));
        let (unconnected, connected): (Vec<_>, _) = self.udp.into_iter().partition(|(_, remote)| remote.port() == 0);
        let unconnected: HashSet<_> = unconnected.iter().map(|(local, _)| local.port()).collect();
        for (protocol, all, served) in [(TCP, sockets::connections()?, listening), (UDP, connected, unconnected)] {
            for (local, remote) in all {
                tracker.adopt(
                    Flow::between(protocol, local, remote),
                    local.port() >= lowest && !served.contains(&local.port()),
                    now,
                );
            }
        }
        sockets::attempts()?
            .into_iter()
            .for_each(|(local, remote)| tracker.adopt(Flow::between(TCP, local, remote), true, now));
        Ok(())
    }
}

/// What comes in for a flow is its original direction if a client outside started it, and otherwise its reply
/// direction.
fn adopt_forwarded(tracker: &Tracker, interfaces: &[Interface], now: Time) -> Result<()> {
    let own: HashSet<_> = addresses(interfaces)?.into_iter().collect();
    let adopt = |Tracked { protocol, original, reply, .. }| {
        let incoming = |[remote, local]: [SocketAddr; 2]| Flow::between(protocol, local, remote);
        if matches!(protocol, TCP | UDP) {
            tracker.adopt(incoming(original), false, now);
            // conntrack picks an open connection up in whichever direction it first sees, so for TCP only NAT is proof.
            tracker.adopt(
                incoming(reply),
                own.contains(&reply[1].ip()) && (protocol == UDP || reply[1] != original[0]),
                now,
            );
        }
    };
    conntrack::each(Flows::Answered, adopt).context("cannot list conntrack's flows")
}
