//! Decides whether a group's excess is an attack, and what may be done about it.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
};

use limiter_ebpf::net::packet::FlowState;

use super::{
    baseline::Usual,
    group::Group,
    host::Host,
    observation::{Fields, Observation},
    response::Response,
    search::{CROWD, Search, common, narrowed},
    signature::{MOST_VALUES, Signature},
    window::Traffic,
};
use crate::types::addresses::AddressRange;

/// No decision rests on fewer samples.
const LEAST_SAMPLES: usize = 32;
/// Traffic from this many sources is not that of a few peers.
const MANY_SOURCES: usize = 32;

/// A group that is above its threshold.
pub struct Case<'a> {
    pub group: Group,
    pub traffic: Traffic<'a>,
    /// What it has learned, if that is enough to go by.
    pub usual: Option<&'a Usual>,
    pub host: &'a Host,
    /// No signature that covers fewer packets a second is worth a rule.
    pub least: f64,
    /// A person decides, so a service needs no baseline.
    pub is_advice: bool,
}

pub struct Finding {
    pub signature: Signature,
    pub response: Response,
    /// The packets a second of real clients that may match.
    pub innocent: f64,
}

/// Rounds up to two digits.
pub fn rounded(number: f64) -> u64 {
    let unit = 10u64.pow((number.max(1.0) as u64).ilog10().saturating_sub(1));
    (number as u64).next_multiple_of(unit)
}

