//! Enters the connections that were open before their caps came into force.

use std::net::SocketAddr;

use limiter_ebpf::{
    algorithms::bulkhead::{Bulkhead, Connection, Fingerprint, Place, Socket, Sockets},
    base::{time::Nanos, word::CacheLine},
    collections::table::Memory,
    net::address::{Family, SourceKind},
};

/// The state, with every connection in it taken to be open.
struct AllOpen<'a>(&'a [CacheLine]);

impl Memory for AllOpen<'_> {
    fn line(&self, index: u32) -> Option<&CacheLine> {
        self.0.get(index as usize)
    }
}

impl Sockets for AllOpen<'_> {
    fn socket(&self, _: &CacheLine) -> Socket {
        Socket::Open
    }

    fn repeat(&self, count: u32, turn: impl FnMut(u32) -> Option<()>) {
        (0..count).try_for_each(turn);
    }
}

pub fn identify(bulkhead: &Bulkhead, (server, client): (SocketAddr, SocketAddr)) -> (Connection, Fingerprint) {
    let (family, from) = (Family::of(client.ip()), client.ip().into());
    let connection = Connection::new(family, from, server.ip().into(), [client.port(), server.port()]);
    (connection, bulkhead.fingerprint(SourceKind::of(family, from), from, &connection))
}

/// Counts each connection, which is given as its server and its client.
pub fn count(memory: &[CacheLine], bulkhead: &Bulkhead, all: impl Iterator<Item = ((SocketAddr, SocketAddr), Place)>) {
    for ((connection, fingerprint), place) in all.map(|(ends, place)| (identify(bulkhead, ends), place)) {
        bulkhead.check(AllOpen(memory), fingerprint, Nanos(0)).insert(&connection, place);
    }
}
