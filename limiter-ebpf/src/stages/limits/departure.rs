//! When a packet that has been charged may go on: once its bucket owes no more than its burst.

use super::{
    fleet_share::share,
    limit::{Demand, RuleView},
};
use crate::{
    abi::{classifier::Step, features::Features, policy::MAX_RULES_MATCHED},
    algorithms::share::Share,
    base::verifier::{counter, untracked},
    env::{Env, Subprograms},
    net::packet::Packet,
};

/// The queue that a packet goes through, and for how long.
///
/// ```text
///  63           16 15    0
/// | nanoseconds   | queue |
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Departure(u64);

impl Departure {
    /// It goes through no queue.
    pub const DIRECT: Self = Self(0);

    #[inline(always)]
    pub fn wait(self) -> u64 {
        self.0 >> 16
    }

    /// Gives [`crate::abi::rule::CompiledDelay::queue`].
    #[inline(always)]
    pub fn queue(self) -> u16 {
        self.0 as u16
    }
}

/// Of several rules that delay the packet, it goes by the one with the longest wait.
#[inline(always)]
pub fn departure(env: &impl Subprograms, packet: &Packet) -> Option<Departure> {
    let (mut step, mut latest) = (Step(packet.fragment.rules), Departure::DIRECT);
    for _ in counter(0, env.settings().most_rules.min(MAX_RULES_MATCHED)) {
        let Some(id) = step.rule() else { break };
        let limit = RuleView::new(env, id)?;
        if limit.has(Features::DELAY) {
            let own = limit.departure(packet, share(env, packet, id, false)?);
            latest = Departure(untracked(latest.max(own.unwrap_or(Departure::DIRECT)).0));
        }
        step = step.next(env, packet).unwrap_or(Step::END);
    }
    Some(latest)
}

impl<E: Env> RuleView<'_, E> {
    #[inline(always)]
    fn departure(&self, packet: &Packet, share: Share) -> Option<Departure> {
        let (table, now) = (&self.rule().meter.table, self.now());
        let state = untracked(table.lookup(self.env, self.key(packet))?.state.get());
        let demand = Demand { amount: self.rule().amount(packet), share: self.warmed(share, now, 0)? };
        let (bucket, delay) = (&self.rule().meter.bucket, &self.rule().delay);
        let (debt, cost) = (bucket.debt(state, bucket.score(now).now), demand.cost(bucket));
        // Otherwise it could overtake a packet that is still on its way out of the queue.
        if debt <= cost && delay.is_shaped == 0 {
            return Some(Departure::DIRECT);
        }
        let wait = debt.saturating_sub(delay.burst.max(cost)).checked_div(bucket.scale.into())?;
        Some(Departure(wait.wrapping_shl(bucket.shift) << 16 | u64::from(delay.queue as u16)))
    }
}
