//! Applies [`crate::algorithms::fair_share`] to a rule that is overloaded.

use super::limit::{Demand, RuleView};
use crate::{
    abi::{classifier::Step, features::Features, policy::MAX_RULES_MATCHED, verdict::RuleId},
    algorithms::{
        fair_share::Rank,
        source_stats::{History, SourceStats},
    },
    base::{
        hints::Hint,
        time::Nanos,
        verifier::{counter, in_order, untracked},
        word::Word,
    },
    collections::{set::Slot, table::SlotHandle},
    env::Env,
    net::packet::Packet,
};

/// What a limit that sheds makes of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shedding {
    /// Its source's next packets rank no better than this.
    Refused(Rank),
    Spared,
    /// It is spared at this multiple of its cost to the budget for promotions.
    Promoted(u64),
}

/// Gives the total at the end of a list, if it is overloaded and sheds a packet that every rule before it has room for.
///
/// That is most of a flood. It spares each of those rules a charge and a refund, and their tables the spoofed keys.
#[inline(always)]
pub fn shed_early<E: Env>(env: &E, packet: &Packet, first: Step) -> Option<RuleId> {
    let most = env.settings().most_rules.min(MAX_RULES_MATCHED);
    let mut last = first;
    for _ in counter(1, most) {
        let Some(next) = last.next(env, packet) else { break };
        last = next;
    }
    let total = RuleView::new(env, last.rule()?)?;
    E::hint(Hint::Rule, total.id.0.into());
    let now = total.now();
    let level = total.overload(&total.rule().meter.table.only(env)?, now).filter(|&level| level != 0)?;
    let source = total.source(packet, now, false)?;
    if total.is_shed_again(source, level) {
        return Some(total.id);
    }
    let mut step = first;
    for _ in counter(1, most) {
        let Some(next) = step.next(env, packet) else { break };
        if !RuleView::new(env, step.rule()?)?.has_room(packet)? {
            return None;
        }
        step = next;
    }
    let Shedding::Refused(rank) = total.shed(packet, source, level, || total.rule().meter.table.only(env))? else {
        return None;
    };
    total.note(packet, source, rank, false)?;
    Some(total.id)
}

impl<'a, E: Env> RuleView<'a, E> {
    /// Says whether a bucket with no warm-up or fleet share would admit the packet. It changes nothing.
    #[inline(always)]
    fn has_room(&self, packet: &Packet) -> Option<bool> {
        let (table, bucket) = (&self.rule().meter.table, &self.rule().meter.bucket);
        let Some(slot) = table.lookup(self.env, self.key(packet)) else { return Some(true) };
        let (slot, now) = (table.untracked(self.env, slot)?, self.now());
        let cost = self.rule().amount(packet).wrapping_mul(bucket.cost);
        Some(bucket.has_room(slot.state, bucket.score(now).now, cost) && self.overload(&slot, now)? == 0)
    }

    /// Gives the level of a slot's pacer, which is zero unless it is shedding.
    #[inline(always)]
    pub(super) fn overload(&self, slot: &Slot, now: Nanos) -> Option<u64> {
        if !self.has(Features::SHEDDING) || !slot.was_refused() {
            return Some(0);
        }
        let pacer = &self.rule().shed.pacer;
        Some(pacer.debt(self.rule().pacer(self.env, slot)?.get(), pacer.score(now).now))
    }

    /// Says whether the limit is neither overloaded nor filling up.
    #[inline(always)]
    pub(super) fn is_calm(&self, slot: &Slot, level: u64, time: u64) -> bool {
        let debt = self.rule().meter.bucket.debt(slot.state.get(), time);
        self.has(Features::FAIRNESS) && level == 0 && debt <= self.rule().shed.calm_debt
    }

    #[inline(always)]
    pub(super) fn source_key(&self, packet: &Packet) -> u64 {
        let table = &self.rule().shed.source_stats;
        table.key(self.rule().stats_prefix[packet.source_kind.index()].digest(packet.source, &table.secret))
    }

    /// Finds the packet's source, if the limit is fair, and brings its record up to the present.
    #[inline(always)]
    pub(super) fn source(&self, packet: &Packet, now: Nanos, is_calm: bool) -> Option<SlotHandle> {
        if !self.has(Features::FAIRNESS) {
            return Some(SlotHandle::NONE);
        }
        let (env, table) = (self.env, &self.rule().shed.source_stats);
        let handle = table.lookup_or_insert_lossy(env, self.source_key(packet), &SourceStats::score(now))?;
        let (slot, score) = (handle.slot(env)?, SourceStats::score(Nanos(in_order(now.0))));
        let (stats, slices) = SourceStats::recall(slot.state.get(), score);
        if stats.is_new() {
            slot.state.set(score.now);
        } else if slices != 0 {
            slot.state.set(stats.aged(slices).stamped(score));
            if stats.has_history() {
                let history = self.history(&slot)?;
                history.set(
                    History(history.get()).aged(SourceStats(slot.state.get()), slices, is_calm, stats.was_calm()).0,
                );
            }
        }
        Some(handle)
    }

