//! The layout of the state that the program and the daemon both change. It is pinned, and has a version.
//!
//! Each rule has a stretch of cache lines to itself, and leaves out the tables that it does not need:
//!
//! ```text
//! | RuleHeader | limit | source statistics | strikes | demand | overflow |
//!
//! table:                    | sets | side words of each slot |
//! side words of the limit:  | ring of a sliding window | pacer | promotions |
//! side words of statistics:  | History |
//! side words of strikes:    | ring | quiet until |
//! side words of demand:     | DemandRecord |
//! ```
//!
//! A service has the header and the table of its [`crate::algorithms::bulkhead`] there.

use super::{features::Features, rule::CompiledRule};
use crate::{
    algorithms::{gcra::Bucket, warmup::Warmth},
    base::{
        time::Nanos,
        word::{AtomicWords, Word},
    },
    collections::{
        set::{EvictionScore, InsertOutcome, Slot},
        table::Memory,
    },
};

/// This many "packet too big" errors a second pass without meeting a rule. Any more are ordinary ICMP.
pub const TOO_BIG_PER_SECOND: u64 = 100;
/// All rules together send this many resets a second. A reset is never larger than its SYN, so the host is of no use
/// as a reflector.
pub const RESETS_PER_SECOND: u64 = 1000;
/// The kernel is handed this many SYNs a second for guarded ports from proven sources, and as many from all others. Its
/// own cookies keep a connection's TCP options, and this many take it about a twentieth of a core.
pub const SYNS_PER_SECOND: u64 = 20_000;

/// The state that belongs to no rule.
#[repr(C)]
#[derive(Clone, Debug, Default)]
pub struct GlobalState {
    pub too_big: Budget<TOO_BIG_PER_SECOND>,
    pub resets: Budget<RESETS_PER_SECOND>,
    /// The budget of messages to the log.
    pub notices: Budget<1>,
    /// The time, when the clock is set by hand.
    pub time: Word,
    /// A [`super::sample::SampleRequest`], and the time on the coarse clock at which it lapses.
    pub sample_request: Word,
    pub sample_until: Word,
    pub syns: Budget<SYNS_PER_SECOND>,
    pub proven_syns: Budget<SYNS_PER_SECOND>,
    /// The program sets this when it evicts an active entry, and the daemon then looks for tables that should grow.
    pub has_evicted: Word,
    /// The time on the coarse clock at which the rules against attacks lapse.
    pub attack_rules_until: Word,
}

// SAFETY: it is a `repr(C)` struct of words.
unsafe impl AtomicWords for GlobalState {}

impl GlobalState {
    /// Says whether this is the first since the daemon last looked, and notes it.
    #[inline(always)]
    pub fn is_first_eviction(&self, outcome: InsertOutcome) -> bool {
        outcome == InsertOutcome::Evicted && self.has_evicted.get() == 0 && self.has_evicted.compare_exchange(0, 1)
    }
}

/// A token bucket with a fixed rate, which holds a second's worth.
#[repr(transparent)]
#[derive(Clone, Debug, Default)]
pub struct Budget<const PER_SECOND: u64>(Word);

impl<const PER_SECOND: u64> Budget<PER_SECOND> {
    const BUCKET: Bucket = Bucket::every(Nanos::SECOND / PER_SECOND, PER_SECOND);

    #[inline(always)]
    pub fn admit(&self, now: Nanos) -> bool {
        Self::BUCKET.admit(&self.0, now)
    }

    #[inline(always)]
    pub fn has_room(&self, now: Nanos) -> bool {
        Self::BUCKET.has_room(&self.0, now.0, Self::BUCKET.cost)
    }
}

/// The first line of a rule's state.
#[repr(C)]
#[derive(Debug)]
pub struct RuleHeader {
    pub warmth: Warmth,
    /// The [`super::rule::LeasedShare`] of a fleet's total.
    pub share: Word,
    /// The time on the coarse clock at which all the rule's leases lapse.
    pub leases_until: Word,
    /// While its table overflows, a key that is not there starts with this state, until this time on the coarse clock.
    pub presumed_state: Word,
    pub presumed_until: Word,
}

// SAFETY: it is a `repr(C)` struct of words.
unsafe impl AtomicWords for RuleHeader {}

/// What a fleet keeps for one key of a rule.
#[derive(Clone, Copy, Debug)]
pub struct DemandRecord<'a> {
    /// What the key has offered since the daemon last looked.
    ///
    /// ```text
    ///     56     55                0
    /// | LEASED | packets or bytes   |
    /// ```
    pub count: &'a Word,
    /// What all hosts call the key.
    pub name: &'a Word,
    /// The key's [`super::rule::LeasedShare`].
    pub share: &'a Word,
}

impl DemandRecord<'_> {
    pub const SIDE_WORDS: u32 = 2;
    /// This is set in the count of a key that has a share, which so outranks every key that has none.
    pub const LEASED: u64 = 1 << 56;
    /// A count has no time in it, so the smallest is evicted first.
    pub const SCORE: EvictionScore = EvictionScore { now: 0, horizon: 1 << 58, debt: u64::MAX };
}

impl CompiledRule {
    #[inline(always)]
    pub fn header<'a>(&self, memory: &'a (impl Memory + ?Sized)) -> Option<&'a RuleHeader> {
        Some(memory.line(self.header)?.view())
    }

    /// Gives the number of side words of a slot in the table of the limit, and in that of strikes.
    pub fn side_words(&self) -> [u32; 2] {
        [
            self.meter.window.ring + 2 * u32::from(self.features.contains(Features::SHEDDING)),
            self.strikes.window.ring + 1,
        ]
    }

    /// Gives the state of the pacer that sheds for a slot of the limit.
    #[inline(always)]
    pub fn pacer<'a>(&self, memory: &'a (impl Memory + ?Sized), slot: &Slot) -> Option<&'a Word> {
        memory.word(self.meter.table.side_of(slot).wrapping_add(self.meter.window.ring))
    }

    /// Gives the state of the budget for the packets that this pacer promotes.
    #[inline(always)]
    pub fn promotions<'a>(&self, memory: &'a (impl Memory + ?Sized), slot: &Slot) -> Option<&'a Word> {
        memory.word(self.meter.table.side_of(slot).wrapping_add(self.meter.window.ring).wrapping_add(1))
    }

    /// Gives the time until which an offender that has been reported earns no strikes.
    #[inline(always)]
    pub fn quiet_until<'a>(&self, memory: &'a (impl Memory + ?Sized), slot: &Slot) -> Option<&'a Word> {
        memory.word(self.strikes.table.side_of(slot).wrapping_add(self.strikes.window.ring))
    }

    /// Gives the record that has a slot of the table of demand.
    #[inline(always)]
    pub fn demand_record<'a>(&self, memory: &'a (impl Memory + ?Sized), slot: &Slot<'a>) -> Option<DemandRecord<'a>> {
        let [name, share] = memory.pair(self.fleet.demand.side_of(slot) / 2)?;
        Some(DemandRecord { count: slot.state, name, share })
    }
}
