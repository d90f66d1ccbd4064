//! Takes the samples of each tick, learns from those that are calm, and starts, refines and ends attacks.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, SystemTime},
};

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::{
    attack::{Attack, Purpose},
    baseline::{Baseline, Usual},
    diagnosis::{Case, Finding},
    group::Group,
    host::Host,
    observation::{BUDGET_BITS, Observation},
    report::AttackReport,
    response::RuleKeys,
    search::CROWD,
    signature::Signature,
    window::{Traffic, Window},
};

pub const TICK: Duration = Duration::from_millis(250);
/// With no `threshold`, an attack has at least this many packets a second, and as many as are usual for its group.
const LEAST_THRESHOLD: f64 = 2000.0;
/// A group must be above its threshold in this many ticks, with no more than this many seconds between two.
const STRIKES: u32 = 3;
const BETWEEN_PULSES: f64 = 10.0;
/// A pulse that ends sooner is judged then, if it was this many times the threshold. Its rule is there for the next.
const STRONG_PULSE: f64 = 4.0;
/// A rule stays for this many seconds after its attack. That doubles for one that comes back within the longest.
const HOLD: f64 = 20.0;
const LONGEST_HOLD: f64 = 640.0;
const MAX_ATTACKS: usize = 8;
pub const REMEMBERED: usize = 100;

#[derive(Clone, Debug)]
pub enum Change {
    Started(AttackReport),
    Ended(AttackReport),
}

/// What is serialised outlasts a restart.
#[derive(Debug, Serialize, Deserialize)]
pub struct Finder {
    baseline: Baseline,
    attacks: Vec<Attack>,
    /// The attacks that have ended, the latest first.
    history: VecDeque<AttackReport>,
    last_id: u32,
    #[serde(skip)]
    pub purpose: Purpose,
    /// In packets a second.
    #[serde(skip)]
    pub threshold: Option<f64>,
    /// The signatures that other hosts have found. Traffic that one matches is judged at once.
    #[serde(skip)]
    pub candidates: Vec<Signature>,
    #[serde(skip)]
    windows: BTreeMap<Group, Window>,
    /// For each group whose attack has lately ended, its hold and the seconds since.
    #[serde(skip)]
    returning: BTreeMap<Group, (f64, f64)>,
    #[serde(skip, default = "random")]
    random: Rng,
}

fn random() -> Rng {
    Rng::with_seed(0)
}

impl Default for Finder {
    fn default() -> Self {
        let (baseline, attacks, history, purpose, candidates, windows, returning) = Default::default();
        Self {
            baseline,
            attacks,
            history,
            last_id: 0,
            purpose,
            threshold: None,
            candidates,
            windows,
            returning,
            random: random(),
        }
    }
}

/// One tick's inputs, besides its samples.
#[derive(Clone, Copy)]
struct Tick<'a> {
    seconds: f64,
    host: &'a Host,
    now: SystemTime,
}

impl Finder {
    pub fn attacks(&self) -> &[Attack] {
        &self.attacks
    }

    /// Gives the attacks that are active and then those that have ended, the latest first.
    pub fn reports(&self, host: &Host) -> impl Iterator<Item = AttackReport> {
        self.attacks.iter().rev().map(|attack| attack.report(host, None)).chain(self.history.iter().cloned())
    }

    /// Gives the number of attacks that there have ever been.
    pub fn count(&self) -> u32 {
        self.last_id
    }

    /// Says whether it goes by the facts about the host just now, which should then be fresh.
    pub fn is_alert(&self) -> bool {
        !self.attacks.is_empty() || self.windows.values().any(|window| window.calm_for == 0.0)
    }

    /// Gives the rules that should be in force, each with the number of its attack.
    pub fn rules(&self, host: &Host) -> Vec<(u32, RuleKeys)> {
        let applied = self.attacks.iter().filter(|attack| attack.is_applied());
        applied.map(|attack| (attack.id, attack.rule(host))).collect()
    }

    /// Leaves an attack without its rule until it ends.
    pub fn withdraw(&mut self, id: u32, why: String) {
        if let Some(attack) = self.attacks.iter_mut().find(|attack| attack.id == id) {
            attack.unapplied = Some(why);
        }
    }

    /// Gives the number of the attack that a packet is part of.
    pub fn attack_of(&self, seen: &Observation, host: &Host) -> Option<u32> {
        let group = Group::of(seen, host);
        let matching = || {
            self.attacks.iter().find(|attack| Some(attack.signature.group) == group && attack.signature.matches(seen))
        };
        seen.stopped_by.or_else(|| matching().map(|attack| attack.id))
    }

