//! A policy in force, and a clock to set.

pub use super::inputs::{rules, source};
use std::{net::IpAddr, path::Path, sync::LazyLock, time::Duration};

use limiter::{
    api::status::{Reading, RuleStatus, Status},
    compile::{self, ListInput, Target, Words},
    config::Config,
    lists::{configured::ConfiguredLists, feed::FeedCopies},
    sim::simulator::HostFrame,
    state::growth::{Growth, REVIEW},
};
use limiter_ebpf::{
    algorithms::tracker::Tracker,
    base::time::{Moment, Nanos},
    collections::expiring::Time,
    net::{packet::Packet as Parsed, parse},
};
use limiter_tests::packet::{ACK, Packet, SYN};

use crate::Engine;

/// When each test begins: a whole number of days, so that cells start on round times.
const EPOCH: Duration = Duration::from_secs(200 * 24 * 3600);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fate {
    Pass,
    Drop,
    Answer(Vec<u8>),
}

pub struct Rig {
    pub engine: Engine,
    time: Duration,
    pub target: Target,
    pub lists: ListInput,
    pub config: Config,
    growth: Growth,
    next_review: Duration,
}

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// A datagram from source number `n` to port 53.
pub fn from(n: u32) -> Packet {
    Packet::udp(source(n), 53)
}

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

impl Rig {
    pub fn new(all: &[&str]) -> Self {
        Self::with(&rules(all), Target::default())
    }

    pub fn with(text: &str, target: Target) -> Self {
        let target = Target { manual_clock: true, ..target };
        let config = Config::parse(text).unwrap();
        let (engine, lists, growth) = (Engine::new(), ListInput::default(), Growth::default());
        let mut rig = Self { engine, time: Duration::ZERO, target, lists, config, growth, next_review: Duration::ZERO };
        rig.at(Duration::ZERO).read_lists();
        rig
    }

    pub fn change(&mut self, text: &str) {
        self.config = Config::parse(text).unwrap();
        self.read_lists();
    }

    /// Compiles again, with the named lists if there are any. A URL stays unfetched.
    fn read_lists(&mut self) {
        if self.config.lists.is_empty() {
            return self.apply(None);
        }
        let lists = ConfiguredLists::read(&self.config, Path::new(""), &FeedCopies::new(Path::new(""))).unwrap();
        let bulk = lists.bulk(&self.config, Nanos(0)).unwrap();
        self.lists.bulk = bulk.index;
        self.apply(Some(bulk.words));
    }

    /// Compiles again, with the lists as they are now.
    pub fn apply(&mut self, list: Option<Words>) {
        self.engine
            .apply(|old, bank| compile::compile(&self.config, &self.lists, &self.target, old, bank).unwrap(), list);
    }

    /// Resizes the tables if a review is due, as the daemon does.
    fn review(&mut self) {
        if self.time < self.next_review {
            return;
        }
        self.next_review = self.time + REVIEW;
        let (time, memory) = (Nanos(0).after(self.time), self.engine.memory());
        let now = Moment { coarse: time, fine: time };
        let needs = self.growth.review(self.engine.layout(), self.engine.totals(), now, || anyhow::Ok(memory)).unwrap();
        if let Some(needs) = needs {
            self.target.needs = needs;
            self.apply(None);
        }
    }

    pub fn clock(time: Duration) -> Duration {
        EPOCH + time
    }

    pub fn at(&mut self, time: Duration) -> &mut Self {
        self.time = Self::clock(time);
        self.engine.set_time(self.time);
        self
    }

    pub fn fate(&mut self, frame: &[u8]) -> Fate {
        self.engine.judge(frame)
    }

    pub fn passes(&mut self, packet: &Packet) -> bool {
        self.fate(&packet.bytes()) == Fate::Pass
    }

    /// Does the same for [`from`] at a time, more quickly, and has the tables follow the traffic.
    pub fn sends(&mut self, number: u32, time: Duration) -> bool {
        const SOURCE: usize = 26;
        static FRAME: LazyLock<[u8; 42]> = LazyLock::new(|| from(0).bytes().try_into().unwrap());
        let (mut frame, IpAddr::V4(address)) = (*FRAME, source(number)) else { unreachable!() };
        frame[SOURCE..][..4].copy_from_slice(&address.octets());
        self.at(time).review();
        self.fate(&frame) == Fate::Pass
    }

    /// Shows a packet to the tracker, as one of the hooks does.
    fn hook(&self, packet: &Packet, note: impl FnOnce(&Tracker, &HostFrame, &Parsed, Time)) {
        let (mut bytes, mut parsed) = (packet.bytes(), Parsed::blank());
        let frame = HostFrame::ethernet(&mut bytes);
        parse::any(&frame, &mut parsed).unwrap();
        note(self.engine.tracker(), &frame, &parsed, Time::of(Nanos(0).after(self.time)));
    }

    /// Has the host send a packet.
    pub fn transmit(&mut self, packet: &Packet) {
        self.hook(packet, |tracker, frame, packet, now| _ = tracker.transmit(frame, packet, false, now));
    }

    /// Does what `passes` does, and then what the ingress hook does.
    pub fn receive(&mut self, packet: &Packet) -> bool {
        self.passes(packet) && {
            self.hook(packet, |tracker, frame, packet, now| tracker.receive(frame, packet, now));
            true
        }
    }

    /// Has the host answer a SYN, and says whether the segment that completes the handshake passes.
    pub fn connects(&mut self, syn: &Packet) -> bool {
        self.receive(syn) && {
            self.transmit(&syn.reversed().flags(SYN | ACK).seq(7000));
            self.receive(&syn.clone().flags(ACK).acknowledging(7001))
        }
    }

    /// `P` or `D` for each of these packets.
    pub fn fates(&mut self, packets: &[Packet]) -> String {
        packets.iter().map(|packet| if self.passes(packet) { 'P' } else { 'D' }).collect()
    }

    /// How many of `count` copies pass.
    pub fn burst(&mut self, packet: &Packet, count: usize) -> usize {
        let frame = packet.bytes();
        (0..count).filter(|_| self.fate(&frame) == Fate::Pass).count()
    }

    /// `P` or `D` for a packet at each of these milliseconds.
    pub fn trace(&mut self, packet: &Packet, times: &[u64]) -> String {
        times.iter().map(|&time| if self.at(ms(time)).passes(packet) { 'P' } else { 'D' }).collect()
    }

    pub fn status(&self) -> Status {
        let totals = self.engine.totals();
        Status::new(
            &self.config,
            self.engine.layout(),
            Reading { now: &totals, before: &totals, elapsed: Duration::ZERO },
        )
    }

    pub fn rule(&self, name: &str) -> RuleStatus {
        self.status().rules.into_iter().find(|rule| rule.name == name).unwrap()
    }

    /// Packets counted under a reason.
    pub fn counted(&self, reason: &str) -> u64 {
        self.status().reasons[reason].packets
    }
}
