//! What polite clients of a real UDP server get during a flood.

use std::{
    net::{Ipv4Addr, UdpSocket},
    time::{Duration, Instant},
};

use anyhow::Result;
use limiter_tests::{
    figures::{Summary, grouped, quantiles},
    network::{CLIENT_V4, DEVICE, Network},
    packet::Packet,
    traffic::Wire,
};

use crate::{
    Options, cpus,
    flood::{self, Frames},
    guards::{Guard, Guarded, Limits},
    workloads::{PORT, RANDOM},
};

/// What the server spends on a request, beside its system calls.
const WORK: Duration = Duration::from_micros(10);
/// Packets a second. The flood is more than the server can answer, and the total is less.
const FLOOD: u32 = 150_000;
const TOTAL: u32 = 20_000;
const CLIENTS: u8 = 20;
/// Requests a second from the clients together.
const REQUESTS: u32 = 2000;
const CLIENT_PORT: u16 = 4000;

/// How far the flood may fall behind and still make up for it.
const CATCH_UP: Duration = Duration::from_micros(100);

/// A round's parts: bursts are spent and queues fill, requests count, and the last answers arrive.
const SETTLING: Duration = Duration::from_millis(100);
const COUNTED: Duration = Duration::from_millis(300);
const DRAINING: Duration = Duration::from_millis(20);

struct Round {
    /// Packets a second that the flood reached.
    flood: f64,
    /// A percentage.
    answered: f64,
    /// The median and the 99th percentile of the answered requests, in microseconds.
    latency: [f64; 2],
}

pub fn report(options: &Options) -> Result<()> {
    let [requests, flood, total] = [REQUESTS, FLOOD, TOTAL].map(|rate| grouped(rate.into()));
    println!(
        "\n{CLIENTS} polite clients send {requests} requests a second in all, to a UDP server that works {WORK:?} on each."
    );
    println!(
        "The flood aims at {flood} a second. Each limiter has the standard rule, and a total of {total} a second.\n"
    );
    println!("| Flood | Limiter | Flood sent (thousands/s) | Answered (%) | Median (µs) | 99th percentile (µs) |");
    println!("|---|---|--:|--:|--:|--:|");
    for (name, sources) in [("None", 0), ("1 source", 1), ("50 sources", 50), ("Spoofed sources", RANDOM)] {
        let limits = Limits { sources, total: Some(TOTAL) };
        let (open, [a, b, c]) = (Network::new()?, Guard::ALL.map(|guard| Guarded::new(guard, limits)));
        let guarded = [a?, b?, c?];
        let networks: Vec<_> = [&open].into_iter().chain(guarded.iter().map(|guarded| &guarded.network)).collect();
        networks.iter().try_for_each(|network| prepare(network))?;

        let results: [_; 4] = options.alternate(|turn| measure(networks[turn], sources))?;
        for (guard, rounds) in ["none"].into_iter().chain(Guard::ALL.map(Guard::name)).zip(results) {
            let of = |figure: fn(&Round) -> f64| Summary::of(rounds.iter().map(figure).filter(|value| !value.is_nan()));
            let (flood, answered) = (of(|round| round.flood / 1e3), of(|round| round.answered));
            let (median, slow) = (of(|round| round.latency[0]), of(|round| round.latency[1]));
            println!("| {name} | {guard} | {flood:.0} | {answered} | {median:.0} | {slow:.0} |");
        }
        guarded.iter().try_for_each(Guarded::verify)?;
    }
    Ok(())
}

fn client(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(CLIENT_V4.to_bits() + 1 + number % u32::from(CLIENTS))
}

fn prepare(network: &Network) -> Result<()> {
    (0..CLIENTS).try_for_each(|number| network.add_client(client(number.into()).into()))?;
    // The server pays for its answers to the flood, which end in the client's namespace.
    network.server.ip(&format!("route add default via {CLIENT_V4}")).map(drop)
}

/// The server has one CPU. The senders have another, on which the kernel also receives and limits what they send.
fn measure(network: &Network, sources: u32) -> Result<Round> {
    let (cpus, socket) = (cpus::choose(2)?, network.server.udp(Ipv4Addr::UNSPECIFIED, PORT)?);
    socket.set_read_timeout(Some(Duration::from_millis(10)))?;
    let mut unpinned = Some(cpus[1]);
    let serve = || unpinned.take().map_or_else(|| answer(&socket), cpus::pin);
    flood::beside(serve, || network.client.enter(|| cpus::pin(cpus[0]).and_then(|()| ask(network, sources))))
}

fn answer(socket: &UdpSocket) -> Result<()> {
    let mut request = [0; 64];
    let Ok((length, from)) = socket.recv_from(&mut request) else { return Ok(()) };
    let start = Instant::now();
    while start.elapsed() < WORK {
        std::hint::spin_loop();
    }
    socket.send_to(&request[..length], from)?;
    Ok(())
}

/// One thread floods, asks and listens without ever sleeping, so that no wake-up of its own is part of the latency.
fn ask(network: &Network, sources: u32) -> Result<Round> {
    let (wire, mut frames) = (Wire::out_of(&network.client, DEVICE)?, Frames::new(sources, false));
    let socket = network.client.udp(Ipv4Addr::UNSPECIFIED, CLIENT_PORT)?;
    socket.set_nonblocking(true)?;
    let (counted, start) = (SETTLING..SETTLING + COUNTED, Instant::now());
    let (mut requests, mut next_request, mut next_flood) = (0, Duration::ZERO, Duration::ZERO);
    let (mut asked, mut flooded, mut latencies) = (0, 0, Vec::new());
    for now in std::iter::repeat_with(|| start.elapsed()).take_while(|&now| now < counted.end + DRAINING) {
        if now >= next_request {
            // A request carries its own time, which the answer brings back.
            let request = Packet::udp(client(requests), PORT).source_port(CLIENT_PORT);
            wire.send(&request.data(&(now.as_nanos() as u64).to_be_bytes()).bytes(), 1)?;
            requests += 1;
            asked += u32::from(counted.contains(&now));
            // At uneven times, so that requests do not keep step with a limiter's clock.
            next_request = now + Duration::from_secs(2).mul_f64(fastrand::f64()) / REQUESTS;
        } else if sources > 0 && now >= next_flood {
            wire.send(frames.any(), 1)?;
            flooded += u32::from(counted.contains(&now));
            next_flood = next_flood.max(now.saturating_sub(CATCH_UP)) + Duration::from_secs(1) / FLOOD;
        }
        let mut answer = [0; 8];
        if socket.recv(&mut answer).is_ok() {
            let sent = Duration::from_nanos(u64::from_be_bytes(answer));
            latencies.extend(counted.contains(&sent).then(|| (start.elapsed() - sent).as_secs_f64() * 1e6));
        }
    }
    Ok(Round {
        flood: f64::from(flooded) / COUNTED.as_secs_f64(),
        answered: 100.0 * latencies.len() as f64 / f64::from(asked),
        latency: quantiles(latencies, [0.5, 0.99]),
    })
}
