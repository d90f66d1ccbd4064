//! Feeds the breakers and the degradation with what the host shows, and carries out `breaker`, `report` and `degrade`.

mod breakers;
mod caps;
mod checks;

use crate::lists::configured::ConfiguredLists;
use std::sync::Arc;
use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use limiter_ebpf::abi::{
    dependency::Handshake,
    features::Features,
    verdict::{Reason, RuleId},
};

use self::{
    breakers::{BreakerId, Circuits},
    caps::Caps,
};
use super::core::Core;
use crate::{
    api::{
        protocol::Done,
        status::{AddressStatus, BreakerStatus, DegradeStatus, Status},
    },
    breakers::{
        breaker::{Breaker, BreakerState, Calls, Signal},
        degrade::{Degrader, Level, Load},
    },
    compile::Cap,
    config::{Config, Triggers},
    linux::{
        bpf::{CallHooks, Datapath, Gates},
        host::{
            Framing, Interface,
            cpu::CpuTime,
            sockets::{self, Listener},
        },
    },
    state::totals::Totals,
    types::text::{nearest, quoted, seconds},
};

/// The breakers are updated this often, and the host is polled less often.
pub const INTERVAL: Duration = Duration::from_millis(50);
const POLL: Duration = Duration::from_millis(200);
/// A SYN is unanswered once it has had to be sent again, or has become slow if that takes longer.
const FIRST_RETRY: Duration = Duration::from_secs(1);
/// The kernel sends one SYN again for this long. Those are all one call.
const LAST_RETRY: Duration = Duration::from_secs(130);
const MAX_REMEMBERED: usize = 1 << 18;

pub struct HealthMonitor {
    circuits: Circuits,
    caps: Caps,
    /// The services may name these.
    lists: Arc<ConfiguredLists>,
    degrader: Degrader,
    /// This is when the host was last looked at, with its CPU time and the packets that had reached it.
    polled: Option<(Instant, Option<CpuTime>, u64)>,
    unanswered: HashMap<Handshake, Instant>,
}

/// Gives the interfaces that need the hooks: the limited ones, and those that calls to the dependencies may leave by.
pub fn exits(config: &Config, limited: &[Interface], tracks_flows: bool) -> Result<Vec<Interface>> {
    let mut exits = if config.dependencies.is_empty() && !tracks_flows { Vec::new() } else { limited.to_vec() };
    for address in config.dependencies.iter().flat_map(|dependency| &dependency.addresses) {
        exits.extend(Interface::towards(address.ip())?.filter(|exit| !matches!(exit.framing, Framing::Other(_))));
    }
    exits.sort_by_key(|exit| exit.index);
    exits.dedup_by_key(|exit| exit.index);
    Ok(exits)
}

pub fn restore_hooks(hooks: &mut impl CallHooks) -> Result<()> {
    for name in hooks.restore_hooks()? {
        log::warn!("the traffic-control hooks on {name} had been removed or overtaken, and are first in line again");
    }
    Ok(())
}

impl HealthMonitor {
    pub fn new(gates: Gates) -> Self {
        Self {
            circuits: Circuits::new(gates),
            caps: Caps::default(),
            lists: Arc::default(),
            degrader: Degrader::default(),
            polled: None,
            unanswered: HashMap::new(),
        }
    }

    /// Says whether there is anything for [`Self::update`] to do.
    pub fn is_active(&self, config: &Config) -> bool {
        !self.circuits.all.is_empty() || config.degrade != Triggers::default() || self.degrader.until().is_some()
    }

    /// Says why the service with this number refuses a packet.
    pub fn refusal(&self, id: RuleId) -> Option<String> {
        let (subject, circuit) = self.circuits.all.iter().find(|(_, circuit)| circuit.gate == id.number())?;
        Some(match circuit.breaker.state() {
            BreakerState::Closed => format!("{subject} is shed"),
            state => format!("{subject} is {state}: {}", circuit.breaker.cause()),
        })
    }

