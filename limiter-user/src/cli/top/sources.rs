//! Turns the daemon's samples into a list of the heaviest sources.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::Instant,
};

use limiter_ebpf::{
    abi::verdict::Reason,
    net::{address::Address, packet::Selector},
};
use serde::Serialize;

use super::breakdown::{Breakdown, CREDIBLE, LISTED, traffic};
use crate::{
    api::protocol::{Batch, samples},
    sim::heavy::{Heavy, Source},
    types::addresses::AddressRange,
};

/// Rates are taken over this many turns, which are a second each on the screen.
const TURNS: usize = 5;

#[derive(Clone, Debug, Serialize)]
pub struct SourceRow {
    pub address: AddressRange,
    /// Packets since the view began.
    pub passed: u64,
    pub dropped: u64,
    pub passed_per_second: u64,
    pub dropped_per_second: u64,
    /// The numbers come from a sample. Nineteen times in twenty, `passed + dropped` is within `margin` of the truth.
    pub estimated: bool,
    pub margin: u64,
    /// The protocol and port of its last packet.
    pub traffic: String,
    /// The rule or service, or else the reason, of its last drop.
    pub dropped_by: Option<String>,
}

#[derive(Default)]
struct Detail {
    samples: u64,
    variance: u64,
    selector: u32,
    dropped_by: Option<Arc<str>>,
}

pub struct SourceTable {
    all: Heavy<Detail>,
    /// The recent intervals, each with the time at which it began. The last is being filled.
    turns: VecDeque<(Instant, Heavy<()>)>,
    /// Samples were lost on the way here.
    lossy: bool,
}

impl SourceTable {
    pub fn new() -> Self {
        Self { all: Heavy::default(), turns: [(Instant::now(), Heavy::default())].into(), lossy: false }
    }

    pub fn add(&mut self, batch: &Batch, records: &[u8], breakdown: &mut Breakdown) {
        self.lossy |= batch.gap;
        let Some((_, turn)) = self.turns.back_mut() else { return };
        // Neighbours mostly share their cause, and so its text.
        let mut cause = (None, Arc::<str>::from(""));
        for (sample, _) in samples(records) {
            self.lossy |= sample.missed != 0;
            let Some(reason) = sample.reason() else { continue };
            if matches!(reason, Reason::NotIp | Reason::Malformed | Reason::TooDeep)
                && sample.packet.source == Address::default()
            {
                continue;
            }
            breakdown.add(&sample);
            let (source, weight) = (Source::new(sample.packet.family, sample.packet.source), u64::from(sample.weight));
            turn.count(source, !reason.passes(), weight);
            let detail = self.all.count(source, !reason.passes(), weight);
            detail.samples += 1;
            detail.variance += weight * weight.saturating_sub(1);
            detail.selector = sample.packet.selector.0;
            if !reason.passes() {
                if cause.0.replace((reason, sample.rule)) != cause.0 {
                    cause.1 = batch.refuser(&sample).unwrap_or(reason.name()).into();
                }
                detail.dropped_by = Some(cause.1.clone());
            }
        }
    }

    /// Ends a turn, and lists the sources that are heaviest now, and after them those that were. Also gives the
    /// packets a second of all the rest.
    pub fn turn(&mut self) -> (Vec<SourceRow>, u64) {
        let seconds = self.turns.front().map_or(1.0, |(began, _)| began.elapsed().as_secs_f64());
        let mut candidates = BTreeSet::new();
        for (_, turn) in &self.turns {
            let tops = [turn.top(LISTED, |tally| tally.packets()), turn.top(LISTED, |tally| tally.dropped)];
            candidates.extend(tops.into_iter().flatten().map(|(source, _)| source));
        }
        candidates.extend(self.all.top(LISTED, |tally| tally.packets()).into_iter().map(|(source, _)| source));

        let row = |source| {
            let tally =
                self.all.get(source).filter(|tally| tally.more.variance == 0 || tally.more.samples >= CREDIBLE)?;
            let recent = self.turns.iter().filter_map(|(_, turn)| turn.get(source));
            let recent = recent.fold([0; 2], |[passed, dropped], turn| [passed + turn.passed, dropped + turn.dropped]);
            let [passed_per_second, dropped_per_second] = recent.map(|count| (count as f64 / seconds).ceil() as u64);
            let margin = 2 * tally.more.variance.isqrt() + tally.slack;
            Some(SourceRow {
                address: source.range(),
                passed: tally.passed,
                dropped: tally.dropped,
                passed_per_second,
                dropped_per_second,
                estimated: margin > 0 || self.lossy,
                margin,
                traffic: traffic(Selector(tally.more.selector)),
                dropped_by: tally.more.dropped_by.as_deref().map(Into::into),
            })
        };
        let mut rows: Vec<_> = candidates.into_iter().filter_map(row).collect();
        rows.sort_by_key(|row| {
            std::cmp::Reverse((row.passed_per_second + row.dropped_per_second, row.passed + row.dropped))
        });
        // Past the heaviest, only those that lose packets are of interest.
        let mut place = 0..;
        rows.retain(|row| place.next().is_some_and(|place| place < LISTED) || row.dropped_per_second > 0);
        rows.truncate(2 * LISTED);
        let all = self.turns.iter().map(|(_, turn)| turn.packets()).sum::<u64>() as f64 / seconds;
        let listed = rows.iter().map(|row| row.passed_per_second + row.dropped_per_second).sum();

        if self.turns.len() == TURNS {
            self.turns.pop_front();
        }
        self.turns.push_back((Instant::now(), Heavy::default()));
        (rows, (all as u64).saturating_sub(listed))
    }
}
