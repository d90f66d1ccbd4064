//! What the tests of services and dependencies share.

use std::net::{SocketAddr, TcpStream};

use anyhow::Result;
use limiter_tests::{
    daemon::Daemon, instance::Instance, namespace::Namespace, packet::SERVER_V4, process::wait_for, tcp,
};

use crate::lab::{Lab, PORT};

/// A check that tells quickly, and a breaker that follows it quickly both ways.
pub fn watch(url: &str) -> String {
    format!(
        "check = {{ url = '{url}', every = '20ms', timeout = '500ms' }}\n\
         breaker = {{ min_calls = 2, window = '2s', open = '200ms', max_open = '200ms', probes = 2 }}\n"
    )
}

/// A `[[service]]` table. More keys may follow it.
pub fn service(name: &str, traffic: &str) -> String {
    format!("\n[[service]]\nname = '{name}'\nmatch = {:?}\n", traffic.split(' ').collect::<Vec<_>>())
}

/// A `[[dependency]]` table. More keys may follow it.
pub fn dependency(name: &str, addresses: &[SocketAddr]) -> String {
    let addresses: Vec<_> = addresses.iter().map(ToString::to_string).collect();
    format!("\n[[dependency]]\nname = '{name}'\naddresses = {addresses:?}\n")
}

/// Connects to each address in turn: a `P` for a connection, which is closed again, and a `D` for a reset.
pub fn outcomes(from: &Namespace, addresses: &[SocketAddr]) -> Result<String> {
    addresses.iter().map(|&address| Ok(if tcp::connect(from, address)?.is_some() { 'P' } else { 'D' })).collect()
}

impl Lab {
    /// As `running`, with the instance that lets the client see the limiter's resets.
    pub fn refusing(rest: &str) -> Result<(Self, Daemon, Instance)> {
        let (lab, daemon) = Self::running(rest)?;
        let peer = Instance::receiving_resets(&lab.network.client)?;
        Ok((lab, daemon, peer))
    }

    /// Connects to `PORT` over IPv4, unless a reset answers.
    pub fn call(&self) -> Result<Option<TcpStream>> {
        tcp::connect(&self.network.client, (SERVER_V4, PORT))
    }

    /// Calls until it is let in.
    pub fn await_place(&self) -> Result<TcpStream> {
        wait_for("a call to be let in", || self.call())
    }

    /// The outcomes of a call to each of these ports, over IPv4.
    pub fn call_ports(&self, ports: &[u16]) -> Result<String> {
        outcomes(&self.network.client, &ports.iter().map(|&port| (SERVER_V4, port).into()).collect::<Vec<_>>())
    }
}
