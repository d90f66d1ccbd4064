//! Finds where NAT sends the connections to this host's TCP ports.

use std::{
    collections::{HashMap, HashSet},
    fs,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use limiter_ebpf::{
    algorithms::tracker::{Endpoint, Namespace, Tracker},
    net::packet::TCP,
};
use netlink_packet_route::{
    RouteNetlinkMessage,
    address::{AddressAttribute, AddressMessage},
    link::{LinkAttribute, LinkMessage},
};

use super::{
    conntrack::{self, Flows, Tracked},
    netlink::{Extent, ask},
    sockets::Ends,
};

/// A port that has led to several places is taken to be balanced among them for this long.
const BALANCED: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Forwards {
    /// When each port was last seen to lead to several places.
    balanced: HashMap<SocketAddr, Instant>,
    next_look: Option<Instant>,
}

impl Forwards {
    /// Tells the tracker the endpoint of each port that has connections now. It takes a fiftieth of the time at most.
    pub fn look(&mut self, tracker: &Tracker) -> Result<()> {
        let started = Instant::now();
        if self.next_look.is_some_and(|next| started < next) {
            return Ok(());
        }
        let mut ports = HashMap::new();
        let note = |Tracked { protocol, original: [client, port], reply: [server, seen_as], .. }| {
            // A cookie is made of the client's address, so that must stay as it is.
            let counts = protocol == TCP && !client.ip().is_loopback();
            if counts && (*ports.entry(port).or_insert(server) != server || seen_as != client) {
                self.balanced.insert(port, started);
            }
        };
        conntrack::sample(Flows::Forwarded, note).context("cannot list conntrack's flows")?;
        // The flows of a rule that has been removed can outlast it by days.
        let note = |Tracked { protocol, original: [client, port], reply: [server, _], .. }| {
            let is_direct = protocol == TCP && server == port && client.ip() != port.ip() && !client.ip().is_loopback();
            if is_direct && (ports.contains_key(&port) || tracker.endpoint(port.ip().into(), port.port()).is_some()) {
                ports.insert(port, port);
                self.balanced.insert(port, started);
            }
        };
        conntrack::sample(Flows::Answered, note).context("cannot list conntrack's flows")?;
        self.balanced.retain(|_, seen| started - *seen < BALANCED);
        // The kernel must pick a connection up from its ACK, since XDP has answered the SYN.
        let is_loose =
            || fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_tcp_loose").is_ok_and(|it| it.trim() != "0");
        let owners = if !ports.is_empty() && is_loose() { owners()? } else { HashMap::new() };
        for (port, server) in ports {
            let namespace = owners.get(&server.ip()).copied().flatten().filter(|_| !self.balanced.contains_key(&port));
            let endpoint = |namespace| Endpoint { address: server.ip().into(), port: server.port(), namespace };
            tracker.set_endpoint(port.ip().into(), port.port(), namespace.map(endpoint));
        }
        self.next_look = Some(started + 50 * started.elapsed());
        Ok(())
    }
}

/// Gives the namespace of each address, here and at the other end of a veth, unless several have it.
fn owners() -> Result<HashMap<IpAddr, Option<Namespace>>> {
    let (mut ids, mut owners) = (HashSet::from([Namespace::OWN.0]), HashMap::new());
    ask(RouteNetlinkMessage::GetLink(LinkMessage::default()), Extent::All, |answer| {
        let RouteNetlinkMessage::NewLink(link) = answer else { return };
        ids.extend(
            link.attributes
                .iter()
                .filter_map(|it| if let LinkAttribute::LinkNetNsId(id) = it { Some(*id) } else { None }),
        );
    })?;
    for namespace in ids.into_iter().map(Namespace) {
        let mut question = AddressMessage::default();
        question
            .attributes
            .extend((namespace != Namespace::OWN).then_some(AddressAttribute::TargetNetNsId(namespace.0)));
        // It fails for a namespace that has just gone.
        _ = ask(RouteNetlinkMessage::GetAddress(question), Extent::Chosen, |answer| {
            let RouteNetlinkMessage::NewAddress(message) = answer else { return };
            for attribute in message.attributes {
                if let AddressAttribute::Address(address) = attribute {
                    owners.entry(address).or_insert(Some(namespace)).take_if(|&mut first| first != namespace);
                }
            }
        });
    }
    Ok(owners)
}

/// Gives each open connection that NAT forwards: its ends on the wire, and those that its socket has.
pub fn connections() -> Result<Vec<[Ends; 2]>> {
    let mut all = Vec::new();
    let note = |Tracked { original: [client, port], reply, is_open, .. }| {
        all.extend(is_open.then_some([(port, client), reply.into()]));
    };
    conntrack::each(Flows::ForwardedAndAssured, note).map(|()| all).context("cannot list conntrack's flows")
}
