//! The breakers of the running configuration, each with its gate in the kernel and its health check.

use std::{
    collections::{BTreeMap, HashSet},
    net::SocketAddr,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use limiter_ebpf::{
    abi::{
        gate::{GATES, Gate},
        verdict::RuleId,
    },
    base::time::Nanos,
};

use super::checks::{self, Outcome};
use crate::{
    breakers::{
        breaker::{Breaker, BreakerState, Calls, Signal},
        degrade::Level,
    },
    config::{Config, Health, Priority},
    linux::bpf::Gates,
    state::layout::Layout,
    types::text::quoted,
};

/// A gate stays shut for this long after the daemon last said so.
const LEASE: Duration = Duration::from_secs(2);
/// It stays shut this long past its time, so that it does not open wide just before it becomes half open.
const OVERLAP: Duration = Duration::from_millis(200);

/// A longer pause of the daemon, as for a large reload, could be what made a check slow or late.
const HELD_UP: Duration = Duration::from_millis(500);

/// A service, or one address of a dependency.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BreakerId {
    pub name: String,
    pub address: Option<SocketAddr>,
}

impl std::fmt::Display for BreakerId {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.address {
            None => write!(formatter, "service {}", quoted(&self.name)),
            Some(address) => write!(formatter, "dependency {} at {address}", quoted(&self.name)),
        }
    }
}

pub struct Circuit {
    pub breaker: Breaker,
    pub gate: u32,
    pub health: Health,
    /// This is how long its last check took, if that got an answer or ran out of time.
    pub latency: Option<Duration>,
    priority: Priority,
    check_target: Option<SocketAddr>,
    /// This is `None` while a check is under way.
    next_check: Option<Instant>,
    /// This is when it was last given probes.
    granted: Nanos,
    /// What its gate's counts of handshakes were when they were last read.
    handshakes: Calls,
}

/// The outcome of a check, with the time at which it began.
type Checked = (BreakerId, (Instant, Outcome));

pub struct Circuits {
    pub all: BTreeMap<BreakerId, Circuit>,
    /// The breakers that have entered a state since the daemon last asked.
    pub changed: Vec<BreakerId>,
    gates: Gates,
    /// This is when time last passed here, and when the daemon last came back from being held up.
    advanced: Instant,
    resumed: Instant,
    /// This is when a check that could not be made was last logged.
    complained: Option<Instant>,
    checked: (mpsc::Sender<Checked>, mpsc::Receiver<Checked>),
}

fn handshakes(gate: &Gate) -> Calls {
    Calls { ok: gate.ok.get(), failed: gate.failed.get(), slow: gate.slow.get() }
}

impl Circuits {
    pub fn new(gates: Gates) -> Self {
        let (advanced, resumed) = (Instant::now(), Instant::now());
        Self {
            all: BTreeMap::new(),
            changed: Vec::new(),
            gates,
            advanced,
            resumed,
            complained: None,
            checked: mpsc::channel(),
        }
    }

    pub fn gate(&self, circuit: &Circuit) -> &Gate {
        &self.gates[circuit.gate as usize]
    }

    /// Follows a configuration. A breaker that keeps its name keeps its state.
    pub fn follow(&mut self, config: &Config, layout: &Layout) {
        let services = config.services.iter().filter_map(|service| {
            let (subject, gate) =
                (BreakerId { name: service.name.clone(), address: None }, layout.rules.get(&service.key())?.id);
            Some((subject, &service.health, service.priority, None, Some(gate)))
        });
        let dependencies = config.dependencies.iter().flat_map(|dependency| {
            dependency.addresses.iter().map(move |&address| {
                let target = dependency.health.check.as_ref().map(|check| dependency.check_target(check, address));
                (
                    BreakerId { name: dependency.name.clone(), address: Some(address) },
                    &dependency.health,
                    Priority::Critical,
                    target,
                    None,
                )
            })
        });
        let wanted: Vec<_> = services.chain(dependencies).collect();
        let names: std::collections::BTreeSet<_> = wanted.iter().map(|(subject, ..)| subject).collect();
        for (_, gone) in self.all.extract_if(.., |subject, _| !names.contains(subject)) {
            let gate = &self.gates[gone.gate as usize];
            [&gate.guarded_until, &gate.shed_until, &gate.refused].iter().for_each(|word| word.set(0));
        }

        let taken: HashSet<_> = self.all.values().map(|circuit| circuit.gate).collect();
        let mut free = (RuleId::COUNT..GATES).filter(|gate| !taken.contains(gate));
        for (subject, health, priority, check_target, gate) in wanted {
            let circuit = self.all.entry(subject).or_insert_with(|| {
                let gate = gate.or_else(|| free.next()).expect("no more addresses than gates");
                Circuit {
                    breaker: Breaker::new(health.breaker),
                    gate,
                    health: health.clone(),
                    latency: None,
                    priority,
                    check_target,
                    next_check: Some(Instant::now()),
                    granted: Nanos(0),
                    handshakes: handshakes(&self.gates[gate as usize]),
                }
            });
            circuit.latency = circuit.latency.filter(|_| health.check.is_some());
            (circuit.breaker.terms, circuit.priority, circuit.check_target) = (health.breaker, priority, check_target);
            circuit.health.clone_from(health);
        }
    }

