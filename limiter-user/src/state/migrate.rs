//! Carries state from one layout to the next.

use std::cmp::Reverse;

use limiter_ebpf::{
    abi::{
        features::Features,
        rule::{CompiledRule, Meter},
    },
    algorithms::fair_share::SourceStats,
    base::{
        time::Moment,
        word::{CacheLine, Word},
    },
    collections::{
        set::EvictionScore,
        table::{Memory, Table},
    },
};

use super::{
    delta::{Copied, MigrationDelta, Pair},
    layout::{Layout, Moves, Placement},
    totals::Totals,
    units::Timed,
};

impl Layout {
    /// Has each rule that `old` lacks count from where its number's counters stand.
    pub fn start_counting(&mut self, old: &Layout, totals: &Totals) {
        for (_, place) in self.rules.iter_mut().filter(|(name, _)| !old.rules.contains_key(*name)) {
            place.baseline = totals.rule(place.id);
        }
    }
}

/// A new layout, with what it takes to get there from the one in force.
pub struct Migration<'a> {
    pub old: &'a Layout,
    pub layout: &'a Layout,
    pub moves: &'a Moves,
    /// The new rules, by number.
    pub rules: &'a [CompiledRule],
}

impl Migration<'_> {
    /// Readies the places of the rules that move. `from` and `to` are the old and new state maps, which may be the
    /// same.
    pub fn run(&self, from: &[CacheLine], to: &[CacheLine], now: Moment) -> MigrationDelta {
        let mut delta = MigrationDelta::default();
        for (name, keeps_state) in &self.moves.rules {
            let place = &self.layout.rules[name];
            if !self.moves.new_map {
                words(&to[place.lines()]).for_each(|word| word.set(0));
            }
            let Some(before) = self.old.rules.get(name).filter(|_| *keeps_state) else { continue };
            let rule = &self.rules[place.id as usize];
            if before.meaning == place.meaning {
                delta.0.extend(copy(rule, (before, from), (place, to), now));
            } else {
                delta.0.extend(convert(rule, (before, from), (place, to), now).into_iter().flatten());
            }
        }
        delta
    }
}

type Located<'a> = (&'a Placement, &'a [CacheLine]);

fn snapshot(table: &Table, memory: &[CacheLine]) -> Vec<Pair> {
    table.slots(memory).map(|slot| [slot.key.get(), slot.state.get()]).collect()
}

/// Copies the state of a rule or a service that has not changed.
fn copy(rule: &CompiledRule, (before, from): Located, (place, to): Located, now: Moment) -> Vec<Copied> {
    let [limit, source_stats, strikes, _] = before.tables();
    let known = [limit, source_stats, strikes].map(|table| snapshot(&table, from));

    // The first line is the rule's warmth. Tables of an unchanged shape follow it as they are.
    let whole = if before.tables == place.tables { usize::MAX } else { CacheLine::WORDS as usize };
    let pairs = words(&from[before.lines()]).zip(words(&to[place.lines()]));
    pairs.take(whole).for_each(|(old, new)| new.set(old.get()));
    let [meter, counter] = Timed::of(rule);
    let scores = [meter.score(now), SourceStats::score(now.on(rule.clock())), counter.score(now)];
    for (((old, known), new), score) in before.tables().iter().zip(&known).zip(&place.tables()).zip(scores) {
        if before.tables == place.tables {
            // Packets may have changed a slot since it was read, and the delta is counted from that reading.
            new.slots(to)
                .flat_map(|slot| [slot.key, slot.state])
                .zip(known.as_flattened())
                .for_each(|(word, &value)| word.set(value));
        } else {
            rehash((old, from), known, (new, to), score, old.side_words);
        }
    }

    if rule.features.contains(Features::SERVICE) {
        rule.service.bulkhead.recount(to);
        return Vec::new();
    }
    let [of_limit, _, of_strikes] = known;
    let copied =
        |new: Timed, table, known| Copied { old: Timed { meter: Meter { table, ..new.meter }, ..new }, known, new };
    vec![copied(meter, limit, of_limit), copied(counter, strikes, of_strikes)]
}

/// Brings what each key has used, and its strikes, to a changed rule. Only a looser limit starts everyone afresh.
fn convert(rule: &CompiledRule, (before, from): Located, (place, to): Located, now: Moment) -> Option<Vec<Copied>> {
    let ([limit, source_stats, strikes, _], units) = (before.tables(), before.units.as_ref()?);
    let old = units.meters([limit, strikes])?;
    if old[0].clock == rule.clock() {
        // The warmth, the share of a fleet's total, and what is known of each source.
        words(&from[before.lines()]).zip(&to[place.first as usize].0).for_each(|(old, new)| new.set(old.get()));
        if rule.shed.source_stats.sets != 0 {
            let score = SourceStats::score(now.on(rule.clock()));
            rehash((&source_stats, from), &snapshot(&source_stats, from), (&rule.shed.source_stats, to), score, 0);
        }
    }
    let kept = old.into_iter().zip(Timed::of(rule)).skip(place.units.as_ref()?.is_looser_than(units).into());
    let copied = kept.filter(|(_, new)| new.meter.table.sets != 0).map(|(old, new)| {
        let mut known = snapshot(&old.meter.table, from);
        if old.reads_like(&new) {
            rehash((&old.meter.table, from), &known, (&new.meter.table, to), new.score(now), old.meter.window.ring);
        } else {
            known.fill([0; 2]);
        }
        Copied { old, known, new }
    });
    Some(copied.collect())
}

fn words(lines: &[CacheLine]) -> impl Iterator<Item = &Word> {
    lines.iter().flat_map(|line| &line.0)
}

/// Moves the live slots into a table of another size, those that owe most first, with this many side words.
fn rehash(
    (old, from): (&Table, &[CacheLine]),
    known: &[Pair],
    (new, to): (&Table, &[CacheLine]),
    score: EvictionScore,
    side_words: u32,
) {
    let ranked = old.slots(from).zip(known).map(|(slot, &[key, state])| (score.rank(key, state), slot, key, state));
    let mut live: Vec<_> = ranked.filter(|&(rank, ..)| rank != 0).collect();
    live.sort_unstable_by_key(|&(rank, ..)| Reverse(rank));
    for (_, slot, key, state) in live {
        let Some(free) = new.rehash(to, key) else { continue };
        free.state.set(state);
        let sides =
            (0..side_words).filter_map(|at| to.word(new.side_of(&free) + at).zip(from.word(old.side_of(&slot) + at)));
        sides.for_each(|(new, old)| new.set(old.get()));
    }
}
