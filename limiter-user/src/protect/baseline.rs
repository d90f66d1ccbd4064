//! What is usual for each group: its rate, and a sample of its packets that is spread evenly over the last day.

use std::collections::{BTreeMap, VecDeque};

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::{
    group::Group,
    observation::{Fields, Observation},
    window::Traffic,
};
use crate::types::units::DAY;

/// With this many packets of new flows, and as many of established ones, a kind that is one in a hundred is missed
/// once in 170 times. They take 64 KiB for each group.
const KEPT: usize = 512;
const MAX_GROUPS: usize = 64;
/// Fewer packets than this say nothing about a group.
const CREDIBLE: usize = 8;
/// A tick is learned only after this many more have been calm, so that the start of an attack is not.
const DELAY: usize = 8;
/// The seconds in which the recent rate follows the traffic, and in which the usual rate rises to it.
const RECENT: f64 = 5.0;
const RISING: f64 = 300.0;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Usual {
    /// The seconds that it has been learned for.
    pub age: f64,
    /// Packets a second. The first falls only over a day, and so stays near the daily peak.
    rate: f64,
    recent_rate: f64,
    /// The rate of its heaviest source.
    pub heaviest: f64,
    /// The packets of established flows, and those of new ones.
    pub packets: [Vec<Fields>; 2],
    /// It was already busy when it was first seen, so what it has learned may be an attack.
    is_provisional: bool,
    #[serde(skip)]
    pending: VecDeque<(f64, Vec<Observation>)>,
}

impl Usual {
    pub fn rate(&self) -> f64 {
        self.rate.max(self.recent_rate)
    }

    pub fn is_credible(&self) -> bool {
        self.all().count() >= CREDIBLE
    }

    pub fn all(&self) -> impl Iterator<Item = &Fields> {
        self.packets.iter().flatten()
    }

    fn learn(&mut self, seconds: f64, samples: &[Observation], random: &mut Rng) {
        let traffic = Traffic::new(samples, seconds);
        self.age += seconds;
        let step = |span: f64| (seconds / span.min(self.age)).min(1.0);
        self.recent_rate += (traffic.rate() - self.recent_rate) * step(RECENT);
        let span = if self.recent_rate > self.rate { RISING } else { DAY.as_secs_f64() };
        self.rate += (self.recent_rate - self.rate) * step(span);
        let heaviest = traffic.by(|seen| seen.fields.host()).first().map_or(0.0, |tally| tally.rate);
        self.heaviest += (heaviest - self.heaviest) * step(if heaviest > self.heaviest { RECENT } else { RISING });

        // Each second has the same weight, however many packets it has, so no quick flood can push the others out.
        let due = KEPT as f64 * step(DAY.as_secs_f64());
        for (kept, is_new) in self.packets.iter_mut().zip([false, true]) {
            let mut fresh = traffic.filter(|seen| seen.fields.is_new == is_new && !seen.follows).samples;
            random.shuffle(&mut fresh);
            let mut fresh = fresh.into_iter().map(|seen| seen.fields);
            kept.extend(fresh.by_ref().take(KEPT.saturating_sub(kept.len())));
            fresh.take((due + random.f64()) as usize).for_each(|fields| kept[random.usize(..KEPT)] = fields);
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Vec<(Group, Usual)>", into = "Vec<(Group, Usual)>")]
pub struct Baseline(BTreeMap<Group, Usual>);

impl From<Vec<(Group, Usual)>> for Baseline {
    fn from(groups: Vec<(Group, Usual)>) -> Self {
        Self(groups.into_iter().take(MAX_GROUPS).collect())
    }
}

impl From<Baseline> for Vec<(Group, Usual)> {
    fn from(baseline: Baseline) -> Self {
        baseline.0.into_iter().collect()
    }
}

impl Baseline {
    pub fn of(&self, group: Group) -> Option<&Usual> {
        self.0.get(&group)
    }

    pub fn groups(&self) -> impl Iterator<Item = (Group, &Usual)> {
        self.0.iter().map(|(&group, usual)| (group, usual))
    }

    /// Takes in a tick of a group. `is_busy` says that it would be a flood if nothing were usual.
    pub fn learn(&mut self, group: Group, seconds: f64, samples: Vec<Observation>, is_busy: bool, random: &mut Rng) {
        if !self.0.contains_key(&group) && !self.make_room() {
            return;
        }
        let usual = self.0.entry(group).or_default();
        usual.pending.push_back((seconds, samples));
        usual.is_provisional = usual.age < 12.0 * RISING && (usual.is_provisional || is_busy && !usual.is_credible());
        if usual.pending.len() > DELAY
            && let Some((seconds, samples)) = usual.pending.pop_front()
        {
            usual.learn(seconds, &samples, random);
        }
        // What it first saw has stopped, and so was an attack.
        if usual.is_provisional && usual.recent_rate < usual.rate / 8.0 && !is_busy {
            self.0.remove(&group);
        }
    }

    /// Forgets the ticks that a group has not yet learned.
    pub fn distrust(&mut self, group: Group) {
        self.0.get_mut(&group).into_iter().for_each(|usual| usual.pending.clear());
    }

    /// Lets a group's rate, but not its packets, follow a crowd that stays.
    pub fn stretch(&mut self, group: Group, seconds: f64, rate: f64) {
        self.0
            .get_mut(&group)
            .into_iter()
            .for_each(|usual| usual.rate += (rate - usual.rate) * seconds / (4.0 * RISING));
    }

    /// Only a group that is all but idle gives way, so a scan of ports displaces no service.
    fn make_room(&mut self) -> bool {
        if self.0.len() >= MAX_GROUPS {
            let idle =
                self.groups().find(|(_, usual)| usual.age > RECENT && (!usual.is_credible() || usual.rate() < 0.01));
            idle.map(|(group, _)| group).and_then(|group| self.0.remove(&group));
        }
        self.0.len() < MAX_GROUPS
    }
}
