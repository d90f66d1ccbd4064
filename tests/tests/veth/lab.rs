//! The setting of most tests: a client, and a server that listens on one port behind a limiter.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream},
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
    process::wait_for,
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

pub fn ip(text: &str) -> IpAddr {
    text.parse().expect("an address")
}

/// Source number `n` of a flood, for up to four million.
pub fn spoofed(n: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(0x6440_0000 + n)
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

    /// Starts a daemon on the file as it now is, and shows it an /etc/resolv.conf that is the folder's `resolv.conf`.
    pub fn restart_with_resolver(&self, address: &str) -> Result<Daemon> {
        self.limiter.write("resolv.conf", &format!("nameserver {address}\n"))?;
        self.limiter.restart_after("mount --bind resolv.conf /etc/resolv.conf")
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

    /// A `P` for each of these sources from which a datagram reaches `PORT`, and a `D` for each other.
    pub fn probe(&self, sources: &str) -> Result<String> {
        self.probe_at(&self.sink, PORT, sources)
    }

    pub fn probe_at(&self, sink: &Sink, port: u16, sources: &str) -> Result<String> {
        let sources: Vec<_> = sources.split(' ').map(ip).collect();
        sources.iter().try_for_each(|&source| self.wire.send(&Packet::udp(source, port).bytes(), 1))?;
        let mut arrived = Vec::new();
        while let Some((source, _)) = sink.receive()? {
            arrived.push(source);
        }
        Ok(sources.iter().map(|source| if arrived.contains(source) { 'P' } else { 'D' }).collect())
    }

    /// Waits for a probe to give this result.
    pub fn await_probe(&self, sources: &str, expected: &str) -> Result<()> {
        wait_for(&format!("{expected} from {sources}"), || Ok((self.probe(sources)? == expected).then_some(())))
    }

    /// The kind and address of each row of `list`.
    pub fn listed(&self) -> Result<Vec<String>> {
        let rows = self.limiter.list()?.into_iter();
        Ok(rows.map(|row| format!("{} {}", row.kind, row.address.unwrap_or_default())).collect())
    }

    /// Waits for `list` to have just these rows.
    pub fn await_listed(&self, rows: &[&str]) -> Result<()> {
        wait_for(&format!("the list {rows:?}"), || Ok((self.listed()? == rows).then_some(())))
    }

    /// Connects from the client. A refusal that is silent takes a minute to fail.
    pub fn connect(&self, server: impl Into<IpAddr>, port: u16) -> Result<io::Result<TcpStream>> {
        let server = (server.into(), port).into();
        self.network.client.enter(|| Ok(TcpStream::connect_timeout(&server, Duration::from_secs(60))))
    }

    pub fn listen(&self, port: u16) -> Result<TcpListener> {
        self.network.server.enter(|| Ok(TcpListener::bind((Ipv6Addr::UNSPECIFIED, port))?))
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
