//! Every algorithm, unit and key against a model that keeps a plain log of what it admitted.

use std::collections::{HashMap, HashSet};

use limiter::{
    config::{Algorithm, Config, Rule, RuleAction},
    types::{addresses::AddressRange, units::Unit},
};

use super::{
    matching::matches,
    random::{self, Arrival},
    rig::{Rig, ms, rules},
};

type Key = (Option<AddressRange>, Option<std::net::IpAddr>, [u16; 2]);

struct Model {
    rule: Rule,
    /// The millisecond and amount of each packet that was admitted.
    logs: HashMap<Key, Vec<(u64, u64)>>,
    /// A shared limit that has once been full may shed.
    was_full: HashSet<Key>,
    passed: u64,
}

impl Model {
    fn key(&self, config: &Config, arrival: &Arrival) -> Option<Key> {
        let limit = &self.rule.limit;
        let source = AddressRange::from(arrival.source);
        let source = AddressRange::prefix(source.family, source.first, limit.prefixes[source.family.index()]);
        let per = limit.per;
        matches(config, &self.rule, arrival).then(|| {
            (
                (per.source || per.subnet).then_some(source),
                per.destination.then_some(arrival.destination),
                [
                    arrival.port.filter(|_| per.port),
                    arrival.port.filter(|_| per.source_port).map(|_| arrival.source_port),
                ]
                .map(|port| port.unwrap_or(0)),
            )
        })
    }

    fn amount(&self, arrival: &Arrival) -> u64 {
        if self.rule.limit.rate.unit == Unit::Bytes { arrival.packet.ip_len() as u64 } else { 1 }
    }

    fn fits(&self, key: &Key, now: u64, amount: u64) -> bool {
        let log = self.logs.get(key).map_or(&[][..], Vec::as_slice);
        let (count, period) = (self.rule.limit.rate.count, self.rule.limit.rate.period.as_millis() as u64);
        match self.rule.limit.algorithm {
            // Tokens are counted in parts of `period`, so that nothing is rounded.
            Algorithm::TokenBucket { burst } | Algorithm::LeakyBucket { burst } => {
                let (mut missing, mut then) = (0u64, 0);
                for &(time, amount) in log.iter().chain([&(now, amount)]) {
                    (missing, then) = (missing.saturating_sub((time - then) * count) + amount * period, time);
                }
                missing <= burst * period
            }
            Algorithm::SlidingWindow { cells } => {
                let cell = |time: u64| time * u64::from(cells) / period;
                let recent = log.iter().filter(|(time, _)| cell(*time) + u64::from(cells) >= cell(now));
                recent.map(|(_, amount)| amount).sum::<u64>() + amount <= count
            }
            Algorithm::FixedWindow => {
                let (mut used, mut end) = (0, 0);
                for &(time, amount) in log.iter().chain([&(now, amount)]) {
                    (used, end) = if time >= end { (amount, time + period) } else { (used + amount, end) };
                }
                used <= count
            }
        }
    }
}

#[test]
fn random_rules_and_traffic_agree_with_the_model() {
    let mut rig = Rig::new(&[]);
    let (mut refused, mut shed) = (0, 0);
    for seed in 0..crate::SEEDS {
        let mut random = fastrand::Rng::with_seed(seed);
        let keys: Vec<_> = (0..random.u32(1..6)).map(|_| random::valid(&mut random, random::rule)).collect();
        let text =
            rules(&keys.iter().map(String::as_str).collect::<Vec<_>>()).replace("name = '", &format!("name = '{seed}"));
        let text = format!("{}{text}", random::LISTS);
        rig.change(&text);
        let model = |rule| Model { rule, logs: HashMap::new(), was_full: HashSet::new(), passed: 0 };
        let mut models: Vec<_> = Config::parse(&text).unwrap().rules.into_iter().map(model).collect();
        let before = rig.status();
        let (mut now, mut dropped) = (seed * 300_000, (0, 0));
        for step in 0..600 {
            // Whole cells of a fixed window, which knows its start to a thousandth of its length.
            now += 3 * if random.u32(..40) == 0 { random.u64(..1500) } else { random.u64(..4) };
            let arrival = random::arrival(&mut random);
            let passed = arrival.fits(rig.at(ms(now)));
            let (mut fits_all, mut may_shed) = (true, false);
            for model in &mut models {
                let Some(key) = model.key(&rig.config, &arrival) else { continue };
                let amount = model.amount(&arrival);
                let fits = model.fits(&key, now, amount);
                if !fits && model.rule.limit.shed.is_some() {
                    model.was_full.insert(key);
                }
                let enforces = model.rule.action != RuleAction::Observe;
                fits_all &= fits || !enforces;
                may_shed |= enforces && model.was_full.contains(&key);
                if passed && fits {
                    model.logs.entry(key).or_default().push((now, amount));
                    model.passed += 1;
                }
            }
            assert!(passed == fits_all || !passed && may_shed, "seed {seed}, step {step}: {arrival:?} under\n{text}");
            if !passed {
                dropped = (dropped.0 + 1, dropped.1 + arrival.packet.ip_len() as u64);
                shed += u64::from(fits_all);
            }
        }
        let status = rig.status();
        let orphans = status.reasons["orphan_fragment"].since(before.reasons["orphan_fragment"]);
        let counted = status.dropped.since(before.dropped).since(orphans);
        assert_eq!((counted.packets, counted.bytes), dropped, "seed {seed}");
        assert_eq!(status.passed.since(before.passed).packets + orphans.packets, 600 - dropped.0, "seed {seed}");
        let enforcing = status.rules.iter().filter(|rule| rule.action != RuleAction::Observe);
        assert_eq!(enforcing.map(|rule| rule.limited.packets).sum::<u64>(), dropped.0, "seed {seed}");
        for (model, rule) in models.iter().zip(&status.rules) {
            // What a dry run sheds, it counts as excess, and the model cannot tell which packets those are.
            let unknown = rule.action == RuleAction::Observe && !model.was_full.is_empty();
            assert!(unknown || rule.passed.packets == model.passed, "seed {seed}: {} under\n{text}", rule.name);
        }
        refused += dropped.0;
    }
    assert!(refused > 30 * crate::SEEDS && shed < refused / 3, "{refused} refused, of which {shed} shed");
}
