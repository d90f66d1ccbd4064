//! `why`: tries packets against the live state, and names what decides each.

use std::net::IpAddr;

use anyhow::{Result, anyhow, ensure};
use limiter_ebpf::{
    abi::verdict::{Reason, RuleId},
    net::{
        address::{Address, Family, SourceKind},
        packet::{ICMP, ICMPV6, Packet, Selector},
    },
};

use super::{core::Core, health::HealthMonitor, lists::Lists};
use crate::{
    api::why::{Allowance, Answer, Decision, Fate, Question},
    compile::lists::FOR_EVER,
    config::{Protocol, Rule, Traffic},
    linux::{bpf::Datapath, host},
    lists::entries::Kind,
    sim::why::{self, Trial},
    types::{
        addresses::AddressRange,
        text::{quoted, seconds},
    },
};

/// The most packets that one question tries.
const MAX_TRIED: usize = 32;
/// The discard port stands for traffic that names none.
const ANY_PORT: u16 = 9;

/// What a question is answered from.
pub struct Explainer<'a, K> {
    pub core: &'a Core<K>,
    pub lists: &'a Lists,
    pub health: &'a HealthMonitor,
}

impl<K: Datapath> Explainer<'_, K> {
    pub fn why(&self, question: &Question) -> Result<Answer> {
        let Question { source, destination, .. } = *question;
        let family = Family::of(source);
        ensure!(destination.is_none_or(|to| Family::of(to) == family), "--to must be of the same family as {source}");
        let mut kinds: Vec<(Traffic, Option<IpAddr>)> = Vec::new();
        if let Some(text) = &question.traffic {
            kinds.extend(Traffic::parse(text).map_err(|why| anyhow!(why))?.into_iter().map(|kind| (kind, destination)));
        } else {
            let any = [Traffic { protocol: Protocol::Udp, ports: None }];
            for Rule { scope, limit, .. } in &self.core.running.config.rules {
                let to = scope.to.iter().find(|range| range.family == family).map(|range| range.first.ip(family));
                let any = if limit.connections { &[Traffic { protocol: Protocol::Tcp, ports: None }] } else { &any };
                for traffic in if scope.traffic.is_empty() { any } else { &scope.traffic[..] } {
                    let kind = (traffic.clone(), destination.or(to));
                    kinds.extend((!kinds.contains(&kind)).then_some(kind));
                }
            }
            for traffic in self.core.running.config.services.iter().flat_map(|service| &service.scope.traffic) {
                let kind = (traffic.clone(), destination);
                kinds.extend((!kinds.contains(&kind)).then_some(kind));
            }
            kinds.extend(kinds.is_empty().then(|| (any[0].clone(), destination)));
        }

        let own = host::addresses(&self.core.bindings.present())?.into_iter().find(|own| Family::of(*own) == family);
        let own = own.unwrap_or_else(|| Address::default().ip(family));
        let tried = || kinds.iter().take(MAX_TRIED).map(|(traffic, to)| (traffic, to.unwrap_or(own)));
        let described: Vec<_> = tried().map(|(traffic, to)| packet(question, traffic, to)).collect();
        let mut packets: Vec<Fate> = Vec::new();
        for ((traffic, to), trial) in tried().zip(self.core.kernel.try_packets(&described)?) {
            packets.push(self.fate(trial, source, traffic, to, packets.last()));
        }
        let verdict = packets.iter().map(|fate| fate.verdict).max().unwrap_or(Decision::Pass);
        Ok(Answer { source, verdict, packets, untried: kinds.len().saturating_sub(MAX_TRIED) })
    }

    fn fate(&self, trial: Trial, source: IpAddr, traffic: &Traffic, to: IpAddr, last: Option<&Fate>) -> Fate {
        let Trial { verdict, allowances } = trial;
        let allowance = |(id, left, of)| {
            let rule = self.rule_numbered(id)?;
            let unit = why::unit(&rule.limit);
            let (name, limit, action) = (rule.name.clone(), rule.limit.to_string(), rule.action);
            Some(Allowance { name, limit, action, left, of, unit: unit.into() })
        };
        let rules: Vec<_> = allowances.into_iter().filter_map(allowance).collect();

        let rule = verdict.refuser().and_then(|id| self.rule_numbered(id)).map(|rule| rule.name.clone());
        let over = || format!("over the limit of rule {}", quoted(rule.as_deref().unwrap_or_default()));
        let reason = verdict.reason.name();
        let because = match verdict.reason {
            // A search of the largest lists is slow, and would find the same again.
            Reason::Allowed | Reason::Blocked if last.is_some_and(|last| last.reason == reason) => {
                last.map(|last| last.because.clone())
            }
            Reason::Allowed => self.entry_for(Kind::Allow, source.into()).map(|entry| format!("allowed: {entry}")),
            Reason::Blocked => self.entry_for(Kind::Block, source.into()).map(|entry| format!("blocked: {entry}")),
            Reason::Banned => self.ban_on(source.into()),
            Reason::Limited if rule.is_some() => Some(over()),
            Reason::Rejected if rule.is_some() => Some(over() + ", and answered with a reset"),
            _ if verdict.refuser().is_some() => verdict.refuser().and_then(|id| self.health.refusal(id)),
            Reason::Unmatched => Some("no rule matches it".into()),
            _ => None,
        };
        let spared = (verdict.reason.passes() && verdict.reason != Reason::Allowed).then(|| self.ban_on(source.into()));
        let spared = spared.flatten().map(|ban| format!(" ({ban}, which spares this packet)")).unwrap_or_default();
        Fate {
            traffic: traffic.to_string(),
            destination: to,
            verdict: if verdict.reason.passes() { Decision::Pass } else { Decision::Drop },
            reason: reason.into(),
            because: because.unwrap_or_else(|| reason.replace('_', " ")) + &spared,
            rule,
            rules,
        }
    }

    fn rule_numbered(&self, id: RuleId) -> Option<&Rule> {
        let (name, _) = self.core.kernel.layout().rules.iter().find(|(_, place)| place.id == id.number())?;
        self.core.running.config.rules.iter().find(|rule| rule.name == *name)
    }

    fn entry_for(&self, kind: Kind, source: AddressRange) -> Option<String> {
        let now = self.core.now();
        let commands = self.lists.entries.iter(kind, now).filter(|(range, _)| range.contains(&source));
        let command = commands.max_by_key(|(_, terms)| terms.until);
        let command = command.map(|(range, terms)| {
            let left = (terms.until != FOR_EVER).then(|| format!(", {} left", seconds(terms.until.since(now))));
            let reason = terms.reason.as_deref().map(|reason| format!(", for {}", quoted(reason)));
            format!("{range}, from a command{}{}", reason.unwrap_or_default(), left.unwrap_or_default())
        });
        command.or_else(|| {
            let (range, origin) = self.lists.configured.find(kind, |range| range.contains(&source)).next()?;
            Some(format!("{range}, from {origin}"))
        })
    }

    fn ban_on(&self, source: AddressRange) -> Option<String> {
        let now = self.core.now();
        let bans = self.lists.bans.overlapping(source).into_iter().filter(|(_, record)| record.until > now);
        let (range, record) = bans.max_by_key(|(_, record)| record.until)?;
        Some(format!("banned: {range}, by rule {}, {} left", quoted(&record.rule), seconds(record.until.since(now))))
    }
}

/// Makes the packet that stands for one kind of traffic.
fn packet(question: &Question, traffic: &Traffic, to: IpAddr) -> Packet {
    let (source, family) = (question.source, Family::of(question.source));
    let port = traffic.ports.as_ref().map_or(ANY_PORT, |ports| *ports.start());
    let selector = match traffic.protocol {
        Protocol::Udp => Selector::udp(port),
        Protocol::Tcp if question.established => Selector::tcp(port),
        Protocol::Tcp => Selector::syn(port),
        Protocol::Icmp => Selector::portless(if family == Family::V4 { ICMP } else { ICMPV6 }),
        Protocol::Other(number) => Selector::portless(number),
    };
    let length = question.length.into();
    Packet {
        source: source.into(),
        destination: to.into(),
        family,
        selector,
        length,
        fragment: 0,
        source_kind: SourceKind::of(family, source.into()),
        transport: 0,
    }
}
