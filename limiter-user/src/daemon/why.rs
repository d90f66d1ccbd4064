//! `why`: tries packets against the live state, and names what decides each.

use std::net::IpAddr;

use anyhow::{Result, anyhow, ensure};
use limiter_ebpf::{
    abi::verdict::{Reason, RuleId},
    net::address::{Address, Family},
};

use super::{core::Core, health::HealthMonitor, lists::Lists};
use crate::{
    api::why::{Allowance, Answer, Decision, Fate, Question},
    compile::lists::FOR_EVER,
    config::{Conditions, Protocol, Rule, Scope, ShedMode, Traffic},
    linux::{bpf::Datapath, host},
    lists::entries::Kind,
    sim::{
        example::Example,
        why::{self, Trial},
    },
    types::{
        addresses::AddressRange,
        text::{quoted, seconds},
    },
};

/// The most packets that one question tries.
const MAX_TRIED: usize = 32;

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
        let own = host::addresses(&self.core.bindings.present())?.into_iter().find(|own| Family::of(*own) == family);
        let examples = self.examples(question, own.unwrap_or_else(|| Address::default().ip(family)))?;
        let mut packets: Vec<Fate> = Vec::new();
        for (example, trial) in
            examples.iter().zip(self.core.kernel.try_packets(&examples[..examples.len().min(MAX_TRIED)])?)
        {
            packets.push(self.fate(trial, example, packets.last()));
        }
        let verdict = packets.iter().map(|fate| fate.verdict).max().unwrap_or(Decision::Pass);
        Ok(Answer { source, verdict, packets, untried: examples.len().saturating_sub(MAX_TRIED) })
    }

    /// Gives the packets to try. If the question names no traffic, there is one for each kind that a rule names.
    fn examples(&self, question: &Question, own: IpAddr) -> Result<Vec<Example>> {
        let &Question { source, destination, established, .. } = question;
        let (named, given) = question.packet().map_err(|why| anyhow!(why))?;
        let mut examples = Vec::new();
        let mut add = |scope: &Scope, protocols: &[Protocol]| {
            let conditions = if given == Conditions::default() { &scope.conditions } else { &given };
            let suits = |traffic: &Traffic| conditions.suit(traffic.protocol);
            let any = protocols.iter().map(|&protocol| Traffic { protocol, ports: None }).find(suits);
            let to = scope.to.ranges.iter().copied().chain(
                self.lists
                    .configured
                    .named
                    .parts(&scope.to.lists)
                    .all()
                    .find(|range| range.family == Family::of(source)),
            );
            let to =
                to.filter(|range| range.family == Family::of(source)).map(|range| range.first.ip(range.family)).next();
            for traffic in scope
                .traffic
                .iter()
                .filter(|traffic| suits(traffic))
                .cloned()
                .chain(any.filter(|_| scope.traffic.is_empty()))
            {
                let destination = destination.or(to).unwrap_or(own);
                let example = Example { source, destination, traffic, conditions: conditions.clone(), established };
                examples.extend((!examples.contains(&example)).then_some(example));
            }
            examples.len()
        };
        let (config, any) = (&self.core.running.config, &[Protocol::Udp, Protocol::Tcp, Protocol::Icmp]);
        let rules =
            config.rules.iter().map(|rule| (&rule.scope, if rule.limit.connections { &any[1..2] } else { &any[..] }));
        let scopes = rules.chain(config.services.iter().map(|service| (&service.scope, &any[..])));
        if scopes.filter(|_| named.is_empty()).fold(0, |_, (scope, protocols)| add(scope, protocols)) == 0 {
            add(&Scope { traffic: named, ..Scope::default() }, any);
        }
        Ok(examples)
    }

    fn fate(&self, trial: Trial, example: &Example, last: Option<&Fate>) -> Fate {
        let &Example { source, destination, ref traffic, ref conditions, .. } = example;
        let Trial { verdict, allowances } = trial;
        let allowance = |(id, left, of)| {
            let rule = self.rule_numbered(id)?;
            let unit = why::unit(&rule.limit);
            let (name, limit, action) = (rule.name.clone(), rule.limit.to_string(), rule.action);
            Some(Allowance { name, limit, action, left, of, unit: unit.into() })
        };
        let rules: Vec<_> = allowances.into_iter().filter_map(allowance).collect();

        let refuser = verdict.refuser().and_then(|id| self.rule_numbered(id));
        let (rule, is_drop) = (refuser.map(|rule| rule.name.clone()), refuser.is_some_and(Rule::is_plain_drop));
        // A limit that has room for the packet refuses it only to keep that room for others.
        let size = |own: &Allowance| if own.unit == "bytes" { example.bytes().len() as u64 } else { 1 };
        let has_room = rules.iter().any(|own| Some(&own.name) == rule.as_ref() && own.left >= size(own));
        let over = || {
            let name = quoted(rule.as_deref().unwrap_or_default());
            let attack = refuser.and_then(|rule| rule.attack).map(|id| format!(", which is against attack {id}"));
            let cause = match refuser.and_then(|rule| rule.limit.shed).filter(|_| has_room) {
                _ if is_drop => format!("dropped by rule {name}"),
                Some(ShedMode::Fair) => format!(
                    "shed by rule {name}, which is overloaded and keeps what is left for sources that rank higher"
                ),
                Some(ShedMode::Random) => format!("shed at random by rule {name}, which is overloaded"),
                None => format!("over the limit of rule {name}"),
            };
            cause + &attack.unwrap_or_default()
        };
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
            Reason::Challenged if rule.is_some() => Some(over() + ", and answered with a truncated answer"),
            Reason::LeftToKernel => Some("it is over a limit, and must prove its address by a handshake".into()),
            Reason::Delayed => Some("it is over a limit, and waits its turn".into()),
            Reason::Reply => Some("it is a reply to this host".into()),
            _ if verdict.refuser().is_some() => verdict.refuser().and_then(|id| self.health.refusal(id)),
            Reason::Unmatched => Some("no rule matches it".into()),
            _ => None,
        };
        let spared = (verdict.reason.passes() && verdict.reason != Reason::Allowed).then(|| self.ban_on(source.into()));
        let spared = spared.flatten().map(|ban| format!(" ({ban}; the ban spares this packet)")).unwrap_or_default();
        Fate {
            traffic: Vec::from_iter([traffic.to_string()].into_iter().chain(conditions.summary())).join(" "),
            destination,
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
        let (rule, left) = (quoted(&record.rule), seconds(record.until.since(now)));
        Some(format!("banned: {range}, by rule {rule}, {left} left, {}", record.kind()))
    }
}
