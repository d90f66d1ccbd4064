//! One total or key of a rule, as the packet path has it: its share, and what it has used of that.

use limiter_ebpf::{
    abi::{
        features::Features,
        rule::{CompiledRule, LeasedShare},
    },
    algorithms::share::Share,
    base::{
        time::Moment,
        word::{CacheLine, Word},
    },
    collections::set::Slot,
};

pub struct Account<'a> {
    pub rule: &'a CompiledRule,
    pub memory: &'a [CacheLine],
    pub now: Moment,
    /// Its key in the rule's tables.
    pub key: u64,
    pub leased: &'a Word,
}

impl Account<'_> {
    fn leased(&self) -> LeasedShare {
        LeasedShare(self.leased.get()).or(self.rule.fleet.unleased)
    }

    pub fn has_lapsed(&self) -> bool {
        self.rule.header(self.memory).is_none_or(|header| self.now.coarse.0 >= header.leases_until.get())
    }

    pub fn share(&self) -> Share {
        self.leased().share(self.has_lapsed())
    }

    pub fn fallback(&self) -> Share {
        self.leased().fallback()
    }

    fn slot(&self) -> Option<Slot<'_>> {
        self.rule.meter.table.lookup(self.memory, self.key)
    }

    /// Says how much of the fleet's whole burst or window it has used.
    pub fn spent(&self) -> Share {
        let (meter, now) = (&self.rule.meter, self.now.on(self.rule.clock()));
        let state = self.slot().map(|slot| slot.state.get());
        Share::of_fraction(state.map_or(0.0, |state| match meter.window.cell {
            0 => self.share().fraction() * self.emptiness(state),
            _ => meter.window.score(now).rank(0, state) as f64 / meter.window.limit as f64,
        }))
    }

    /// Gives what no other host may have. What a window has admitted stays with the host until the window moves on.
    pub fn held(&self) -> Share {
        let counted = if self.rule.meter.window.cell == 0 { Share::NONE } else { self.spent() };
        // A host whose lease has ended may soon take all of its fallback.
        self.share().max(counted).max(if self.has_lapsed() { self.fallback() } else { Share::NONE })
    }

    /// Gives zero for a full bucket, and one for an empty one.
    fn emptiness(&self, state: u64) -> f64 {
        let bucket = &self.rule.meter.bucket;
        bucket.debt(state, bucket.score(self.now.on(self.rule.clock())).now) as f64 / bucket.capacity as f64
    }

    /// Takes up a lease, and gives the tokens that the new share has no room for.
    ///
    /// A bucket's state is a part of its size, which follows the share. It is rewritten here so that the bucket keeps
    /// its tokens, or a flooder that moves from host to host would find a fresh burst at each.
    pub fn take_up(&self, share: Share, fallback: Share, tokens: Share) -> Share {
        let (old, new) = (self.share().fraction(), share.at_least_some().fraction());
        self.leased.set(LeasedShare::new(share, fallback).0);
        let (bucket, time) = (&self.rule.meter.bucket, self.now.on(self.rule.clock()));
        let Some(slot) = self.slot().filter(|_| old != new) else { return Share::NONE };
        if self.rule.meter.window.cell != 0 {
            self.ease_pacer(&slot, (1.0 - old / new) * self.rule.meter.window.limit as f64);
            return Share::NONE;
        }
        let (state, now) = (slot.state.get(), bucket.score(time).now);
        let tokens = old * (1.0 - self.emptiness(state)) + tokens.fraction();
        let owed = bucket.debt(state, now);
        let debt = (((1.0 - tokens / new) * bucket.capacity as f64) as u64).min(bucket.horizon);
        if owed != 0 || !slot.state.compare_exchange(state, now.wrapping_add(debt)) {
            slot.state.add(debt.wrapping_sub(owed));
        }
        self.ease_pacer(&slot, owed.saturating_sub(debt) as f64 / bucket.cost as f64);
        Share::of_fraction(tokens - new)
    }

    /// Takes the time of this many packets or bytes off the pacer, or shedding would keep new room from being used.
    fn ease_pacer(&self, slot: &Slot, relief: f64) {
        let pacer = &self.rule.shed.pacer;
        if let Some(state) =
            self.rule.pacer(self.memory, slot).filter(|_| self.rule.features.contains(Features::SHEDDING))
        {
            let level = pacer.debt(state.get(), pacer.score(self.now.on(self.rule.clock())).now);
            state.add(level.min((relief * pacer.cost as f64) as u64).wrapping_neg());
        }
    }
}
