//! Carries state from one layout to the next.

use limiter_ebpf::{
    clock::{Clock, Moment},
    shed::Visitor,
    table::{Gauge, Table},
    word::{Line, Word},
};

use super::{
    Compiled, Layout,
    lag::{Copied, Lag, Pair, gauge, slots},
};
use crate::totals::Totals;

impl Compiled {
    /// Has each rule that `old` lacks count from where its number's counters stand.
    pub fn start_counting(&mut self, old: &Layout, totals: &Totals) {
        for (_, place) in self.layout.rules.iter_mut().filter(|(name, _)| !old.rules.contains_key(*name)) {
            place.baseline = totals.rule(place.id);
        }
    }

    /// Readies the places of the rules that move. `from` and `to` are the old and new arenas, which may be the same.
    pub fn carry(&self, old: &Layout, from: &[Line], to: &[Line], now: Moment) -> Lag {
        let mut lag = Lag::default();
        for (name, keeps_state) in &self.moves.rules {
            let place = &self.layout.rules[name];
            if !self.moves.new_arena {
                words(&to[place.lines()]).for_each(|word| word.set(0));
            }
            let Some(before) = old.rules.get(name).filter(|_| *keeps_state) else { continue };
            let (rule, tables) = (&self.rules[place.id as usize], before.tables());
            let known =
                tables.map(|table| Vec::from_iter(slots(&table, from).map(|slot| slot.each_ref().map(Word::get))));

            // The first line is the rule's warmth. Tables of an unchanged shape follow it as they are.
            let whole = if before.tables == place.tables { usize::MAX } else { Line::WORDS as usize };
            let pairs = words(&from[before.lines()]).zip(words(&to[place.lines()]));
            pairs.take(whole).for_each(|(old, new)| new.set(old.get()));
            let own = now.on(rule.clock);
            let gauges = [gauge(&rule.meter, own), Visitor::gauge(own), gauge(&rule.strikes, now.coarse)];
            for (((old, known), new), gauge) in tables.iter().zip(&known).zip(&place.tables()).zip(gauges) {
                if before.tables == place.tables {
                    // Packets may have changed a slot since it was read, and the lag is counted from that reading.
                    slots(new, to).flatten().zip(known.as_flattened()).for_each(|(word, &value)| word.set(value));
                } else {
                    rehash((old, from), known, (new, to), gauge);
                }
            }

            if rule.service.covers != 0 {
                recount(&rule.service.bulkhead.table, to);
                continue;
            }
            let meters = [Some((rule.meter, rule.clock)), None, Some((rule.strikes, Clock::COARSE))];
            let copied = tables.into_iter().zip(known).zip(meters);
            lag.0.extend(
                copied.filter_map(|((old, known), meter)| meter.map(|(new, clock)| Copied { old, known, new, clock })),
            );
        }
        lag
    }
}

fn words(lines: &[Line]) -> impl Iterator<Item = &Word> {
    lines.iter().flat_map(|line| &line.0)
}

/// Makes a service's count agree with its places, since connections came and went while they were copied. A tag of 1
/// is that of a place which was being filled.
fn recount(table: &Table, arena: &[Line]) {
    let tags = || slots(table, arena).map(|[tag, _]| tag);
    tags().for_each(|tag| _ = tag.replace(1, 0));
    arena[table.first as usize - 1].0[0].set(tags().filter(|tag| tag.get() != 0).count() as u64);
}

/// Moves the live slots into a table of another size, those that owe most first.
fn rehash((old, from): (&Table, &[Line]), known: &[Pair], (new, to): (&Table, &[Line]), gauge: Gauge) {
    fn word(arena: &[Line], index: u32) -> &Word {
        &arena[(index / Line::WORDS) as usize].0[(index % Line::WORDS) as usize]
    }
    let ranks = known.iter().map(|&[key, state]| gauge.rank(key, state));
    let mut live: Vec<_> = ranks.zip(0u32..).filter(|&(rank, _)| rank != 0).collect();
    live.sort_unstable_by(|a, b| b.cmp(a));
    for (_, number) in live {
        let ([key, state], slot) = (known[number as usize], old.first * Line::WORDS + 2 * number);
        let Some(free) = new.adopt(&to, key) else { continue };
        word(to, free + 1).set(state);
        for index in 0..old.side_words {
            word(to, new.side_of(free) + index).set(word(from, old.side_of(slot) + index).get());
        }
    }
}