    /// Changes one breaker, and notes it if that made it enter a state.
    pub fn change(&mut self, subject: &BreakerId, change: impl FnOnce(&mut Breaker) -> bool) {
        if let Some(circuit) = self.all.get_mut(subject)
            && change(&mut circuit.breaker)
        {
            circuit.granted = Nanos(0);
            self.changed.push(subject.clone());
        }
    }

    /// Takes in the checks and handshakes that have ended, starts the checks that are due, and lets time pass.
    pub fn advance(&mut self, now: Nanos) {
        if std::mem::replace(&mut self.advanced, Instant::now()).elapsed() > HELD_UP {
            self.resumed = self.advanced;
        }
        while let Ok((subject, (began, outcome))) = self.checked.1.try_recv() {
            let Some(circuit) = self.all.get_mut(&subject) else { continue };
            circuit.next_check =
                Some(began + circuit.health.check.as_ref().map_or(Duration::ZERO, |check| check.every));
            let Some(check) = &circuit.health.check else { continue };
            let (calls, latency) = match outcome {
                Outcome::Healthy(took) if took <= circuit.breaker.terms.slow => (Calls::OK, Some(took)),
                Outcome::Healthy(_) | Outcome::TimedOut if began < self.resumed => continue,
                Outcome::Healthy(took) => (Calls::SLOW, Some(took)),
                Outcome::TimedOut => (Calls::FAILED, Some(check.timeout)),
                Outcome::Failed => (Calls::FAILED, None),
                Outcome::NotMade(error) => {
                    if self.complained.is_none_or(|last| last.elapsed() > Duration::from_secs(60)) {
                        log::warn!("cannot check {subject}, which does not count against it: {error}");
                        self.complained = Some(Instant::now());
                    }
                    continue;
                }
            };
            circuit.latency = latency.filter(|_| began >= self.resumed);
            self.change(&subject, |breaker| breaker.record(Signal::Checks, calls, now));
        }
        for (subject, circuit) in &mut self.all {
            let (after, before) = (handshakes(&self.gates[circuit.gate as usize]), circuit.handshakes);
            circuit.handshakes = after;
            let calls = Calls {
                ok: after.ok - before.ok,
                failed: after.failed - before.failed,
                slow: after.slow - before.slow,
            };
            if circuit.breaker.record(Signal::Handshakes, calls, now) || circuit.breaker.advance(now) {
                circuit.granted = Nanos(0);
                self.changed.push(subject.clone());
            }
            if let Some(check) = &circuit.health.check
                && circuit.next_check.take_if(|due| *due <= Instant::now()).is_some()
            {
                let (check, target, subject) = (check.clone(), circuit.check_target, subject.clone());
                let (gates, done) = (Arc::clone(&self.gates), self.checked.0.clone());
                tokio::spawn(async move { _ = done.send((subject, checks::run(&check, target, &gates).await)) });
            }
        }
    }

    /// Writes every state to its gate, and renews its lease. `shed_until` is when `level` ends, if that is known.
    pub fn enforce(&mut self, level: Level, shed_until: Option<Nanos>, now: Nanos) {
        let lease =
            |until: Option<Nanos>| until.map_or(now.after(LEASE), |until| until.after(OVERLAP).min(now.after(LEASE))).0;
        for circuit in self.all.values_mut() {
            let (gate, terms) = (&self.gates[circuit.gate as usize], circuit.breaker.terms);
            match circuit.breaker.state() {
                // Probes that never come to an outcome are given again, or it would stay half open for ever.
                BreakerState::HalfOpen if now.since(circuit.granted) >= terms.window.max(terms.open) => {
                    circuit.granted = now;
                    gate.probes.set(terms.probes);
                }
                BreakerState::HalfOpen => {}
                BreakerState::Open | BreakerState::Closed => gate.probes.set(0),
            }
            gate.guarded_until.set(if circuit.breaker.state() == BreakerState::Closed {
                0
            } else {
                lease(circuit.breaker.until())
            });
            gate.shed_until.set(if level.sheds(circuit.priority) { lease(shed_until) } else { 0 });
        }
    }
}
