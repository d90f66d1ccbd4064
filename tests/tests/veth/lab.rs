//! The setting of most tests: a client, and a server that listens on one port behind a limiter.

use std::{
    net::IpAddr,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use anyhow::Result;
use limiter_tests::{
    daemon::Daemon,
    instance::Instance,
    network::{DEVICE, Network},
    packet::Packet,
    traffic::{Sender, Sink, Wire},
};

pub const PORT: u16 = 9000;
/// The rule of most tests, as flags.
pub const TEN_A_DAY: &str = "--match udp/9000 --rate 10/day";

/// A `[[rule]]` table. More keys may follow it.
pub fn rule(name: &str, traffic: &str, rate: &str) -> String {
    format!("\n[[rule]]\nname = \"{name}\"\nmatch = \"{traffic}\"\nrate = \"{rate}\"\n")
}

/// The rule of most tests, named `main`.
pub fn ten_a_day() -> String {
    rule("main", "udp/9000", "10/day")
}

/// A whole file: the veth, and then `rest`.
pub fn config(rest: &str) -> String {
    format!("interfaces = [\"{DEVICE}\"]\n{rest}")
}

pub struct Lab {
    pub limiter: Instance,
    pub network: Network,
    pub sink: Sink,
    pub wire: Wire,
}

impl Lab {
    pub fn new() -> Result<Self> {
        let network = Network::new()?;
        Ok(Self {
            limiter: Instance::new(&network.server)?,
            sink: Sink::new(&network.server, PORT)?,
            wire: Wire::out_of(&network.client, DEVICE)?,
            network,
        })
    }

    /// A lab whose daemon runs on `config(rest)`.
    pub fn running(rest: &str) -> Result<(Self, Daemon)> {
        let lab = Self::new()?;
        let daemon = lab.limiter.start_with(&config(rest))?;
        Ok((lab, daemon))
    }

    /// Sends datagrams to `PORT` from a real socket, and counts those that arrive.
    pub fn send(&self, from: impl Into<IpAddr>, datagrams: u64) -> Result<u64> {
        Sender::new(&self.network.client, from, PORT)?.send(datagrams, 32)?;
        self.sink.count()
    }

    /// Sends a built packet, and counts the datagrams that arrive at `PORT`.
    pub fn inject(&self, packet: &Packet, times: u64) -> Result<u64> {
        self.wire.send(&packet.bytes(), times)?;
        self.sink.count()
    }

    pub fn is_attached(&self) -> Result<bool> {
        Ok(self.network.server.xdp_program(DEVICE)?.is_some())
    }

    /// Sends `packets` over and over while `work` runs, and returns how many times each was sent.
    pub fn under_traffic(&self, packets: &[Packet], work: impl FnOnce() -> Result<()>) -> Result<u64> {
        /// With the pauses, this ends the traffic in about a minute, should `work` panic.
        const MOST: u64 = 400_000;
        let (frames, done) = (packets.iter().map(Packet::bytes), AtomicBool::new(false));
        let frames: Vec<_> = frames.collect();
        thread::scope(|scope| {
            let traffic = scope.spawn(|| {
                let mut sent = 0;
                while sent < MOST && !done.load(Ordering::Relaxed) {
                    frames.iter().try_for_each(|frame| self.wire.send(frame, 1))?;
                    sent += 1;
                    thread::sleep(Duration::from_micros(100));
                }
                Ok(sent)
            });
            let outcome = work();
            done.store(true, Ordering::Relaxed);
            outcome.and(traffic.join().expect("the traffic does not panic"))
        })
    }
}
