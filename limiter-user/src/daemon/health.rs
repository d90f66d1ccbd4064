//! Feeds the breakers and the degradation with what the host shows, and carries out `breaker`, `report` and `degrade`.

use std::{
    collections::HashMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use limiter_ebpf::{
    abi::{dependency::Handshake, verdict::Reason},
    algorithms::bulkhead::Bulkhead,
};

use super::{Daemon, circuits::BreakerId};
use crate::{
    api::{
        protocol::Done,
        status::{AddressStatus, BreakerStatus, DegradeStatus, Status},
    },
    breakers::{
        breaker::{Breaker, BreakerState, Calls, Signal},
        degrade::{Degrader, Level, Load},
    },
    config::{Config, Triggers},
    linux::host::{
        Framing, Interface,
        cpu::CpuTime,
        sockets::{self, Listener},
    },
    state::totals::Totals,
    types::text::{nearest, quoted, seconds},
};

/// How often the breakers are updated, and how often the host is polled.
pub const BEAT: Duration = Duration::from_millis(50);
const POLL: Duration = Duration::from_millis(200);
/// A SYN is unanswered once it has had to be sent again, or has become slow if that takes longer.
const FIRST_RETRY: Duration = Duration::from_secs(1);
/// For how long the kernel sends one SYN again. Those are all one call.
const LAST_RETRY: Duration = Duration::from_secs(130);
const MAX_REMEMBERED: usize = 1 << 18;

#[derive(Default)]
pub struct LoadMonitor {
    degrader: Degrader,
    /// When the host was last looked at, with its CPU time and the packets that had reached it.
    polled: Option<(Instant, Option<CpuTime>, u64)>,
    unanswered: HashMap<Handshake, Instant>,
}

/// The interfaces that calls to the dependencies may leave by.
pub fn exits(config: &Config, limited: &[Interface]) -> Result<Vec<Interface>> {
    let mut exits = if config.dependencies.is_empty() { Vec::new() } else { limited.to_vec() };
    for address in config.dependencies.iter().flat_map(|dependency| &dependency.addresses) {
        exits.extend(Interface::towards(address.ip())?.filter(|exit| !matches!(exit.framing, Framing::Other(_))));
    }
    exits.sort_by_key(|exit| exit.index);
    exits.dedup_by_key(|exit| exit.index);
    Ok(exits)
}

impl Daemon {
    pub(super) fn has_health(&self) -> bool {
        !self.circuits.all.is_empty()
            || self.running.config.degrade != Triggers::default()
            || self.monitor.degrader.until().is_some()
    }

    /// Takes up the configuration that has just come into force. `new_caps` are those whose tables may lack connections.
    pub(super) fn follow_health(&mut self, new_caps: &[(String, Bulkhead)]) -> Result<()> {
        self.circuits.follow(&self.running.config, self.kernel.layout());
        self.set_callees()?;
        let open = if new_caps.is_empty() { Vec::new() } else { sockets::connections()? };
        // The caps never see a connection from this host to itself, unless they are on the loopback device.
        let sees_local = self.bindings.present().iter().any(Interface::is_loopback);
        for service in &self.running.config.services {
            if let Some((_, bulkhead)) = new_caps.iter().find(|(key, _)| *key == service.key()) {
                let foreign = |server: SocketAddr, client: SocketAddr| {
                    sees_local || !client.ip().is_loopback() && client.ip() != server.ip()
                };
                let own = open.iter().copied().filter(|&(server, client)| {
                    service.scope.serves(server) && service.scope.admits(client.ip()) && foreign(server, client)
                });
                self.kernel.count_connections(bulkhead, own)?;
            }
        }
        self.settle()
    }

    /// Moves the hooks to where the routes now lead.
    pub(super) fn follow_routes(&mut self) -> Result<()> {
        let moved = self.kernel.hook(&exits(&self.running.config, &self.bindings.present())?)?;
        if moved { self.set_callees() } else { Ok(()) }
    }

    pub(super) fn restore_hooks(&mut self) -> Result<()> {
        for name in self.kernel.restore_hooks()? {
            log::warn!(
                "the hooks for dependencies on {name} had been removed or overtaken, and are first in line again"
            );
        }
        Ok(())
    }

    fn set_callees(&mut self) -> Result<()> {
        let all = self.circuits.all.iter();
        self.kernel.set_callees(
            all.filter_map(|(subject, circuit)| Some((subject.address?, circuit.gate, circuit.breaker.terms.slow))),
        )
    }

    /// Every [`BEAT`].
    pub(super) fn beat(&mut self) -> Result<()> {
        self.circuits.advance(self.now());
        let due = self.monitor.polled.is_none_or(|(last, ..)| last.elapsed() >= POLL);
        let polled = if due { self.poll_load().and_then(|()| self.poll_calls()) } else { Ok(()) };
        self.settle().and(polled)
    }

    fn poll_load(&mut self) -> Result<()> {
        let triggers = self.running.config.degrade;
        let cpu = triggers.cpu.and_then(|_| CpuTime::now());
        // What limits and blocks drop is no load. What is shed would be, and must count, or shedding would flap.
        let totals = triggers.packets.map(|_| self.kernel.totals()).transpose()?;
        let packets = totals.map_or(0, |totals| totals.passed().packets + totals.reason(Reason::Shed).packets);
        let Some((then, earlier_cpu, earlier_packets)) = self.monitor.polled.replace((Instant::now(), cpu, packets))
        else {
            return Ok(());
        };
        let closed = self.circuits.all.values().filter(|circuit| circuit.breaker.state() == BreakerState::Closed);
        let load = Load {
            cpu: cpu.zip(earlier_cpu).and_then(|(now, earlier)| now.busy_since(earlier)),
            latency: closed.filter_map(|circuit| circuit.latency).max(),
            packets: Some(packets.saturating_sub(earlier_packets) as f64 / then.elapsed().as_secs_f64()),
        };
        if self.monitor.degrader.observe(&triggers, &load, self.kernel.now().coarse) {
            let message = self.degradation();
            self.events.publish("degrade", self.monitor.degrader.level(), message);
        }
        Ok(())
    }

    fn poll_calls(&mut self) -> Result<()> {
        let now = self.now();
        let callees = self.circuits.all.iter().filter(|(subject, _)| subject.address.is_some());
        let callees: HashMap<_, _> =
            callees.map(|(subject, circuit)| (circuit.gate, (subject.clone(), circuit.breaker.terms.slow))).collect();
        let remembered = &mut self.monitor.unanswered;
        if remembered.len() > MAX_REMEMBERED / 2 {
            remembered.retain(|_, since| since.elapsed() < LAST_RETRY);
        }
        for handshake in
            self.kernel.unanswered(|gate| callees.get(&gate).map_or(Duration::ZERO, |(_, slow)| FIRST_RETRY.max(*slow)))
        {
            let is_new = remembered.len() >= MAX_REMEMBERED || remembered.insert(handshake, Instant::now()).is_none();
            if let Some((subject, _)) = callees.get(&handshake.gate()).filter(|_| is_new) {
                self.circuits.change(subject, |breaker| breaker.record(Signal::Handshakes, Calls::FAILED, now));
            }
        }

        let watched: Vec<_> = self
            .running
            .config
            .services
            .iter()
            .filter(|service| service.health.watched && service.scope.has_tcp())
            .collect();
        let mut listeners = if watched.is_empty() { Vec::new() } else { sockets::listeners()? };
        // What listens on loopback is out of reach of the limited interfaces, and so another program.
        let sees_local = self.bindings.present().iter().any(Interface::is_loopback);
        listeners.retain(|listener| sees_local || !listener.address.ip().is_loopback());
        for service in watched {
            let own = || listeners.iter().filter(|listener| service.scope.serves(listener.address));
            // Another program may have the same port on another address, and a listener with room there is the service.
            let place = |listener: &Listener| (listener.address.port(), listener.address.is_ipv4());
            let is_full =
                own().any(|full| full.is_full && own().all(|other| other.is_full || place(other) != place(full)));
            self.circuits.change(&BreakerId { name: service.name.clone(), address: None }, |breaker| {
                // A queue with room counts only after a full one, or a quiet hour would hide a hang for seconds.
                (is_full || breaker.heeds(Signal::AcceptQueue))
                    && breaker.record(Signal::AcceptQueue, if is_full { Calls::FAILED } else { Calls::OK }, now)
            });
        }
        Ok(())
    }

    /// Puts every state in force, and tells of those that are new.
    fn settle(&mut self) -> Result<()> {
        let (now, config, degrader) = (self.now(), &self.running.config, &self.monitor.degrader);
        for subject in std::mem::take(&mut self.circuits.changed) {
            let Some(breaker) = self.circuits.all.get(&subject).map(|circuit| &circuit.breaker) else { continue };
            let time = breaker.until().map(|until| format!(" for {}", seconds(until.since(now)))).unwrap_or_default();
            self.events.publish(
                "breaker",
                &subject.name,
                format_args!("{subject} is {}{time}: {}", breaker.state(), breaker.cause()),
            );
            let recovered = config
                .services
                .iter()
                .find(|service| service.name == subject.name && breaker.state() == BreakerState::Closed);
            let warming = config.rules.iter().filter(|rule| rule.limit.warmup.is_some());
            for rule in
                warming.filter(|rule| recovered.is_some_and(|service| service.scope.shares_traffic(&rule.scope)))
            {
                self.kernel.reset_warmup(&self.kernel.layout().rules[&rule.name])?;
            }
        }
        self.circuits.enforce(degrader.level(), degrader.until(), now);
        Ok(())
    }

    fn degradation(&self) -> String {
        let what = ["nothing is shed", "low-priority services are shed", "all but critical services are shed"];
        let degrader = &self.monitor.degrader;
        format!("degrade {}, so {}: {}", degrader.level(), what[degrader.level() as usize], degrader.cause())
    }

    /// The breakers that a name stands for: a service, each address of a dependency, or one such address.
    fn subjects(&self, name: &str) -> Result<Vec<BreakerId>> {
        let all = || self.circuits.all.keys();
        let named: Vec<_> = all()
            .filter(|subject| subject.name == name || subject.address.is_some_and(|own| name.parse() == Ok(own)))
            .cloned()
            .collect();
        if named.is_empty() {
            let hint = nearest(name, all().map(|subject| subject.name.as_str()))
                .map(|hint| format!("; did you mean {}?", quoted(hint)));
            bail!("there is no service or dependency named {}{}", quoted(name), hint.unwrap_or_default());
        }
        Ok(named)
    }

    /// `breaker` and `report`: makes one change to each breaker of a name.
    fn change_breakers(&mut self, name: &str, change: impl Fn(&mut Breaker) -> bool) -> Result<Done> {
        let subjects = self.subjects(name)?;
        self.circuits.advance(self.now());
        self.settle()?;
        subjects.iter().for_each(|subject| self.circuits.change(subject, &change));
        self.settle()?;
        let states: Vec<_> = subjects
            .iter()
            .map(|subject| format!("{subject} is {}", self.circuits.all[subject].breaker.state()))
            .collect();
        Ok(Done::new(states.join("\n")))
    }

    pub(super) fn command_breaker(
        &mut self,
        name: &str,
        state: Option<BreakerState>,
        duration: Option<Duration>,
    ) -> Result<Done> {
        let until = duration.map(|duration| self.now().after(duration));
        self.change_breakers(name, |breaker| breaker.command(state, until))
    }

    pub(super) fn report(&mut self, name: &str, calls: Calls) -> Result<Done> {
        let now = self.now();
        self.change_breakers(name, |breaker| breaker.record(Signal::Reports, calls, now))
    }

    pub(super) fn degrade(&mut self, level: Option<Level>, duration: Option<Duration>) -> Result<Done> {
        let until = duration.map(|duration| self.now().after(duration));
        self.monitor.degrader.command(level, until);
        self.settle()?;
        Ok(Done::new(self.degradation()))
    }

    pub(super) fn health_status(&self, status: &mut Status, totals: &Totals) {
        let (now, config, degrader) = (self.now(), &self.running.config, &self.monitor.degrader);
        status.degrade = DegradeStatus { level: degrader.level(), cause: degrader.cause().into() };
        let of = |name: &str, address| {
            let circuit = self.circuits.all.get(&BreakerId { name: name.into(), address })?;
            let breaker = &circuit.breaker;
            let status = AddressStatus {
                address,
                state: breaker.state(),
                cause: breaker.cause().to_string(),
                expires_in: breaker.until().map(|until| until.since(now).as_secs_f64()),
            };
            Some((status, self.circuits.gate(circuit).refused.get()))
        };
        for service in &config.services {
            let Some(((own, _), place)) = of(&service.name, None).zip(self.kernel.layout().rules.get(&service.key()))
            else {
                continue;
            };
            let (name, shed) = (service.name.clone(), degrader.level().sheds(service.priority));
            let refused = totals.rule(place.id).since(place.baseline).limited.packets;
            let AddressStatus { state, cause, expires_in, .. } = own;
            status.services.push(BreakerStatus {
                name,
                state,
                cause,
                expires_in,
                shed,
                refused,
                addresses: Vec::new(),
            });
        }
        for dependency in &config.dependencies {
            let (addresses, refused): (Vec<_>, Vec<_>) =
                dependency.addresses.iter().filter_map(|&address| of(&dependency.name, Some(address))).unzip();
            // The state of the address that is best off, since a client moves on to that one.
            let Some(AddressStatus { state, cause, expires_in, .. }) =
                addresses.iter().min_by_key(|own| own.state).cloned()
            else {
                continue;
            };
            let (name, refused) = (dependency.name.clone(), refused.iter().sum());
            status.dependencies.push(BreakerStatus { name, state, cause, expires_in, shed: false, refused, addresses });
        }
    }
}
