//! What the daemon writes into a rule's or a service's own state.

use std::net::SocketAddr;

use anyhow::Result;
use limiter_ebpf::{
    abi::state::RuleHeader,
    algorithms::bulkhead::{Bulkhead, Connection, Socket, Sockets},
    base::{time::Nanos, word::CacheLine},
    collections::table::Memory,
    net::address::{Family, SourceKind},
};

use super::{Kernel, maps::Mapped};
use crate::state::layout::Placement;

/// The state of every rule in force.
pub type StateMemory = Mapped<CacheLine>;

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

impl Kernel {
    pub fn memory(&self) -> Result<StateMemory> {
        Mapped::new(&self.state.memory)
    }

    /// Counts connections, given as server and client, that were open before their caps came into force.
    pub fn count_connections(
        &self,
        bulkhead: &Bulkhead,
        all: impl Iterator<Item = (SocketAddr, SocketAddr)>,
    ) -> Result<()> {
        let memory = self.memory()?;
        for (server, client) in all {
            let (family, from) = (Family::of(client.ip()), client.ip().into());
            let connection = Connection::new(family, from, server.ip().into(), [client.port(), server.port()]);
            let fingerprint = bulkhead.fingerprint(SourceKind::of(family, from), from, &connection);
            bulkhead.check(AllOpen(&memory), fingerprint, Nanos(0)).insert(&connection);
        }
        Ok(())
    }

    /// See [`crate::state::layout::Layout::sweep`].
    pub fn sweep(&self) -> Result<()> {
        self.memory().map(|memory| self.layout().sweep(&memory, || self.now()))
    }

    /// Makes a rule with a warm-up cold.
    pub fn reset_warmup(&self, place: &Placement) -> Result<()> {
        self.memory()?[place.first as usize].view::<RuleHeader>().warmth.reset();
        Ok(())
    }
}