    /// Says whether the rank at which a source was last refused still holds, and still finds no room. That is most of a
    /// flood from sources that repeat, and it writes nothing.
    #[inline(always)]
    pub(super) fn is_shed_again(&self, source: SlotHandle, level: u64) -> bool {
        let rank = source.slot(self.env).and_then(|slot| SourceStats(slot.state.get()).best_rank());
        let shed = &self.rule().shed;
        rank.is_some_and(|rank| !shed.has_room(level, Rank(rank)) && !shed.sheds_first_packets(level))
    }

    #[inline(always)]
    fn history(&self, source: &Slot) -> Option<&'a Word> {
        self.env.word(self.rule().shed.source_stats.side_of(source))
    }

    /// Notes in a source's record that its packet was admitted, or the rank of its refusal.
    #[inline(always)]
    pub(super) fn note(&self, packet: &Packet, source: SlotHandle, outcome: Rank, is_calm: bool) -> Option<()> {
        if !self.has(Features::FAIRNESS) || source == SlotHandle::NONE {
            return Some(());
        }
        let (slot, packet) = (SlotHandle(in_order(source.0)).slot(self.env)?, E::reloaded(packet));
        let (stats, size) = (SourceStats(slot.state.get()), self.rule().shed.size(self.rule().amount(packet)));
        let (fits, Rank(mut rank)) = (outcome == Rank::ADMITTED, outcome);
        if stats.has_history() || fits && is_calm {
            let word = self.history(&slot)?;
            let old = if stats.has_history() { History(word.get()) } else { History::NONE };
            let new =
                if fits { old.charged(size, is_calm) } else { old.refused(size, self.rule().shed.full_packet.into()) };
            if new != old {
                word.set(new.0);
                // Its next refusal must be counted too.
                rank = 0;
            }
        }
        let state = stats.followed_by(if fits { stats.charged(size, is_calm) } else { stats.refused(rank) });
        if state != stats.0 {
            slot.state.set(state);
        }
        Some(())
    }

    /// Decides on a packet to a limit that is overloaded. It changes nothing. `slot` gives the limit's.
    #[inline(always)]
    pub(super) fn shed(
        &self,
        packet: &Packet,
        source: SlotHandle,
        level: u64,
        slot: impl FnOnce() -> Option<Slot<'a>>,
    ) -> Option<Shedding> {
        if !self.has(Features::FAIRNESS) || source == SlotHandle::NONE {
            let rank = self.rule().shed.random_rank(self.random());
            return Some(if self.rule().shed.has_room(level, rank) {
                Shedding::Spared
            } else {
                Shedding::Refused(Rank::FOREMOST)
            });
        }
        let env = self.env;
        let is_proven = env.has(Features::FLOWS) && env.tracker().is_proven(E::reloaded(packet), env.flow_time());
        let is_proven = untracked(is_proven.into()) != 0;
        let (source, shed) = (SlotHandle(in_order(source.0)).slot(env)?, &self.rule().shed);
        let stats = SourceStats(source.state.get());
        let history = if stats.has_history() { History(self.history(&source)?.get()) } else { History::NONE };
        let size = shed.size(self.rule().amount(E::reloaded(packet)));
        let conduct = history.conduct(stats, size, shed.full_packet.into());
        let claim = self.rule().shed.claim(SourceStats(in_order(stats.0)), conduct, in_order(size), is_proven);
        let shed = &self.rule().shed;
        if shed.has_room(level, claim.rank) {
            return Some(Shedding::Spared);
        }
        let refused = Shedding::Refused(claim.lasting);
        if !shed.has_room(level, Rank::FOREMOST) {
            return Some(refused);
        }
        let (Rank(promotion), cost) = self.rule().shed.promotion(level, claim);
        // The verifier would follow the rest once for each kind of claim.
        let (promotion, cost) = (Rank(untracked(promotion)), untracked(cost));
        let promoted = self.rule().promotions(env, &slot()?)?.get();
        let shed = &self.rule().shed;
        let promoted = shed.pacer.debt(promoted, shed.pacer.score(self.now()).now);
        Some(if shed.has_room(promoted, promotion) { Shedding::Promoted(cost) } else { refused })
    }

    /// Charges the pacer for a packet that an overloaded limit has admitted.
    #[inline(always)]
    pub(super) fn pace(&self, slot: &Slot, now: Nanos, demand: Demand, shedding: Shedding) -> Option<()> {
        let (rule, pacer) = (self.rule(), &self.rule().shed.pacer);
        rule.pacer(self.env, slot)?.add(demand.cost(pacer));
        if let Shedding::Promoted(times) = shedding {
            pacer.overdraw(
                rule.promotions(self.env, slot)?,
                pacer.score(now).now,
                demand.cost(pacer).wrapping_mul(times),
            );
        }
        Some(())
    }

    /// Gives a number that differs for each packet and that no sender can foresee.
    #[inline(always)]
    fn random(&self) -> u64 {
        let seen = self.env.rule_counters(self.id, |counters| counters.passed.packets + counters.limited.packets);
        let secret = &self.rule().meter.table.secret;
        secret.hash(secret.chain(seen.unwrap_or(0), 0))
    }
}