    /// Takes the samples of the time that has elapsed up to `now`.
    pub fn tick(
        &mut self,
        mut samples: Vec<Observation>,
        elapsed: Duration,
        host: &Host,
        now: SystemTime,
    ) -> Vec<Change> {
        let tick = Tick { seconds: elapsed.max(TICK / 4).as_secs_f64(), host, now };
        // There are more while `top` runs.
        let thinning = samples.len() >> (BUDGET_BITS + 2);
        if thinning > 1 {
            samples.retain(|_| self.random.usize(..thinning) == 0);
            samples.iter_mut().for_each(|seen| seen.weight *= thinning as f64);
        }
        let mut of_attacks = BTreeMap::<_, Vec<_>>::new();
        let mut groups = BTreeMap::from_iter(self.baseline.groups().map(|(group, _)| (group, Vec::new())));
        for seen in samples {
            match (self.attack_of(&seen, host), Group::of(&seen, host)) {
                (Some(id), _) => of_attacks.entry(id).or_default().push(seen),
                (None, Some(group)) => groups.entry(group).or_default().push(seen),
                (None, None) => {}
            }
        }
        for attack in &mut self.attacks {
            attack.follow(&Traffic::new(of_attacks.get(&attack.id).into_iter().flatten(), tick.seconds));
            if let Group::Service(port) = attack.signature.group {
                attack.adjust_share(host.overflow.get(&port).copied().unwrap_or(0.0), attack.floor);
            }
        }
        self.returning.retain(|_, (_, since)| std::mem::replace(since, *since + tick.seconds) < LONGEST_HOLD);
        for window in self.windows.values_mut() {
            (window.calm_for, window.rest) = (window.calm_for + tick.seconds, window.rest - tick.seconds);
        }
        self.windows.retain(|_, window| window.calm_for <= BETWEEN_PULSES);

        let mut changes = self.end(|attack| attack.time_left() == 0.0 || attack.is_moot(host), host, now);
        for (group, samples) in groups {
            self.judge(group, samples, tick, &mut changes);
        }
        changes
    }

    /// Ends the attacks that `is_over` picks.
    pub fn end(&mut self, is_over: impl Fn(&Attack) -> bool, host: &Host, now: SystemTime) -> Vec<Change> {
        let mut changes = Vec::new();
        for attack in self.attacks.extract_if(.., |attack| is_over(attack)) {
            let last_seen =
                now.checked_sub(Duration::from_secs_f64(attack.quiet_for)).unwrap_or(now).max(attack.started);
            self.returning.insert(attack.signature.group, (attack.hold, 0.0));
            self.history.truncate(REMEMBERED - 1);
            self.history.push_front(attack.report(host, Some(last_seen)));
            changes.push(Change::Ended(self.history[0].clone()));
        }
        changes
    }

    fn usual(&self, group: Group) -> Option<&Usual> {
        self.baseline.of(group).filter(|usual| usual.is_credible())
    }

    /// Gives the packets a second by which a group must exceed its usual rate. What gets past a rule needs less.
    fn threshold(&self, group: Group, usual: f64) -> f64 {
        let active = self.attacks.iter().filter(|attack| attack.signature.group == group);
        let whole = self.threshold.unwrap_or(LEAST_THRESHOLD.max(usual));
        active.map(|attack| (0.004 * attack.size.peak_rate).max(usual).max(100.0)).fold(whole, f64::min)
    }

    fn judge(&mut self, group: Group, mut samples: Vec<Observation>, tick: Tick, changes: &mut Vec<Change>) {
        let counts = |seen: &Observation| group != Group::Syns || seen.is_syn;
        let rate = Traffic::new(samples.iter().filter(|seen| counts(seen)), tick.seconds).rate();
        let (is_known, is_unsolicited) = (self.usual(group).is_some(), group.is_unsolicited(tick.host));
        let usual = self.usual(group).filter(|_| !is_unsolicited).map_or(0.0, Usual::rate);
        let threshold = self.threshold(group, usual);
        let is_excess = rate - usual >= threshold;
        if is_excess {
            self.windows.entry(group).or_default().push(tick.seconds, samples.clone());
            changes.extend(self.investigate(group, threshold, tick));
        } else if let Some(window) = self.windows.get_mut(&group)
            && window.strikes < STRIKES
            && window.traffic().rate() - usual >= STRONG_PULSE * threshold
        {
            window.strikes = STRIKES;
            changes.extend(self.investigate(group, threshold, tick));
        }

        let overflows = matches!(group, Group::Service(port) if tick.host.overflow.contains_key(&port));
        // A service that is busy at the first start is learned as it is.
        let is_new_service = !is_known && !is_unsolicited && !overflows && self.purpose != Purpose::Advise;
        // The tick in which a pulse ends may be under the threshold, and still be mostly of the pulse.
        let is_suspect = self.windows.get(&group).is_some_and(|window| window.calm_for <= tick.seconds);
        if self.attacks.iter().any(|attack| attack.signature.group == group) || is_suspect && !is_new_service {
            self.baseline.distrust(group);
            if is_excess && !overflows && rate <= CROWD * usual {
                self.baseline.stretch(group, tick.seconds, rate);
            }
        } else if !matches!(group, Group::StraySegments | Group::StrayIcmp | Group::ClosedPorts(_)) {
            samples.retain(|seen| counts(seen) && (group != Group::Reflection || !seen.fields.is_new));
            if !samples.is_empty() || self.baseline.of(group).is_some() {
                self.baseline.learn(group, tick.seconds, samples, is_excess, &mut self.random);
            }
        }
    }