impl Case<'_> {
    pub fn diagnose(&self) -> Option<Finding> {
        (self.traffic.samples.len() >= LEAST_SAMPLES).then_some(())?;
        let whole = Signature::of(self.group);
        let finding = match self.group {
            Group::Reflection => self.reflection(whole),
            Group::StraySegments | Group::StrayIcmp => {
                Some(self.apart(whole, Response::Throttle(self.trickle().min(100))))
            }
            Group::ClosedPorts(_) => Some(self.closed_ports(whole)),
            Group::Syns => self.syns(whole),
            Group::Service(port) => self.service(whole, port),
            Group::IcmpRequests => self.icmp(whole),
            Group::Protocol(_) => self.protocol(whole),
        }?;
        (self.traffic.filter(|seen| finding.signature.matches(seen)).rate() >= self.least).then_some(finding)
    }

    /// Says whether a signature that has been widened still spares real clients.
    pub fn allows(&self, signature: &Signature, response: Response) -> bool {
        match self.group {
            Group::Reflection => !signature.source_ports.is_empty(),
            Group::Syns if matches!(response, Response::Challenge(_)) => true,
            group => {
                group.is_unsolicited(self.host) || self.usual.is_some() && self.search(&self.traffic).is_safe(signature)
            }
        }
    }

    fn apart(&self, signature: Signature, response: Response) -> Finding {
        Finding { signature, response, innocent: 0.0 }
    }

    fn usual_rate(&self) -> f64 {
        self.usual.map_or(0.0, Usual::rate)
    }

    fn may_be_crowd(&self) -> bool {
        self.traffic.rate() <= CROWD * self.usual_rate()
    }

    /// Gives a rate that lets well under a hundredth of the flood through.
    fn trickle(&self) -> u64 {
        rounded((0.003 * self.traffic.rate()).max(10.0))
    }

    fn sources(&self) -> usize {
        self.traffic.by(|seen| seen.fields.host()).len()
    }

    fn destinations(&self) -> BTreeSet<IpAddr> {
        self.traffic.by(|seen| seen.destination).into_iter().take(MOST_VALUES).map(|tally| tally.value).collect()
    }

    fn search<'b>(&'b self, traffic: &Traffic<'b>) -> Search<'b> {
        Search { traffic: traffic.clone(), usual: self.usual, spared: Vec::new(), may_be_crowd: self.may_be_crowd() }
    }

    /// Gives the sources of the baseline's packets.
    fn peers(&self, is_peer: impl Fn(&Fields) -> bool) -> BTreeSet<AddressRange> {
        self.usual
            .into_iter()
            .flat_map(Usual::all)
            .filter(|fields| is_peer(fields))
            .map(|fields| fields.host())
            .collect()
    }

    /// A service may answer reflected packets, and so establish their flows. But a few established flows are clients.
    fn reflection(&self, whole: Signature) -> Option<Finding> {
        let has_many = self.sources() >= MANY_SOURCES / 4;
        let ports = self.traffic.filter(|seen| has_many || seen.fields.is_new).by(|seen| seen.fields.source_port);
        let source_ports: BTreeSet<_> =
            ports.iter().filter(|tally| tally.samples > 1).map(|tally| tally.value).collect();
        let except = self.peers(|fields| !fields.is_new && source_ports.contains(&fields.source_port));
        let except = except.into_iter().take(MOST_VALUES).collect();
        (!source_ports.is_empty()).then(|| self.apart(Signature { source_ports, except, ..whole }, Response::Drop))
    }

    fn closed_ports(&self, whole: Signature) -> Finding {
        let ports = common(&self.traffic, 8, |seen| seen.port);
        let response =
            if ports.is_empty() && self.host.translates { Response::Throttle(self.trickle()) } else { Response::Drop };
        self.apart(Signature { ports, destinations: self.destinations(), ..whole }, response)
    }

    /// A crowd completes its handshakes. A cookie turns no real client away, so a flood needs no baseline.
    fn syns(&self, whole: Signature) -> Option<Finding> {
        /// The length of an IPv4 SYN with no option, not even the segment size that every system sends.
        const BARE: u16 = 40;
        let syns = self.traffic.filter(|seen| seen.is_syn);
        (syns.samples.len() >= 2 * LEAST_SAMPLES && syns.rate() > 0.8 * self.traffic.rate()).then_some(())?;
        let ports = syns.by(|seen| seen.port).into_iter().filter(|tally| tally.rate >= 0.002 * syns.rate());
        let whole = Signature { ports: ports.take(MOST_VALUES).map(|tally| tally.value).collect(), ..whole };
        let least = 0.9 * (syns.rate() - self.usual_rate());
        Some(match self.usual.and_then(|_| self.search(&syns).best(&whole, least)) {
            Some(signature) if signature.lengths == [(BARE, BARE)].into() => {
                self.apart(signature, Response::Throttle(self.trickle()))
            }
            Some(signature) => self.apart(signature, Response::Challenge(self.trickle())),
            None => Finding {
                signature: narrowed(whole, &syns),
                response: Response::Challenge(self.trickle()),
                innocent: self.usual_rate(),
            },
        })
    }

    fn service(&self, whole: Signature, port: u16) -> Option<Finding> {
        let is_transfer = self.transfers(port);
        let traffic = self.traffic.filter(|seen| !is_transfer(seen));
        let search = Search {
            spared: self.traffic.filter(|seen| is_transfer(seen) && !seen.follows).samples,
            ..self.search(&traffic)
        };
        // A flood that the service has begun to answer has some flows that look like transfers.
        let is_flood_alone = search.spared.len() * 2 < traffic.samples.len() && self.has_no_heavy_flow(&search.spared);
        let search = Search { spared: if is_flood_alone { Vec::new() } else { search.spared }, ..search };
        let signature = (self.usual.is_some() || self.is_advice).then(|| search.best(&whole, self.least)).flatten();
        if let Some(signature) = signature {
            return Some(self.apart(signature, Response::Throttle(self.trickle())));
        }

        let lost = self.host.overflow.get(&port).copied().unwrap_or(0.0);
        let is_needed = lost > 0.05 * self.traffic.rate() && !self.may_be_crowd();
        (is_needed && (self.usual.is_some() || self.sources() >= MANY_SOURCES)).then_some(())?;
        let only_new = traffic.filter(|seen| seen.fields.is_new).rate() > 0.7 * traffic.rate();
        let signature = narrowed(Signature { only_new, ..whole }, &traffic);
        let others = self.traffic.filter(|seen| !signature.matches(seen)).rate();
        let room = (0.9 * (self.traffic.rate() - lost) - others).max(2.0 * self.usual_rate()).max(100.0);
        Some(Finding { signature, response: Response::Share(rounded(room)), innocent: self.usual_rate() })
    }

    fn has_no_heavy_flow(&self, samples: &[&Observation]) -> bool {
        let flows = Traffic::new(samples.iter().copied(), self.traffic.seconds)
            .by(|seen| (seen.fields.source, seen.fields.source_port));
        flows.first().is_none_or(|flow| flow.samples < 4)
    }

    /// Gives a test for the packets of uploads, and for the acknowledgements of downloads, over QUIC or a VPN. They are
    /// of established flows, and no two sources send the same bytes.
    fn transfers(&self, port: u16) -> impl Fn(&Observation) -> bool {
        const FULL: u16 = 1000;
        const QUIC_AND_VPNS: [u16; 4] = [443, 1194, 4500, 51820];
        const WIREGUARD_DATA: [u8; 4] = [4, 0, 0, 0];
        let carries_bulk = QUIC_AND_VPNS.contains(&port) || !self.peers(|fields| fields.length >= FULL).is_empty();
        let mut senders = HashMap::new();
        for seen in &self.traffic.samples {
            let sender = senders.entry(seen.fields.payload).or_insert(Some(seen.fields.source));
            sender.take_if(|first| *first != seen.fields.source);
        }
        move |&Observation { fields, state, .. }| {
            let is_bulk = carries_bulk || fields.length >= FULL || fields.payload.bytes().starts_with(&WIREGUARD_DATA);
            state != FlowState::NEW && is_bulk && senders.get(&fields.payload).is_some_and(Option::is_some)
        }
    }

    fn icmp(&self, whole: Signature) -> Option<Finding> {
        let whole = Signature {
            icmp_types: common(&self.traffic.filter(|seen| !seen.follows), 4, |seen| seen.fields.flags),
            ..whole
        };
        let least = 0.9 * (self.traffic.rate() - self.usual_rate());
        if let Some(signature) = self.usual.and_then(|_| self.search(&self.traffic).best(&whole, least)) {
            return Some(self.apart(signature, Response::Throttle(self.trickle())));
        }
        let response = Response::Throttle(self.trickle().max(rounded(2.0 * self.usual_rate())));
        (!self.may_be_crowd()).then(|| Finding {
            signature: narrowed(whole, &self.traffic),
            response,
            innocent: self.usual_rate(),
        })
    }

    /// Such a protocol has peers, and no clients. Where the host may have one, a heavy source may be a new peer.
    fn protocol(&self, whole: Signature) -> Option<Finding> {
        let mut except = self.peers(|_| true);
        let is_for_host = self.traffic.samples.iter().all(|seen| self.host.owns(seen.destination));
        if self.group.is_unsolicited(self.host) && is_for_host && except.len() <= MOST_VALUES {
            return Some(self.apart(Signature { except, destinations: self.destinations(), ..whole }, Response::Drop));
        }
        let sources = self.traffic.by(|seen| seen.fields.host());
        let typical = sources.get(MANY_SOURCES)?.rate;
        except.extend(
            sources
                .iter()
                .take_while(|tally| tally.samples >= 8 && tally.rate > 4.0 * typical)
                .map(|tally| tally.value),
        );
        let signature = match except.len() {
            ..=MOST_VALUES if !self.may_be_crowd() => Signature { except, ..whole },
            _ => self.usual.and_then(|_| self.search(&self.traffic).best(&whole, self.least))?,
        };
        Some(self.apart(signature, Response::Throttle(self.trickle())))
    }
}
