//! Hosts that run the packet path and hold leases, around a store that is a value.

use std::time::Duration;

use limiter::{
    compile::{self, Target, Words},
    config::Config,
    fleet::{
        Label, StoreTime,
        holder::{FleetRule, Holder, StateReading},
        lease::{Membership, Report},
        plan::{FleetState, MemberState},
    },
    sim::simulator::{HostFrame, Simulator},
};
use limiter_ebpf::base::time::{Moment, Nanos};

use crate::cases::rig::{Rig, from, ms, rules};

pub struct Host {
    simulator: Simulator,
    holder: Holder,
    membership: Option<Membership>,
    /// How far its clock is from the others'.
    offset: Duration,
    pub reaches_store: bool,
    pub has_daemon: bool,
    was_cut_off: bool,
    /// The packets a second that each of these sources sends to it.
    pub traffic: Vec<(u32, u64)>,
}

pub struct Fleet {
    pub hosts: Vec<Host>,
    pub state: FleetState,
    /// In milliseconds.
    now: u64,
    next_turn: u64,
    random: fastrand::Rng,
}

impl Fleet {
    /// Hosts with one rule, which have settled.
    pub fn new(hosts: usize, rule: &str) -> Self {
        let config = Config::parse(&format!(
            "memory = '2MB'\n{}[fleet]\nurl = 'redis://store'",
            rules(&[&format!("{rule}; scope = 'fleet'")])
        ))
        .unwrap();
        let host = |number| {
            let compiled = compile::alone(&config, &Target { tick: ms(4), ..Target::default() }).unwrap();
            let offset = Rig::clock(ms(123_456_789 * number as u64));
            let mut holder = Holder::new(Nanos(0).after(offset));
            holder.follow(FleetRule::all(&config, &compiled));
            let simulator = Simulator::new(compiled, Words::default());
            let (reaches_store, has_daemon, was_cut_off) = (true, true, false);
            Host {
                simulator,
                holder,
                membership: None,
                offset,
                reaches_store,
                has_daemon,
                was_cut_off,
                traffic: vec![],
            }
        };
        let (hosts, random) = ((0..hosts).map(host).collect(), fastrand::Rng::with_seed(1));
        let mut fleet = Self { hosts, state: FleetState::default(), now: 0, next_turn: 0, random };
        fleet.run(3);
        fleet
    }

    /// Has one source send this much to each host.
    pub fn load(&mut self, rates: &[u64]) -> &mut Self {
        self.hosts.iter_mut().zip(rates).for_each(|(host, &rate)| host.traffic = vec![(1, rate)]);
        self
    }

    pub fn connect(&mut self, reach: &[bool]) -> &mut Self {
        self.hosts.iter_mut().zip(reach).for_each(|(host, &reaches)| host.reaches_store = reaches);
        self
    }

    pub fn lose_data(&mut self) {
        self.state = FleetState { epoch: self.state.epoch + 1, ..FleetState::default() };
        self.hosts.iter_mut().for_each(|host| host.was_cut_off = true);
    }

    pub fn store_time(&self) -> StoreTime {
        StoreTime(1_800_000_000_000 + self.now)
    }

    /// The sum of the shares of the total that the hosts' packet paths have.
    pub fn shares(&self) -> f64 {
        let share = |host: &Host| {
            let totals = host.simulator.totals();
            let reading = StateReading { memory: host.simulator.memory(), totals: &totals, now: host.moment(self.now) };
            host.holder.shares(reading).map(|(_, share)| share.fraction()).sum::<f64>()
        };
        self.hosts.iter().map(share).sum()
    }

    /// What each host admits in this many seconds.
    pub fn run(&mut self, seconds: u64) -> Vec<u64> {
        self.run_millis(1000 * seconds)
    }

    /// What all admit a second, over this many seconds.
    pub fn rate(&mut self, seconds: u64) -> u64 {
        self.run(seconds).iter().sum::<u64>() / seconds
    }

    pub fn run_millis(&mut self, millis: u64) -> Vec<u64> {
        let mut passed = vec![0; self.hosts.len()];
        for _ in 0..millis {
            self.now += 1;
            for (number, passed) in passed.iter_mut().enumerate() {
                *passed += self.hosts[number].receive(self.now);
                // Each beats at a pace of its own, as real ones drift.
                if self.hosts[number].has_daemon && (self.now + 89 * number as u64).is_multiple_of(250 + number as u64)
                {
                    self.beat(number);
                }
            }
        }
        passed
    }

    fn beat(&mut self, index: usize) {
        let (time, id, host) = (self.store_time(), index.to_string(), &mut self.hosts[index]);
        let totals = host.simulator.totals();
        let reading = StateReading { memory: host.simulator.memory(), totals: &totals, now: host.moment(self.now) };
        if !host.reaches_store {
            host.was_cut_off = true;
            return host.holder.tick(host.membership.map_or(1, |membership| membership.hosts), reading);
        }
        let grant = self.state.members.get(&id).and_then(|member| member.grant.clone());
        if let Some(grant) = grant.as_ref().filter(|grant| host.holder.accept(grant, reading)) {
            host.membership = Some(grant.membership);
        }
        if std::mem::take(&mut host.was_cut_off) {
            host.holder.give_up();
        }
        let (number, membership) = (self.random.u64(..), host.membership);
        if let Some(claims) = host.holder.claim(number, membership.map_or(1, |membership| membership.hosts), reading) {
            let report = Report { number, time, host: Label::new(&id), membership, version: 0, problem: None, claims };
            self.state.members.insert(id, MemberState { report, grant });
        }
        if self.now >= self.next_turn {
            self.next_turn = self.now + 200;
            self.state.settle(time);
        }
    }
}

impl Host {
    fn moment(&self, now: u64) -> Moment {
        let fine = Nanos(0).after(self.offset + ms(now));
        Moment { coarse: Nanos(fine.0 - fine.0 % 4_000_000), fine }
    }

    fn receive(&self, now: u64) -> u64 {
        let mut passed = 0;
        for &(source, rate) in &self.traffic {
            let count = rate * now / 1000 - rate * (now - 1) / 1000;
            let mut bytes = if count == 0 { continue } else { from(source).bytes() };
            for packet in 0..count {
                let time = self.offset + ms(now) + ms(1) * packet as u32 / count as u32;
                passed += u64::from(self.simulator.judge(time, &mut HostFrame::ethernet(&mut bytes)).reason.passes());
            }
        }
        passed
    }
}
