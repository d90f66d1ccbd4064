//! A botnet against a shared limit, and what each kind of real client keeps.

use std::time::Duration;

use fastrand::Rng;
use limiter::compile::Target;
use limiter_tests::{floods::poisson, packet::Packet};
use strum::{EnumCount, VariantArray};

use crate::cases::rig::{Rig, ms, rules, source};

/// The total, in packets a second. Each subnet has a quarter of it.
const LIMIT: f64 = 2000.0;
/// The seconds before the flood, and of it.
const CALM: f64 = 65.0;
const FLOOD: f64 = 20.0;

#[derive(Clone, Copy, Debug)]
pub struct Adversary {
    /// What it sends while it is on, as a multiple of the limit.
    pub overload: f64,
    /// The number of its sources, or zero for a new one each time.
    pub pool: u32,
    /// The part of the limit that it uses before the flood.
    pub priming: f64,
    /// A source sends this many packets at a time, this many seconds apart.
    pub repeats: (u32, f64),
    /// It is on for this many seconds and off for as many, or with zero always on.
    pub pulse: f64,
    /// Its sources share their subnets with the clients, this many to each.
    pub in_a_subnet: u32,
    /// Its sources take turns, and are not drawn at random.
    pub is_even: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, VariantArray)]
pub enum Client {
    /// These send as they did before: ten a second or one in two seconds, at random times; and once a minute.
    Busy,
    Light,
    Rare,
    /// It sends from the start of the flood, at half of what each bot would get from an even split.
    Newcomer,
    /// It sends one packet, as a spoofed source does.
    Single,
    /// It is one of those that gets through at once, or at a second try a second later.
    Retry,
    /// It has completed a handshake, and sends one packet a second.
    Proven,
}

/// The part of its packets that each kind of client keeps, if it sends enough to tell.
pub type Kept = [Option<f64>; Client::COUNT];

impl Adversary {
    /// Gives what each of its sources sends in a second, on average.
    pub fn rate(&self) -> f64 {
        if self.pool == 0 { 0.0 } else { self.overload * LIMIT / f64::from(self.pool) }
    }

    /// Gives the numbers of its packets' sources, with their times.
    fn packets(&self, random: &mut Rng) -> Vec<(f64, u32)> {
        let (mut all, mut turn, (repeats, gap)) = (Vec::new(), 0, self.repeats);
        let is_on = |time: &f64| self.pulse == 0.0 || (time - CALM) % (2.0 * self.pulse) < self.pulse;
        let each = LIMIT / f64::from(repeats);
        let priming = poisson(random, self.priming * each, 0.0, CALM);
        let flood = poisson(random, self.overload * each, CALM, CALM + FLOOD).into_iter().filter(is_on);
        for time in priming.into_iter().chain(flood) {
            turn += 1;
            let bot = if self.pool == 0 {
                turn
            } else if self.is_even {
                turn % self.pool
            } else {
                random.u32(..self.pool)
            };
            let number = bot / self.in_a_subnet * 256 + bot % self.in_a_subnet;
            all.extend((0..repeats).map(|repeat| (time + f64::from(repeat) * gap, number)));
        }
        all
    }

    /// Runs it against a limit that sheds in this way.
    pub fn run(&self, shed: &str, seed: u64) -> Kept {
        let limit = |per, rate| format!("match = 'udp'; per = '{per}'; rate = '{rate}/s'; shed = '{shed}'");
        let text = rules(&[&limit("total", LIMIT), &limit("subnet", LIMIT / 4.0)]);
        let (mut rig, random) =
            (Rig::with(&text, Target { tick: ms(4), ..Target::default() }), &mut Rng::with_seed(seed));
        let mut arrivals: Vec<_> =
            self.packets(random).into_iter().map(|(time, number)| (time, number, None)).collect();

        // Bots have the first 128 addresses of a subnet, and clients the rest.
        let mut addresses = (0..).map(|n| n % 64 * 256 + 128 + n / 64);
        let (end, share) = (CALM + FLOOD, self.rate() / self.overload.max(1.0));
        let mut add = |kind, clients, times: &mut dyn FnMut() -> Vec<f64>| {
            for number in addresses.by_ref().take(clients) {
                arrivals.extend(times().into_iter().map(|time| (time, number, Some(kind))));
                if kind == Client::Proven {
                    assert!(rig.connects(&Packet::syn(source(number), 443)));
                }
            }
        };
        add(Client::Busy, 10, &mut || poisson(random, 10.0, 0.0, end));
        add(Client::Light, 60, &mut || poisson(random, 0.5, 0.0, end));
        add(Client::Rare, 900, &mut || {
            let first = random.f64() * 60.0;
            vec![first, first + 60.0]
        });
        let newcomers = if share == 0.0 { 0 } else { ((60.0 / share) as usize).clamp(1, 2000) };
        add(Client::Newcomer, newcomers, &mut || poisson(random, (share / 2.0).min(100.0), CALM, end));
        add(Client::Single, 1000, &mut || vec![CALM + random.f64() * (FLOOD - 1.0)]);
        add(Client::Proven, 20, &mut || poisson(random, 1.0, CALM, end));
        arrivals.retain(|(time, ..)| *time < end);
        arrivals.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));

        let (mut counts, mut retries) = ([[0u32; 2]; Client::COUNT], std::collections::VecDeque::new());
        let mut send = |(time, number, kind): (f64, u32, Option<Client>)| {
            let passes = rig.sends(number, Duration::from_secs_f64(time));
            kind.filter(|_| time >= CALM).inspect(|&kind| counts[kind as usize][usize::from(passes)] += 1);
            passes
        };
        for arrival @ (time, number, kind) in arrivals {
            while let Some(retry) = retries.pop_front_if(|(due, ..): &mut (f64, _, _)| *due <= time) {
                send(retry);
            }
            if !send(arrival) && kind == Some(Client::Single) {
                retries.push_back((time + 1.0, number, Some(Client::Retry)));
            }
        }
        counts[Client::Retry as usize][1] += counts[Client::Single as usize][1];
        counts.map(|[lost, kept]| (lost + kept >= 100).then(|| f64::from(kept) / f64::from(lost + kept)))
    }
}