    /// Takes up the configuration that has just come into force.
    pub fn follow(&mut self, core: &mut Core<impl Datapath>, lists: &Arc<ConfiguredLists>, caps: &[Cap]) -> Result<()> {
        self.circuits.follow(&core.running.config, core.kernel.layout());
        self.lists = lists.clone();
        self.set_callees(core)?;
        self.caps.follow(core, lists, caps)?;
        self.settle(core)
    }

    /// Moves the hooks to where the routes now lead.
    pub fn follow_routes(&mut self, core: &mut Core<impl Datapath>) -> Result<()> {
        let exits = exits(&core.running.config, &core.bindings.present(), core.kernel.has(Features::FLOWS))?;
        core.kernel.hook(&exits, core.running.config.peers())?;
        self.set_callees(core)
    }

    fn set_callees(&mut self, core: &mut Core<impl Datapath>) -> Result<()> {
        let all = self.circuits.all.iter();
        core.kernel.set_callees(
            all.filter_map(|(subject, circuit)| Some((subject.address?, circuit.gate, circuit.breaker.terms.slow))),
        )
    }

    /// Runs every [`INTERVAL`].
    pub fn update(&mut self, core: &mut Core<impl Datapath>) -> Result<()> {
        self.circuits.advance(core.now());
        let due = self.polled.is_none_or(|(last, ..)| last.elapsed() >= POLL);
        let polled = if due {
            self.poll_load(core)
                .and_then(|()| self.poll_calls(core))
                .and_then(|()| self.caps.share_out(core, &self.lists))
        } else {
            Ok(())
        };
        self.settle(core).and(polled)
    }

    fn poll_load(&mut self, core: &mut Core<impl Datapath>) -> Result<()> {
        let triggers = core.running.config.degrade;
        let cpu = triggers.cpu.and_then(|_| CpuTime::now());
        // What limits and blocks drop is no load. What is shed would be, and must count, or shedding would flap.
        let totals = triggers.packets.map(|_| core.kernel.totals()).transpose()?;
        let packets = totals.map_or(0, |totals| totals.passed().packets + totals.reason(Reason::Shed).packets);
        let Some((then, earlier_cpu, earlier_packets)) = self.polled.replace((Instant::now(), cpu, packets)) else {
            return Ok(());
        };
        let closed = self.circuits.all.values().filter(|circuit| circuit.breaker.state() == BreakerState::Closed);
        let load = Load {
            cpu: cpu.zip(earlier_cpu).and_then(|(now, earlier)| now.busy_since(earlier)),
            latency: closed.filter_map(|circuit| circuit.latency).max(),
            packets: Some(packets.saturating_sub(earlier_packets) as f64 / then.elapsed().as_secs_f64()),
        };
        if self.degrader.observe(&triggers, &load, core.kernel.now().coarse) {
            let message = self.degradation();
            core.events.publish("degrade", self.degrader.level(), message);
        }
        Ok(())
    }

