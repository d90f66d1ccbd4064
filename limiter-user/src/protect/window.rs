//! The samples of one group that no attack accounts for, and the sums over them.

use std::{
    collections::{HashMap, VecDeque},
    hash::Hash,
};

use super::observation::Observation;

/// A group is judged by its samples from this many ticks.
const TICKS: usize = 4;

#[derive(Debug, Default)]
pub struct Window {
    /// The latest ticks in which the group was above its threshold, each with its length in seconds.
    ticks: VecDeque<(f64, Vec<Observation>)>,
    /// How many such ticks there have been, with no long pause between them.
    pub strikes: u32,
    /// The seconds since the last.
    pub calm_for: f64,
    /// No search runs for this many seconds, as the last found nothing.
    pub rest: f64,
}

impl Window {
    pub fn push(&mut self, seconds: f64, samples: Vec<Observation>) {
        self.ticks.truncate(TICKS - 1);
        self.ticks.push_front((seconds, samples));
        (self.strikes, self.calm_for) = (self.strikes.saturating_add(1), 0.0);
    }

    pub fn traffic(&self) -> Traffic<'_> {
        let samples = self.ticks.iter().flat_map(|(_, samples)| samples).collect();
        Traffic { samples, seconds: self.ticks.iter().map(|(seconds, _)| seconds).sum() }
    }

    pub fn retain(&mut self, keep: impl Fn(&Observation) -> bool) {
        self.ticks.iter_mut().for_each(|(_, samples)| samples.retain(&keep));
    }
}

/// Some samples, and the time in which they were taken.
#[derive(Clone, Debug)]
pub struct Traffic<'a> {
    pub samples: Vec<&'a Observation>,
    pub seconds: f64,
}

/// How much of some traffic has one value.
#[derive(Clone, Copy, Debug)]
pub struct Tally<T> {
    pub value: T,
    pub samples: usize,
    /// In packets a second.
    pub rate: f64,
}

impl<'a> Traffic<'a> {
    pub fn new(samples: impl IntoIterator<Item = &'a Observation>, seconds: f64) -> Self {
        Self { samples: samples.into_iter().collect(), seconds }
    }

    /// Gives its packets a second.
    pub fn rate(&self) -> f64 {
        self.samples.iter().map(|seen| seen.weight).sum::<f64>() / self.seconds
    }

    pub fn filter(&self, keep: impl Fn(&Observation) -> bool) -> Self {
        Self::new(self.samples.iter().copied().filter(|seen| keep(seen)), self.seconds)
    }

    /// Gives each value of a field, the most common first.
    pub fn by<T: Copy + Ord + Hash>(&self, field: impl Fn(&Observation) -> T) -> Vec<Tally<T>> {
        let mut all = HashMap::new();
        for seen in &self.samples {
            let value = field(seen);
            let tally = all.entry(value).or_insert(Tally { value, samples: 0, rate: 0.0 });
            (tally.samples, tally.rate) = (tally.samples + 1, tally.rate + seen.weight / self.seconds);
        }
        let mut all = Vec::from_iter(all.into_values());
        all.sort_unstable_by(|a, b| b.rate.total_cmp(&a.rate).then(a.value.cmp(&b.value)));
        all
    }
}
