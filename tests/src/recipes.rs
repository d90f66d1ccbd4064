//! The manual's recipes in front of real servers, and how their clients fare under a flood.

use std::{
    any::Any,
    io::{Read, Write},
    net::{IpAddr, Ipv4Addr, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

use crate::{
    dns,
    floods::{CUSTOMER, Flood},
    instance::Instance,
    namespace::Namespace,
    network::{DEVICE, Network},
    nginx::Nginx,
    packet::SERVER_V4,
    tcp::Attempt,
    traffic::Wire,
};

const MANUAL: &str = include_str!("../../docs/recipes.md");
/// A request counts only if it needs no second try, which for a SYN comes after a second.
const FIRST_TRY: Duration = Duration::from_millis(900);
pub const REQUESTS: u32 = 100;
const PAUSE: Duration = Duration::from_millis(10);
/// What the game's stand-in spends on a packet.
const GAME_WORK: Duration = Duration::from_micros(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recipe {
    Dns,
    Game,
    Https,
}

#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// Of the [`REQUESTS`].
    pub served: u32,
    /// The share of the flood that limiter dropped or answered.
    pub stopped: f64,
}

impl Recipe {
    pub const ALL: [Self; 3] = [Self::Dns, Self::Game, Self::Https];

    pub fn port(self) -> u16 {
        [53, 27015, 443][self as usize]
    }

    pub fn rules(self) -> Result<&'static str> {
        let block = MANUAL.split("```toml").nth(1 + self as usize).and_then(|rest| rest.split("```").next());
        block.context("the manual has no such recipe")
    }

    fn config(self) -> Result<String> {
        Ok(format!("interfaces = ['{DEVICE}']\n{}", self.rules()?))
    }

    /// Makes requests under a flood. Each is from a new client, unless the flood is spoofed as one client or this is
    /// the game, whose player has joined before.
    pub fn try_under(self, flood: Flood, is_limited: bool, pool: u32) -> Result<Outcome> {
        let network = Network::new()?;
        network.add_internet()?;
        let (limiter, _peer) = (Instance::new(&network.server)?, Instance::receiving_resets(&network.client)?);
        let _server = self.serve(&network.server, &limiter)?;
        let _daemon = is_limited.then(|| limiter.start_with(&self.config()?)).transpose()?;
        let (client, player) = (&network.client, network.client.udp(CUSTOMER, 0)?);
        player.connect((SERVER_V4, self.port()))?;
        if self == Self::Game {
            play(&player, 3)?;
        }
        let request = |number: u32| {
            thread::sleep(PAUSE * number);
            let from = if flood.is_as_customer() { CUSTOMER } else { Ipv4Addr::from_bits(0xc612_0001 + (number << 8)) };
            if self == Self::Dns { resolve(client, from.into()) } else { fetch(client, from.into()) }
        };
        let requests = || match self {
            Self::Game => play(&player, REQUESTS),
            _ => thread::scope(|scope| {
                let all: Vec<_> = (0..REQUESTS).map(|number| scope.spawn(move || request(number))).collect();
                all.into_iter().map(|thread| thread.join().expect("it does not panic").map(u32::from)).sum()
            }),
        };
        let (served, sent) = flood.during(&Wire::out_of(client, DEVICE)?, self.port(), pool, requests)?;
        let dropped = if is_limited { limiter.status()?.dropped.packets } else { 0 };
        Ok(Outcome { served, stopped: dropped as f64 / sent.max(1) as f64 })
    }

    /// The server runs until the result is dropped.
    fn serve(self, namespace: &Namespace, instance: &Instance) -> Result<Box<dyn Any>> {
        Ok(match self {
            Self::Dns => Box::new(dns::unbound(namespace, instance.folder())?),
            // TLS would add only work.
            Self::Https => Box::new(Nginx::start(namespace, instance.folder(), "listen 443; return 200;")?),
            Self::Game => {
                let socket = namespace.udp(SERVER_V4, self.port())?;
                socket.set_read_timeout(Some(Duration::from_secs(10)))?;
                Box::new(thread::spawn(move || {
                    let mut buffer = [0; 1500];
                    while let Ok((length, from)) = socket.recv_from(&mut buffer) {
                        let start = Instant::now();
                        while start.elapsed() < GAME_WORK {}
                        _ = socket.send_to(&buffer[..length], from);
                    }
                }))
            }
        })
    }
}

/// Sends this many ticks, and counts their answers.
fn play(player: &UdpSocket, ticks: u32) -> Result<u32> {
    for _ in 0..ticks {
        player.send(&[0; 100])?;
        thread::sleep(PAUSE);
    }
    player.set_read_timeout(Some(FIRST_TRY))?;
    Ok((0..ticks).take_while(|_| player.recv(&mut [0; 100]).is_ok()).count() as u32)
}

/// Sends a request over TCP, and gives the start of the answer.
fn exchange(client: &Namespace, from: IpAddr, port: u16, request: &[u8]) -> Result<Vec<u8>> {
    let Some(mut stream) = Attempt::start(client, Some(from), (SERVER_V4, port))?.within(FIRST_TRY)? else {
        return Ok(Vec::new());
    };
    let mut answer = [0; 512];
    let length = stream.write_all(request).and_then(|()| stream.read(&mut answer)).unwrap_or(0);
    Ok(answer[..length].into())
}

fn fetch(client: &Namespace, from: IpAddr) -> Result<bool> {
    Ok(exchange(client, from, 443, b"GET / HTTP/1.0\r\n\r\n")?.starts_with(b"HTTP/1.1 200"))
}

/// Asks over UDP, and after a truncated answer over TCP.
fn resolve(client: &Namespace, from: IpAddr) -> Result<bool> {
    let (socket, mut answer) = (client.udp(from, 0)?, [0; 512]);
    socket.set_read_timeout(Some(FIRST_TRY))?;
    socket.send_to(dns::QUERY, (SERVER_V4, 53))?;
    let length = socket.recv(&mut answer).unwrap_or(0);
    let framed = [&[0, dns::QUERY.len() as u8], dns::QUERY].concat();
    let answer =
        if dns::is_truncated(&answer) { exchange(client, from, 53, &framed)? } else { answer[..length].into() };
    Ok(answer.ends_with(&dns::ADDRESS))
}