    fn poll_calls(&mut self, core: &mut Core<impl Datapath>) -> Result<()> {
        let now = core.now();
        let callees = self.circuits.all.iter().filter(|(subject, _)| subject.address.is_some());
        let callees: HashMap<_, _> =
            callees.map(|(subject, circuit)| (circuit.gate, (subject.clone(), circuit.breaker.terms.slow))).collect();
        let remembered = &mut self.unanswered;
        if remembered.len() > MAX_REMEMBERED / 2 {
            remembered.retain(|_, since| since.elapsed() < LAST_RETRY);
        }
        for handshake in
            core.kernel.unanswered(|gate| callees.get(&gate).map_or(Duration::ZERO, |(_, slow)| FIRST_RETRY.max(*slow)))
        {
            let is_new = remembered.len() >= MAX_REMEMBERED || remembered.insert(handshake, Instant::now()).is_none();
            if let Some((subject, _)) = callees.get(&handshake.gate()).filter(|_| is_new) {
                self.circuits.change(subject, |breaker| breaker.record(Signal::Handshakes, Calls::FAILED, now));
            }
        }

        let watched: Vec<_> = core
            .running
            .config
            .services
            .iter()
            .filter(|service| service.health.watched && service.scope.has_tcp())
            .collect();
        let mut listeners = if watched.is_empty() { Vec::new() } else { sockets::listeners()? };
        // What listens on loopback is out of reach of the limited interfaces, and so another program.
        let sees_local = core.bindings.present().iter().any(Interface::is_loopback);
        listeners.retain(|listener| sees_local || !listener.address.ip().is_loopback());
        for service in watched {
            let own = || listeners.iter().filter(|listener| service.scope.serves(listener.address, &*self.lists));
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
    fn settle(&mut self, core: &mut Core<impl Datapath>) -> Result<()> {
        let (now, config, degrader) = (core.now(), &core.running.config, &self.degrader);
        for subject in std::mem::take(&mut self.circuits.changed) {
            let Some(breaker) = self.circuits.all.get(&subject).map(|circuit| &circuit.breaker) else { continue };
            let next = if breaker.state() == BreakerState::Closed { " for" } else { ", retry in" };
            let time = breaker.until().map(|until| format!("{next} {}", seconds(until.since(now)))).unwrap_or_default();
            core.events.publish(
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
                core.kernel.layout().rules[&rule.name].reset_warmup(&core.kernel.memory()?);
            }
        }
        self.circuits.enforce(degrader.level(), degrader.until(), now);
        Ok(())
    }

    fn degradation(&self) -> String {
        let what = ["nothing is shed", "low-priority services are shed", "all but critical services are shed"];
        let degrader = &self.degrader;
        format!("degrade {}, so {}: {}", degrader.level(), what[degrader.level() as usize], degrader.cause())
    }

    /// Gives the breakers that a name stands for: a service, each address of a dependency, or one such address.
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

    /// Makes one change to each breaker of a name.
    fn change_breakers(
        &mut self,
        core: &mut Core<impl Datapath>,
        name: &str,
        change: impl Fn(&mut Breaker) -> bool,
    ) -> Result<Done> {
        let subjects = self.subjects(name)?;
        self.circuits.advance(core.now());
        self.settle(core)?;
        let states = |circuits: &Circuits| {
            let breakers = subjects.iter().map(|subject| &circuits.all[subject].breaker);
            Vec::from_iter(breakers.map(|breaker| (breaker.state(), breaker.cause().to_string(), breaker.until())))
        };
        let before = states(&self.circuits);
        subjects.iter().for_each(|subject| self.circuits.change(subject, &change));
        let changed = states(&self.circuits) != before;
        self.settle(core)?;
        let states: Vec<_> = subjects
            .iter()
            .map(|subject| format!("{subject} is {}", self.circuits.all[subject].breaker.state()))
            .collect();
        Ok(Done::new(states.join("\n"), changed))
    }

    pub fn command_breaker(
        &mut self,
        core: &mut Core<impl Datapath>,
        name: &str,
        state: Option<BreakerState>,
        duration: Option<Duration>,
    ) -> Result<Done> {
        let until = duration.map(|duration| core.now().after(duration));
        self.change_breakers(core, name, |breaker| breaker.command(state, until))
    }

    pub fn report(&mut self, core: &mut Core<impl Datapath>, name: &str, calls: Calls) -> Result<Done> {
        let now = core.now();
        self.change_breakers(core, name, |breaker| breaker.record(Signal::Reports, calls, now))
    }

    pub fn degrade(
        &mut self,
        core: &mut Core<impl Datapath>,
        level: Option<Level>,
        duration: Option<Duration>,
    ) -> Result<Done> {
        let until = duration.map(|duration| core.now().after(duration));
        let changed = self.degrader.command(level, until);
        self.settle(core)?;
        Ok(Done::new(self.degradation(), changed))
    }

    pub fn describe(&self, core: &Core<impl Datapath>, totals: &Totals, status: &mut Status) {
        let (now, config, degrader) = (core.now(), &core.running.config, &self.degrader);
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
            let Some(((own, _), place)) = of(&service.name, None).zip(core.kernel.layout().rules.get(&service.key()))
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
