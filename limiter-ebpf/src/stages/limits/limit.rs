//! One rule as a packet meets it: its features, its key, its clock and its algorithm.

use crate::{
    abi::{features::Features, rule::CompiledRule, verdict::RuleId},
    algorithms::{
        gcra::{self, Bucket},
        share::Share,
    },
    base::{time::Nanos, verifier::reloaded},
    collections::{
        hash::Secret,
        set::{EvictionScore, Slot},
    },
    env::Env,
    net::packet::Packet,
};

pub struct RuleView<'a, E> {
    pub(super) env: &'a E,
    pub(super) id: RuleId,
    rule: &'a CompiledRule,
}

/// What one packet asks of a rule.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    /// This is one, or the packet's length.
    pub amount: u64,
    pub share: Share,
}

impl Demand {
    #[inline(always)]
    pub fn cost(&self, bucket: &Bucket) -> u64 {
        self.share.scale_cost(self.amount.wrapping_mul(bucket.cost))
    }
}

impl<'a, E: Env> RuleView<'a, E> {
    #[inline(always)]
    pub fn new(env: &'a E, id: RuleId) -> Option<Self> {
        Some(Self { env, id, rule: env.rule(id)? })
    }

    /// Gives what the packet's key has left, and what it has when it owes nothing. It may insert the key.
    pub fn allowance(&self, packet: &Packet, share: Share) -> Option<(u64, u64)> {
        if self.has(Features::DROP_ALL) {
            return Some((0, 0));
        }
        let (meter, now) = (&self.rule().meter, self.now());
        let (score, share) = (self.score(now), self.warmed(share, now, 0)?);
        let slot = meter.table.lookup_or_insert(self.env, self.key(packet), score.now)?;
        if self.has(Features::WINDOW) {
            // To take nothing moves the window on to the present.
            self.take(&slot, score.now, Demand { amount: 0, share }, 0);
            let limit = share.scale_limit(meter.window.limit).max(1);
            return Some((limit.saturating_sub(score.rank(0, slot.state.get())), limit));
        }
        let (bucket, cost) = (&meter.bucket, Demand { amount: 1, share }.cost(&meter.bucket).max(1));
        let left = |debt| (bucket.capacity.saturating_sub(debt) / cost).max((debt == 0).into());
        Some((left(bucket.debt(slot.state.get(), score.now)), left(0)))
    }

    #[inline(always)]
    pub(super) fn rule(&self) -> &'a CompiledRule {
        reloaded(self.rule)
    }

    #[inline(always)]
    pub fn has(&self, feature: Features) -> bool {
        self.env.has(feature) && self.rule().features.contains(feature)
    }

    #[inline(always)]
    pub(super) fn now(&self) -> Nanos {
        if self.has(Features::FINE_CLOCK) { self.env.fine_now() } else { self.env.coarse_now() }
    }

    /// Gives the packet's key in this rule's table.
    #[inline(always)]
    pub fn key(&self, packet: &Packet) -> u64 {
        let table = &self.rule().meter.table;
        let secret = &table.secret;
        let source = self.rule().source[packet.source_kind.index()].digest(packet.source, secret);
        if !self.has(Features::WIDE_KEY) {
            return table.key(source);
        }
        // The ports are spread beside the first hash, so they add nothing to the time until the key is known.
        let destination = self.rule().destination[packet.family.index()].digest(packet.destination, secret);
        table.key(secret.chain(source, destination ^ secret.spread(self.ports(packet))))
    }

    /// Gives what all hosts of a fleet call the packet's key. It is part of the records in their store.
    #[inline(always)]
    pub(super) fn public_name(&self, packet: &Packet) -> u64 {
        let secret = &Secret::PUBLIC;
        let mut digest = self.rule().source[packet.source_kind.index()].public().digest(packet.source, secret);
        if self.has(Features::WIDE_KEY) {
            let destination = self.rule().destination[packet.family.index()].public();
            digest = secret.chain(digest, destination.digest(packet.destination, secret));
            digest = secret.chain(digest, self.ports(packet));
        }
        // The lowest bit keeps the families apart, since anyone can work a public digest out.
        secret.hash(digest) & !1 | packet.family.index() as u64
    }

    #[inline(always)]
    fn ports(&self, packet: &Packet) -> u64 {
        (packet.ports() & self.rule().port_mask).into()
    }

    /// Gives the part of `share` that the rule is warm enough for, once `amount` has arrived.
    #[inline(always)]
    pub(super) fn warmed(&self, share: Share, now: Nanos, amount: u64) -> Option<Share> {
        let share = if self.env.has(Features::FLEET) { share } else { Share::WHOLE };
        if !self.has(Features::WARMUP) {
            return Some(share);
        }
        Some(share.of(self.rule().warmup.feed(&self.rule().header(self.env)?.warmth, now, amount)))
    }

    #[inline(always)]
    pub(super) fn score(&self, now: Nanos) -> EvictionScore {
        let meter = &self.rule().meter;
        if self.has(Features::WINDOW) { meter.window.score(now) } else { meter.bucket.score(now) }
    }

    /// Gives the state of a key that has had just this demand, if that fits.
    #[inline(always)]
    pub(super) fn first_state(&self, time: u64, demand: Demand) -> Option<u64> {
        let meter = &self.rule().meter;
        match self.has(Features::WINDOW) {
            true => meter.window.first_head(time, demand.amount),
            false => Some(time.wrapping_add(demand.cost(&meter.bucket))),
        }
    }

    /// Takes a demand from a slot, at a `time` in the algorithm's own units. It may go over the limit by `overdraft`.
    #[inline(always)]
    pub(super) fn take(&self, slot: &Slot, time: u64, demand: Demand, overdraft: u64) -> bool {
        let meter = &self.rule().meter;
        if self.has(Features::WINDOW) {
            let limit = demand.share.scale_limit(meter.window.limit) + overdraft;
            meter.window.take(self.env, &meter.table, slot, time, demand.amount, limit)
        } else if overdraft == 0 {
            meter.bucket.take(slot.state, time, demand.cost(&meter.bucket))
        } else {
            let capacity =
                meter.bucket.capacity.wrapping_add(Demand { amount: overdraft, ..demand }.cost(&meter.bucket));
            Bucket { capacity, ..meter.bucket }.take(slot.state, time, demand.cost(&meter.bucket))
        }
    }

    #[inline(always)]
    pub(super) fn give_back(&self, slot: &Slot, now: Nanos, demand: Demand) {
        let meter = &self.rule().meter;
        if self.has(Features::WINDOW) {
            meter.window.refund(slot.state, meter.window.score(now).now, demand.amount);
        } else {
            gcra::refund(slot.state, demand.cost(&meter.bucket));
        }
    }
}
