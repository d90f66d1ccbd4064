//! The TCP ports that NAT forwards to one socket, as the daemon has found them in conntrack.
//!
//! XDP comes before NAT. With these it can ask the listener in a container for a cookie, and about a connection.

use super::tables::{FORWARDS, Forward, Tracker};
use crate::{
    base::{verifier::bounded_index, word::after},
    net::address::Address,
};

/// A network namespace, by the id that it has in this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Namespace(pub i32);

impl Namespace {
    pub const OWN: Self = Self(-1);
}

/// Where the packets to a port end up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub address: Address,
    pub port: u16,
    pub namespace: Namespace,
}

impl Tracker {
    #[inline(always)]
    fn forward(&self, hash: u64) -> &Forward {
        &self.forwards[bounded_index(hash as usize, FORWARDS)]
    }

    /// Gives where the packets to an address and port go, if that is known to be elsewhere.
    #[inline(always)]
    pub fn endpoint(&self, address: Address, port: u16) -> Option<Endpoint> {
        let hash = self.port_hash(address, port);
        let key = Some(self.forward(hash).key.get()).filter(|&key| key == hash)?;
        let Forward { address: [high, low], port, .. } = after(key, self.forward(hash));
        let (address, port) = (Address { high: high.get(), low: low.get() }, port.get());
        Some(Endpoint { address, port: port as u16, namespace: Namespace((port >> 32) as i32) })
    }

    /// With `None`, they go to more than one place, or to one that cannot be seen.
    pub fn set_endpoint(&self, address: Address, port: u16, endpoint: Option<Endpoint>) {
        if self.endpoint(address, port) != endpoint {
            let hash = self.port_hash(address, port);
            let forward = self.forward(hash);
            forward.key.compare_exchange(forward.key.get(), 0);
            if let Some(Endpoint { address: Address { high, low }, port, namespace }) = endpoint {
                forward.address.iter().zip([high, low]).for_each(|(word, half)| word.set(half));
                forward.port.set((namespace.0 as u64) << 32 | u64::from(port));
                forward.key.compare_exchange(0, hash);
            }
        }
    }
}
