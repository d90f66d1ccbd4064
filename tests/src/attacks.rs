//! The floods that `limiter protect` must find, with their parameters drawn from a seed.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fastrand::Rng;
use strum::VariantArray;

use crate::packet::{ACK, Packet, RST, SYN};

/// The ports of the services under attack.
pub const UDP_PORT: u16 = 27_015;
pub const TCP_PORT: u16 = 443;
/// Every real request starts with this.
const MAGIC: &[u8] = b"GAME";

#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantArray)]
pub enum Shape {
    Reflection,
    FragmentedReflection,
    Syn,
    Ack,
    SynAck,
    Rst,
    FixedLength,
    FixedPayload,
    Junk,
    Icmp,
    Gre,
    HeavySources,
    Spray,
    SynSpray,
    Ipv6,
    /// Another of the above every ten seconds.
    Shifting,
    /// One of them, on and off.
    Pulsing,
}

fn bytes(random: &mut Rng, length: usize) -> Vec<u8> {
    std::iter::repeat_with(|| random.u8(..)).take(length).collect()
}

/// Gives a real client's request: one of three kinds, of any length up to 120 bytes.
pub fn request(random: &mut Rng) -> Vec<u8> {
    let length = random.usize(16..116);
    [MAGIC, &[random.u8(1..4)], &bytes(random, length)].concat()
}

pub fn spoofed(random: &mut Rng, is_v6: bool) -> IpAddr {
    match is_v6 {
        true => Ipv6Addr::from_bits(0x2001_0db8_f000 << 80 | random.u128(..1 << 92)).into(),
        false => Ipv4Addr::from_bits(0x6440_0000 + random.u32(..1 << 22)).into(),
    }
}

pub struct Attack {
    /// In packets a second, while it is on.
    pub rate: f64,
    /// The frames of each phase, which are sent in a cycle.
    phases: Vec<Vec<Vec<u8>>>,
    /// It is on for the first of these many seconds, in every period of the second.
    pulse: (f64, f64),
}

impl Attack {
    pub const PHASE: f64 = 10.0;

    /// Each phase has about `frames` different ones.
    pub fn new(shape: Shape, seed: u64, rate: f64, frames: usize) -> Self {
        let random = &mut Rng::with_seed(seed << 8 | shape as u64);
        let mut plain = Shape::VARIANTS[..Shape::Shifting as usize].to_vec();
        random.shuffle(&mut plain);
        let (shapes, pulse) = match shape {
            Shape::Shifting => (&plain[..3], (1.0, 1.0)),
            Shape::Pulsing => (&plain[..1], (0.5 + random.f64(), 3.0 + 2.0 * random.f64())),
            _ => (&[shape][..], (1.0, 1.0)),
        };
        let phases = shapes.iter().map(|shape| shape.frames(random, frames)).collect();
        Self { rate: rate * (1.0 + random.f64()), phases, pulse }
    }

    pub fn phases(&self) -> usize {
        self.phases.len()
    }

    /// Gives the frame with this running number, unless it is off at this many seconds after its start.
    pub fn frame(&self, time: f64, number: usize) -> Option<&Vec<u8>> {
        let frames = &self.phases[(time / Self::PHASE) as usize % self.phases.len()];
        (time % self.pulse.1 < self.pulse.0).then(|| &frames[number % frames.len()])
    }
}

impl Shape {
    fn frames(self, random: &mut Rng, count: usize) -> Vec<Vec<u8>> {
        let is_v6 = self == Self::Ipv6;
        let shape =
            if is_v6 { [Self::Reflection, Self::Syn, Self::FixedLength, Self::Spray][random.usize(..4)] } else { self };
        let sources = match shape {
            Self::Reflection | Self::FragmentedReflection => random.usize(100..5000),
            Self::HeavySources => random.usize(1..8),
            _ => count,
        };
        let sources = Vec::from_iter((0..sources).map(|_| spoofed(random, is_v6)));
        let (reflector, length) = ([19, 53, 123, 389, 1900, 11_211][random.usize(..6)], random.usize(1..1400));
        let (fixed, target) = (bytes(random, 12), random.bool().then_some(UDP_PORT));
        let mut frames = Vec::new();
        while frames.len() < count {
            let (source, port, other) = (sources[random.usize(..sources.len())], random.u16(32_768..), random.u16(1..));
            let (udp, rest) = (Packet::udp(source, UDP_PORT).source_port(port), random.usize(..600));
            let segment =
                Packet::tcp(source, TCP_PORT).source_port(port).seq(random.u32(..)).acknowledging(random.u32(..));
            let reflected = Packet::udp(source, target.unwrap_or(other)).source_port(reflector);
            let packet = match shape {
                Self::Reflection => reflected.payload(400 + rest),
                Self::FragmentedReflection => reflected.payload(3000 + rest).id(other),
                Self::Syn => segment.flags(SYN),
                Self::Ack => segment,
                Self::SynAck => segment.flags(SYN | ACK),
                Self::Rst => segment.flags(RST),
                Self::FixedLength => udp.data(&bytes(random, length)),
                Self::FixedPayload => udp.data(&[&fixed[..], &bytes(random, rest % 120)].concat()),
                Self::Junk => udp.data(&bytes(random, 4 + rest)),
                Self::Icmp => Packet::icmp(source, 8, 0).payload(length),
                Self::Gre => Packet::other(source, 47).data(&bytes(random, 24 + rest)),
                Self::HeavySources => udp.source_port(40_000 + port % (1 + length as u16 % 64)).data(&request(random)),
                Self::SynSpray => Packet::syn(source, other).source_port(port),
                _ => Packet::udp(source, other).source_port(port).data(&bytes(random, rest)),
            };
            let packet = packet.ttl(random.u8(40..120));
            let parts = if shape == Self::FragmentedReflection { packet.fragments() } else { vec![packet] };
            frames.extend(parts.iter().map(Packet::bytes));
        }
        frames
    }
}