    /// Starts or refines an attack, if a group's window shows one.
    fn investigate(&mut self, group: Group, threshold: f64, tick: Tick) -> Vec<Change> {
        let Some(mut window) = self.windows.remove(&group) else { return Vec::new() };
        // The facts about the host may have changed since some of them came.
        window.retain(|seen| Group::of(seen, tick.host) == Some(group));
        let (traffic, is_advice) = (window.traffic(), self.purpose == Purpose::Advise);
        let is_expected = |known: &Signature| {
            known.group == group && traffic.filter(|seen| known.matches(seen)).rate() > traffic.rate() / 2.0
        };
        let is_due = window.strikes >= STRIKES || window.strikes > 1 && self.candidates.iter().any(is_expected);
        let case =
            Case { group, traffic, usual: self.usual(group), host: tick.host, least: threshold / 2.0, is_advice };
        let finding = (is_due && window.rest <= 0.0).then(|| case.diagnose().ok_or(()));

        let mut changes = Vec::new();
        match finding {
            None => {}
            Some(Err(())) => window.rest = if window.strikes > 4 * STRIKES { 1.0 } else { 0.0 },
            Some(Ok(finding)) => {
                let widened = self.attacks.iter().enumerate().find_map(|(index, attack)| {
                    let is_alike = attack.signature.group == group && attack.response.is_like(finding.response);
                    let merged = (is_alike && (attack.quiet_for < 2.0 || group.is_unsolicited(tick.host)))
                        .then(|| attack.signature.merged(&finding.signature));
                    merged.filter(|merged| case.allows(merged, finding.response)).map(|merged| (index, merged))
                });
                let signature = finding.signature.clone();
                match widened {
                    Some((index, merged)) => {
                        (self.attacks[index].signature, self.attacks[index].quiet_for) = (merged, 0.0)
                    }
                    None => changes = self.start(finding, &window.traffic(), threshold, tick),
                }
                window.retain(|seen| !signature.matches(seen));
            }
        }
        self.windows.insert(group, window);
        changes
    }

    fn start(
        &mut self,
        finding: Finding,
        traffic: &Traffic,
        threshold: f64,
        Tick { host, now, .. }: Tick,
    ) -> Vec<Change> {
        let Finding { signature, response, innocent } = finding;
        let mut changes = Vec::new();
        let traffic = traffic.filter(|seen| signature.matches(seen));
        if self.attacks.len() >= MAX_ATTACKS {
            let weakest = self
                .attacks
                .iter()
                .min_by(|a, b| a.size.rate.total_cmp(&b.size.rate).then(b.quiet_for.total_cmp(&a.quiet_for)));
            let Some(id) = weakest.filter(|attack| attack.size.rate < traffic.rate() / 2.0).map(|attack| attack.id)
            else {
                return changes;
            };
            changes = self.end(|attack| attack.id == id, host, now);
        }
        self.last_id += 1;
        let mut attack = Attack {
            id: self.last_id,
            purpose: self.purpose,
            started: now.checked_sub(Duration::from_secs_f64(traffic.seconds)).unwrap_or(now),
            floor: threshold / 4.0 + 2.0 * innocent,
            hold: self.returning.get(&signature.group).map_or(HOLD, |(hold, _)| LONGEST_HOLD.min(2.0 * hold)),
            quiet_for: 0.0,
            steady_for: 0.0,
            unapplied: (self.purpose != Purpose::Enforce).then(|| "not stopped".into()),
            size: Default::default(),
            signature,
            response,
        };
        attack.size.add(&traffic);
        changes.push(Change::Started(attack.report(host, None)));
        self.attacks.push(attack);
        changes
    }
}
