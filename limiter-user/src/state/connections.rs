//! Enters the connections that were open before their caps came into force.

use std::net::SocketAddr;

use limiter_ebpf::{
    algorithms::bulkhead::{Bulkhead, Connection, Socket, Sockets},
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

/// Counts each connection, which is given as its server and its client.
pub fn count(memory: &[CacheLine], bulkhead: &Bulkhead, all: impl Iterator<Item = (SocketAddr, SocketAddr)>) {
    for (server, client) in all {
        let (family, from) = (Family::of(client.ip()), client.ip().into());
        let connection = Connection::new(family, from, server.ip().into(), [client.port(), server.port()]);
        let fingerprint = bulkhead.fingerprint(SourceKind::of(family, from), from, &connection);
        bulkhead.check(AllOpen(memory), fingerprint, Nanos(0)).insert(&connection);
    }
}
