//! The finder, by way of `replay`, on captures of real clients and floods that are built here.

mod baseline;
mod floods;
mod restraint;

use std::{
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use fastrand::Rng;
use limiter::{config::Config, lists::configured::ConfiguredLists, protect::AttackReport, sim::replay::Replay};
use limiter_tests::{
    attacks::{Attack, TCP_PORT, UDP_PORT, request},
    floods::poisson,
    packet::{ACK, Packet, SERVER_V4, SERVER_V6, SYN},
    pcap::{ETHERNET, Pcap},
};
use pcap_file::pcapng::{Block, PcapNgReader};

/// The byte of a frame's source MAC address that says what it is.
const LABEL: usize = 11;

#[derive(Clone, Copy, PartialEq)]
enum Label {
    Real,
    Flood,
    /// It is from the host, or from the first seconds of a flood.
    Uncounted,
}

struct Capture {
    frames: Vec<(f64, Vec<u8>)>,
    has_both_directions: bool,
    random: Rng,
}

#[derive(Debug)]
struct Outcome {
    /// The shares that passed.
    real: f64,
    flood: f64,
    attacks: Vec<AttackReport>,
}

fn client(number: u32) -> IpAddr {
    Ipv4Addr::from_bits(0xc612_0000 + number).into()
}

fn seed() -> u64 {
    std::env::var("LIMITER_SEED").map_or(1, |text| text.parse().unwrap())
}

impl Capture {
    fn new(has_both_directions: bool) -> Self {
        Self { frames: Vec::new(), has_both_directions, random: Rng::with_seed(seed()) }
    }

    fn add(&mut self, time: f64, mut frame: Vec<u8>, label: Label) {
        frame[LABEL] = label as u8;
        self.frames.push((time, frame));
    }

    /// Adds a real client's packet, and the host's answer.
    fn exchange(&mut self, time: f64, packet: &Packet, answer: &Packet) {
        self.add(time, packet.bytes(), Label::Real);
        if self.has_both_directions {
            self.add(time + 1e-5, answer.bytes(), Label::Uncounted);
        }
    }

    /// Adds `rate` requests a second, a fifth of them from newcomers, and a tenth as many connections.
    fn clients(&mut self, rate: f64, start: f64, end: f64) -> &mut Self {
        for time in poisson(&mut self.random, rate, start, end) {
            let number = if self.random.u8(..5) == 0 {
                self.random.u32(..1 << 17)
            } else {
                self.random.u32(..rate as u32 / 5) * 97
            };
            let packet =
                Packet::udp(client(number), UDP_PORT).source_port(32_768 | number as u16).ttl(40 + (number % 80) as u8);
            let packet = packet.data(&request(&mut self.random));
            self.exchange(time, &packet, &packet.reversed());
        }
        for time in poisson(&mut self.random, rate / 10.0, start, end) {
            // The payload stands for its options.
            let syn = Packet::syn(client(self.random.u32(..1 << 17)), TCP_PORT).source_port(self.random.u16(32_768..));
            self.exchange(time, &syn.clone().payload(20), &syn.reversed().flags(SYN | ACK).seq(7000));
            self.add(time + 0.02, syn.flags(ACK).acknowledging(7001).bytes(), Label::Real);
        }
        self
    }

    fn attack(&mut self, attack: &Attack, start: f64, end: f64) -> &mut Self {
        for number in 0..((end - start) * attack.rate) as usize {
            let time = number as f64 / attack.rate;
            let is_early = time % Attack::PHASE < 3.0 && (attack.phases() > 1 || time < 3.0);
            if let Some(frame) = attack.frame(time, number) {
                self.add(start + time, frame.clone(), if is_early { Label::Uncounted } else { Label::Flood });
            }
        }
        self
    }

    /// Adds a flood of packets that `packet` makes.
    fn flood(&mut self, rate: f64, start: f64, end: f64, packet: impl Fn(&mut Rng) -> Packet) -> &mut Self {
        for time in poisson(&mut self.random, rate, start, end) {
            let frame = packet(&mut self.random).bytes();
            self.add(time, frame, if time < start + 3.0 { Label::Uncounted } else { Label::Flood });
        }
        self
    }

    fn replay(&mut self, protect: &str) -> Outcome {
        self.frames.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (mut file, mut passed) = (Pcap::new(ETHERNET, 128), Vec::new());
        self.frames.iter().for_each(|(time, frame)| file.add(Duration::from_secs_f64(*time), frame));
        let (config, own) = (
            Config::parse(&format!("[protect]\n{protect}")).unwrap(),
            [IpAddr::from(SERVER_V4).into(), IpAddr::from(SERVER_V6).into()],
        );
        let mut replay = Replay::new(&config, &ConfiguredLists::default(), &own).unwrap();
        replay.write_passed(&mut passed).unwrap();
        let attacks = replay.run(&file.bytes[..], 0).unwrap().status.attacks;

        let (mut reader, mut counts) = (PcapNgReader::new(&passed[..]).unwrap(), [0.0; 3]);
        while let Some(block) = reader.next_block() {
            if let (Block::EnhancedPacket(packet), _) = block.unwrap() {
                counts[usize::from(packet.data[LABEL])] += 1.0;
            }
        }
        let sent = |label| self.frames.iter().filter(|(_, frame)| frame[LABEL] == label as u8).count() as f64;
        let [real, flood] = [Label::Real, Label::Flood].map(|label| counts[label as usize] / sent(label).max(1.0));
        Outcome { real, flood, attacks }
    }
}
