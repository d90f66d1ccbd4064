//! One attack: its signature, what is done about it, and how large it has been.

use std::{collections::HashMap, net::IpAddr, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::{
    diagnosis::rounded,
    group::Group,
    host::Host,
    observation::Observation,
    response::{Response, RuleKeys},
    signature::Signature,
    window::Traffic,
};

/// The number of sources is estimated from this many samples.
const COUNTED: usize = 16_384;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    #[default]
    Enforce,
    /// Its rule is reported, and not applied.
    Observe,
    /// Its rule is a suggestion, for a person to judge.
    Advise,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attack {
    pub id: u32,
    pub signature: Signature,
    pub purpose: Purpose,
    pub(super) response: Response,
    pub(super) started: SystemTime,
    /// It ends when it has been below `floor` packets a second for `hold` seconds.
    pub(super) floor: f64,
    pub(super) hold: f64,
    pub(super) quiet_for: f64,
    /// The seconds since its response last changed.
    pub(super) steady_for: f64,
    /// This is why it has no rule.
    pub(super) unapplied: Option<String>,
    pub(super) size: Size,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Size {
    pub packets: f64,
    pub bytes: f64,
    /// In packets a second, now and at the most.
    pub rate: f64,
    pub peak_rate: f64,
    pub peak_bits: f64,
    /// The packets since its rule took effect, and those of them that it stopped.
    pub judged: f64,
    pub dropped: f64,
    pub sources: u64,
    /// The TCP flags of most of its packets.
    pub flags: u8,
    pub has_fragments: bool,
    #[serde(skip)]
    seen: HashMap<IpAddr, u32>,
    #[serde(skip)]
    counted: usize,
}

impl Size {
    pub fn add(&mut self, traffic: &Traffic) {
        let sum = |of: fn(&Observation) -> f64| traffic.samples.iter().map(|seen| seen.weight * of(seen)).sum::<f64>();
        let (packets, bytes) = (sum(|_| 1.0), sum(|seen| seen.fields.length.into()));
        (self.packets, self.bytes, self.rate) = (self.packets + packets, self.bytes + bytes, packets / traffic.seconds);
        if self.rate > self.peak_rate {
            self.flags = traffic.by(|seen| seen.fields.flags).first().map_or(0, |tally| tally.value);
        }
        (self.peak_rate, self.peak_bits) =
            (self.peak_rate.max(self.rate), self.peak_bits.max(8.0 * bytes / traffic.seconds));
        self.has_fragments |= traffic.samples.iter().any(|seen| seen.follows);
        let dropped = sum(|seen| f64::from(u8::from(seen.stopped_by.is_some())));
        // The tick in which the rule came into force is left out.
        (self.judged, self.dropped) = match self.dropped > 0.0 {
            true => (self.judged + packets, self.dropped + dropped),
            false => (dropped, dropped),
        };
        self.count_sources(traffic);
    }

    /// Chao's estimator tells from the sources seen once, and those seen twice, how many were not seen.
    fn count_sources(&mut self, traffic: &Traffic) {
        let fresh = traffic.samples.iter().filter(|seen| !seen.follows).take(COUNTED - self.counted);
        let before = self.counted;
        for seen in fresh {
            *self.seen.entry(seen.fields.source).or_default() += 1;
            self.counted += 1;
        }
        if self.counted > before {
            let [once, twice] = [1, 2].map(|times| self.seen.values().filter(|&&count| count == times).count() as f64);
            let estimate = self.seen.len() as f64 + once * (once - 1.0) / (2.0 * (twice + 1.0));
            self.sources = rounded(0.99 * estimate.min(self.packets) + 0.5);
        }
    }
}

impl Attack {
    pub fn name(&self) -> String {
        format!("protect-{}", self.id)
    }

    pub fn rule(&self, host: &Host) -> RuleKeys {
        RuleKeys::new(self.name(), &self.signature, self.response, host)
    }

    /// Gives the seconds until it ends, if no more of it comes.
    pub fn time_left(&self) -> f64 {
        (self.hold - self.quiet_for).max(0.0)
    }

    pub fn is_applied(&self) -> bool {
        self.unapplied.is_none()
    }

    /// Says whether every closed port that it names has been opened.
    pub(super) fn is_moot(&self, host: &Host) -> bool {
        let Signature { group, ports, .. } = &self.signature;
        matches!(*group, Group::ClosedPorts(protocol) if !ports.is_empty() && ports.is_subset(host.ports(protocol)))
    }

    pub(super) fn follow(&mut self, traffic: &Traffic) {
        self.size.add(traffic);
        self.quiet_for = if self.size.rate >= self.floor { 0.0 } else { self.quiet_for + traffic.seconds };
        self.steady_for += traffic.seconds;
    }

    /// Lowers a share while the service's sockets still overflow, and raises it slowly while they do not.
    pub(super) fn adjust_share(&mut self, lost: f64, least: f64) {
        let Response::Share(rate) = self.response else { return };
        let (factor, pause) = if lost > 0.01 * rate as f64 { (0.8, 3.0) } else { (1.2, 30.0) };
        if self.steady_for >= pause && self.size.rate > rate as f64 {
            (self.response, self.steady_for) = (Response::Share(rounded((rate as f64 * factor).max(least))), 0.0);
        }
    }
}
