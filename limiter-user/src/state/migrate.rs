//! Carries state from one layout to the next.
//!
//! What limits a key is moved after the switch, as [`limiter_ebpf::abi::migration`] describes. All else is copied before
//! it, and so loses what packets add in between.

use std::collections::BTreeMap;

use limiter_ebpf::{
    abi::{features::Features, meter::Meter, migration::Migration, rule::CompiledRule},
    algorithms::source_stats::SourceStats,
    base::{
        time::{Clock, Moment},
        word::{CacheLine, Word},
    },
    collections::table::Table,
};

use super::{
    layout::{Layout, Moves, Placement},
    totals::Totals,
    units::Timed,
};

/// The places that rules have left, by name.
pub type Vacated = BTreeMap<String, Placement>;
/// The old state map and the new one, which may be the same.
pub type Memories<'a> = [&'a [CacheLine]; 2];

impl Layout {
    /// Has each rule that `old` lacks count from where its number's counters stand.
    pub fn start_counting(&mut self, old: &Layout, totals: &Totals) {
        for (_, place) in self.rules.iter_mut().filter(|(name, _)| !old.rules.contains_key(*name)) {
            place.baseline = totals.rule(place.id);
        }
    }

    /// Gives the places of the rules that bring their state along to another.
    pub fn vacated(&self, moves: &Moves) -> Vacated {
        let moving = moves.rules.iter().filter(|(_, keeps_state)| *keeps_state);
        moving.filter_map(|(name, _)| Some((name.clone(), self.rules.get(name)?.clone()))).collect()
    }

    /// Readies the new places, before any packet meets them. `rules` are by number.
    pub fn prepare(&self, moves: &Moves, vacated: &Vacated, rules: &[CompiledRule], [from, to]: Memories, now: Moment) {
        for (name, _) in &moves.rules {
            let place = &self.rules[name];
            if !moves.new_map {
                words(&to[place.lines()]).for_each(|word| word.set(0));
            }
            let Some(before) = vacated.get(name) else { continue };
            let rule = &rules[place.id as usize];
            if rule.features.contains(Features::SERVICE) {
                copy(&from[before.lines()], &to[place.lines()]);
                rule.service.bulkhead.recount(to);
            } else {
                copy_rule(before, place, [from, to], now);
            }
        }
    }

    /// Moves the keys that no packet has moved. The old policy must have met its last packet.
    pub fn finish(&self, vacated: &Vacated, memories: Memories, now: impl Fn() -> Moment) {
        for limit in vacated.iter().filter_map(|(name, before)| Move::of_limit(before, self.rules.get(name)?)) {
            limit.run(memories, now());
        }
    }
}

/// One table of a rule, before and after a change.
pub struct Move {
    old: Timed,
    new: Timed,
    is_same_rule: bool,
}

impl Move {
    /// Only a looser limit starts everyone afresh.
    pub fn of_limit(before: &Placement, place: &Placement) -> Option<Self> {
        let [limit, _] = Self::of_meters(before, place)?;
        let is_looser = place.units.as_ref()?.is_looser_than(before.units.as_ref()?);
        (!is_looser && limit.has_tables()).then_some(limit)
    }

    /// Gives those of the limit and of the strikes.
    fn of_meters(before: &Placement, place: &Placement) -> Option<[Self; 2]> {
        let ([old, new], is_same_rule) = ([before.meters()?, place.meters()?], before.meaning == place.meaning);
        Some([0, 1].map(|number| Self { old: old[number], new: new[number], is_same_rule }))
    }

    fn has_tables(&self) -> bool {
        self.old.meter.table.sets != 0 && self.new.meter.table.sets != 0
    }

    pub fn migration(&self) -> Migration {
        let (Timed { meter: from, clock }, is_copy) = (self.old, self.old.reads_like(&self.new));
        let side_words = if self.is_same_rule { from.table.side_words } else { from.window.ring };
        Migration {
            from,
            fine_clock: (clock == Clock::Fine).into(),
            is_copy: is_copy.into(),
            side_words: u32::from(is_copy) * side_words.min(self.new.meter.table.side_words),
        }
    }

    fn run(&self, memories: Memories, now: Moment) {
        carry_all(&self.migration(), &self.new.meter, memories, [&self.old, &self.new].map(|own| own.score(now).now));
    }
}

fn carry_all(migration: &Migration, meter: &Meter, [from, to]: Memories, [then, now]: [u64; 2]) {
    for slot in migration.from.table.slots(from).filter(|slot| slot.state.get() != 0) {
        migration.carry(&slot, (from, then), meter, (to, now));
    }
}

/// Copies all of a rule's state but its limit's table.
fn copy_rule(before: &Placement, place: &Placement, [from, to]: Memories, now: Moment) -> Option<()> {
    let [limit, strikes] = Move::of_meters(before, place)?;
    if strikes.has_tables() {
        strikes.run([from, to], now);
    }
    let [[_, old_stats, _, old_demand, _], [_, stats, _, demand, _]] = [before, place].map(Placement::tables);
    if limit.is_same_rule && old_demand.sets == demand.sets {
        let lines = |table: Table| table.first as usize..(table.first + place.shapes.all()[3].lines()) as usize;
        copy(&from[lines(old_demand)], &to[lines(demand)]);
    }
    if limit.old.clock != limit.new.clock {
        return Some(());
    }
    // The first line has the warmth, and the share of a fleet's total.
    copy(&from[before.lines()][..1], &to[place.lines()]);
    if stats.sets != 0 {
        let score = SourceStats::score(now.on(limit.new.clock));
        let [old, new] = [old_stats, stats].map(|table| Meter { table: table.evicting(score, 0), ..Meter::default() });
        let migration = Migration { from: old, is_copy: 1, side_words: SourceStats::SIDE_WORDS, fine_clock: 0 };
        carry_all(&migration, &new, [from, to], [score.now; 2]);
    }
    Some(())
}

fn words(lines: &[CacheLine]) -> impl Iterator<Item = &Word> {
    lines.iter().flat_map(|line| &line.0)
}

fn copy(from: &[CacheLine], to: &[CacheLine]) {
    words(from).zip(words(to)).for_each(|(old, new)| new.set(old.get()));
}
