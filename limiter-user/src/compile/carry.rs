//! Carries state from one layout to the next.

use limiter_ebpf::{
    clock::Moment,
    rule::Rule,
    shed::Visitor,
    table::{Gauge, Table, WAYS},
    word::{Line, Word},
};

use super::{Compiled, Layout};
use crate::totals::Totals;

impl Compiled {
    /// Has each rule that `old` lacks count from where its number's counters stand.
    pub fn start_counting(&mut self, old: &Layout, totals: &Totals) {
        for (_, place) in self.layout.rules.iter_mut().filter(|(name, _)| !old.rules.contains_key(*name)) {
            place.baseline = totals.rule(place.id);
        }
    }

    /// Readies the places of the rules that move. `from` and `to` are the old and new arenas, which may be the same.
    pub fn carry(&self, old: &Layout, from: &[Line], to: &[Line], now: Moment) {
        for (name, keeps_state) in &self.moves.rules {
            let place = &self.layout.rules[name];
            if !self.moves.new_arena {
                words(&to[place.lines()]).for_each(|word| word.set(0));
            }
            let Some(before) = old.rules.get(name).filter(|_| *keeps_state) else { continue };
            // The first line is the rule's warmth. Tables of an unchanged shape follow it as they are.
            let whole = if before.tables == place.tables { usize::MAX } else { Line::WORDS as usize };
            let pairs = words(&from[before.lines()]).zip(words(&to[place.lines()]));
            pairs.take(whole).for_each(|(old, new)| new.set(old.get()));
            if before.tables != place.tables {
                let gauges = gauges(&self.rules[place.id as usize], now);
                for ((old, new), gauge) in before.tables().iter().zip(&place.tables()).zip(gauges) {
                    rehash((old, from), (new, to), gauge);
                }
            }
        }
    }
}

fn words(lines: &[Line]) -> impl Iterator<Item = &Word> {
    lines.iter().flat_map(|line| &line.0)
}

fn gauges(rule: &Rule, moment: Moment) -> [Gauge; 3] {
    let (meter, now) = (&rule.meter, moment.on(rule.clock));
    let limit = if meter.window.cell == 0 { meter.bucket.gauge(now) } else { meter.window.gauge(now) };
    [limit, Visitor::gauge(now), rule.strikes.window.gauge(moment.coarse)]
}

/// Moves the live slots into a table of another size, those that owe most first.
fn rehash((old, from): (&Table, &[Line]), (new, to): (&Table, &[Line]), gauge: Gauge) {
    fn word(arena: &[Line], index: u32) -> &Word {
        &arena[(index / Line::WORDS) as usize].0[(index % Line::WORDS) as usize]
    }
    let slots = |line: u32| (0..WAYS).map(move |way| line * Line::WORDS + way * 2);
    let rank = |slot| (gauge.rank(word(from, slot).get(), word(from, slot + 1).get()), slot);
    let mut live: Vec<_> =
        (old.first..old.first + old.sets).flat_map(slots).map(rank).filter(|slot| slot.0 != 0).collect();
    live.sort_unstable_by(|a, b| b.cmp(a));
    for (_, slot) in live {
        let Some(free) = new.adopt(to, word(from, slot).get()) else { continue };
        let side = (0..old.side_words).map(|index| (old.side_of(slot) + index, new.side_of(free) + index));
        for (source, target) in [(slot + 1, free + 1)].into_iter().chain(side) {
            word(to, target).set(word(from, source).get());
        }
    }
}
