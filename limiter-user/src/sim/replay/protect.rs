//! Runs the finder on a capture, with samples drawn as the kernel draws them.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use bytemuck::Zeroable;
use limiter_ebpf::{
    abi::{
        sample::Sample,
        verdict::{Reason, RuleId, Verdict},
    },
    algorithms::sampling::Pace,
    base::time::Nanos,
    net::packet::Packet,
};

use super::ports::OpenPorts;
use crate::{
    config::{Config, Protect, ProtectMode, Rule},
    protect::{AttackReport, BUDGET_BITS, Finder, HEADERS, Host, Observation, Purpose, RuleKeys, TICK},
};

pub struct Protection {
    finder: Finder,
    host: Host,
    ports: OpenPorts,
    paces: [Pace; 2],
    samples: Vec<Observation>,
    /// The time of the last tick, since 1970.
    ticked: Option<Duration>,
    applied: Vec<(u32, RuleKeys)>,
}

impl Protection {
    pub fn new(protect: Protect) -> Self {
        let mut finder = Finder::default();
        finder.threshold = protect.threshold;
        finder.purpose = if protect.mode == ProtectMode::Enforce { Purpose::Enforce } else { Purpose::Observe };
        let (host, ports, paces, samples, ticked, applied) = Default::default();
        Self { finder, host: Host { has_tunnels: true, ..host }, ports, paces, samples, ticked, applied }
    }

    /// `attack` gives the attack that a rule is against.
    pub fn offer(
        &mut self,
        now: Nanos,
        packet: Packet,
        frame: &[u8],
        verdict: Verdict,
        attack: impl Fn(RuleId) -> Option<u32>,
    ) {
        let Some(weight) = self.paces[usize::from(!verdict.reason.passes())].draw(now, BUDGET_BITS) else { return };
        // There is no kernel to make the cookie.
        let rule = verdict.refuser().or(verdict.rule().filter(|_| verdict.reason == Reason::LeftToKernel));
        let sample = Sample {
            packet,
            reason: verdict.reason as u32,
            rule: rule.unwrap_or(RuleId::NONE),
            weight,
            ..Sample::zeroed()
        };
        self.samples.extend(Observation::new(&sample, &frame[..frame.len().min(HEADERS.into())], attack));
    }

    /// Runs the ticks that are due by `now`, and gives the finder's rules if they have changed.
    pub fn advance(&mut self, now: Duration) -> Result<Option<Vec<Rule>>> {
        let last = *self.ticked.get_or_insert(now);
        if now < last + TICK {
            return Ok(None);
        }
        // All the samples are from the first tick, and the rest of the time was silent.
        let silence = Some(now - last - TICK).filter(|&silence| silence >= TICK);
        let (samples, end) = (std::mem::take(&mut self.samples), last + TICK);
        self.ports.learn(&samples, &mut self.host);
        self.finder.tick(samples, TICK, &self.host, SystemTime::UNIX_EPOCH + end);
        silence.map(|silence| self.finder.tick(Vec::new(), silence, &self.host, SystemTime::UNIX_EPOCH + now));
        self.ticked = Some(end + silence.unwrap_or_default());

        let rules = self.finder.rules(&self.host);
        if rules == self.applied {
            return Ok(None);
        }
        self.applied = rules;
        Ok(Some(
            self.applied
                .iter()
                .map(|(attack, rule)| Config::attack_rule(*attack, &rule.toml()))
                .collect::<Result<_, _>>()?,
        ))
    }

    pub fn is_open(&self, udp_port: u16) -> bool {
        self.host.udp_ports.contains(&udp_port)
    }

    /// Gives every attack, the first first.
    pub fn reports(&self) -> Vec<AttackReport> {
        let mut all = Vec::from_iter(self.finder.reports(&self.host));
        all.sort_by_key(|attack| attack.id);
        all
    }
}
