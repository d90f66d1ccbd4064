//! Chooses which packets to drop when a limit that many sources share is full.
//!
//! Nothing is shed until the limit itself refuses a packet. That fills the pacer, a second bucket that drains at the
//! limit's rate and that every admitted packet adds to. While the pacer holds anything the limit is overloaded, and a
//! packet passes only if it leaves its own reserve of the pacer free. The level settles where what passes equals the
//! rate, and every packet with a smaller reserve than that gets through.
//!
//! A reserve is a [`Rank`] in the shedding zone. Under `random` it is drawn afresh for each packet. Under `fair` it
//! comes from the source's [statistics](super::source_stats).

use bytemuck::{Pod, Zeroable};

use super::{
    gcra::Bucket,
    source_stats::{Conduct, SourceStats},
};
use crate::{
    base::verifier::{in_order, less_mask},
    collections::table::Table,
};

/// A place in the shedding zone, in 1,024ths. The lowest is served first.
///
/// Between two classes is a gap of at least a 32nd of the zone. That is about what one tick of the coarse clock frees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank(pub u64);

impl Rank {
    pub const COUNT: u64 = 1024;
    const GAP: u64 = 32;

    /// It stands for no refusal. An `Option` would take a second word of the stack.
    pub const ADMITTED: Self = Self(u64::MAX);
    /// Nothing comes before this.
    pub const FOREMOST: Self = Self(0);
    /// Up to here, sources that send what they did before the overload.
    const USUAL: u64 = 288;
    /// Among them, those that have sent only a few packets before, and whose next one is due.
    const SELDOM: u64 = 32;
    /// Those are ahead by less than a quarter of their history.
    const LITTLE: u64 = 256;
    /// Packets that the budget for promotions has room for.
    pub const PROMOTED: Self = Self(320);
    /// From here to 448, sources that have proved their address, the lightest first.
    const PROVEN: u64 = 352;
    /// A source's first packet.
    const FIRST: u64 = 480;
    /// From here to the end, all others, the lightest first.
    const OTHER: u64 = 512;
}

/// Promotions take at most one part in this many of the rate. First packets get half of that, and so does any promotion
/// that is at the expense of the usual traffic.
pub const PROMOTION_COST: u64 = 8;
/// While first packets alone fill the limit, the sources that come again get one part in this many.
const REPEAT_COST: u64 = 5;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Shed {
    /// The bucket whose debt is the level of the overload.
    pub pacer: Bucket,
    /// The reserve that each step of a [`Rank`] adds.
    pub step: u64,
    /// A bucket that owes more than this is filling up, and its sources' traffic no longer counts as usual.
    pub calm_debt: u64,
    /// The load of a source that gets the whole rate.
    pub full_load: u64,
    /// This turns a [`level`] into 2^-16ths of a rank, so that twice that load spans the zone.
    pub scale: u32,
    /// Sizes count in packets, or in this power of two of bytes.
    pub size_shift: u16,
    /// The size of a packet that fills an Ethernet frame.
    pub full_packet: u16,
    /// The table of [`SourceStats`], under `fair`.
    pub source_stats: Table,
}

/// Gives about sixteen times the base-two logarithm, for loads below 2^36.
#[inline(always)]
pub fn level(load: u64) -> u64 {
    let (mut rest, mut halvings) = (load, 0);
    for shift in [16, 8, 4, 2, 1] {
        let by = less_mask(0, rest >> (shift + 4)) & shift;
        rest >>= by;
        halvings += by;
    }
    halvings * 16 + rest
}

/// What a packet asks of an overloaded limit.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub rank: Rank,
    /// If that is not enough, it asks for a promotion with this rank, at this multiple of its cost.
    pub promotion: Rank,
    pub promotion_cost: u64,
    /// If it is refused, its source's next packets rank no better than this. Behind the foremost, none is promoted.
    pub lasting: Rank,
}

impl Shed {
    /// Says whether the pacer at this level, or the budget for promotions, has room for a packet.
    #[inline(always)]
    pub fn has_room(&self, level: u64, Rank(rank): Rank) -> bool {
        level.wrapping_add(rank.wrapping_mul(self.step)) < self.pacer.capacity
    }

    /// Says whether first packets are what is being shed at this level, as in a flood from sources that never repeat.
    #[inline(always)]
    pub fn sheds_first_packets(&self, level: u64) -> bool {
        !self.has_room(level, Rank(Rank::OTHER)) && !self.shuts_first_packets_out(level)
    }

    /// Says whether the sources with a history leave first packets no room at this level.
    #[inline(always)]
    pub fn shuts_first_packets_out(&self, level: u64) -> bool {
        !self.has_room(level, Rank(Rank::FIRST - Rank::GAP))
    }

    /// Gives the rank and the cost of the promotion that a refused packet asks for.
    #[inline(always)]
    pub fn promotion(&self, level: u64, claim: Claim) -> (Rank, u64) {
        match claim.rank.0.checked_sub(Rank::OTHER) {
            Some(weight) if self.sheds_first_packets(level) => (Rank(weight), REPEAT_COST),
            // It then ranks like a newcomer that has had two packets.
            _ if claim.rank.0 == Rank::FIRST && self.shuts_first_packets_out(level) => {
                (Rank(Rank::COUNT * 7 / 32), claim.promotion_cost)
            }
            _ if self.has_room(level, Rank::PROMOTED) => (claim.promotion, claim.promotion_cost),
            _ => (claim.promotion, 2 * PROMOTION_COST),
        }
    }

    /// Gives the level after the limit itself has refused a packet. The first refusal holds back the heavy sources, and
    /// each further one some more, until the limit has room for those that are left.
    #[inline(always)]
    pub fn raised(&self, level: u64) -> u64 {
        let least = self.pacer.capacity.wrapping_sub(Rank::OTHER.wrapping_mul(self.step));
        level.wrapping_add(Rank::GAP.wrapping_mul(self.step)).max(least).min(self.pacer.capacity)
    }

    /// Gives the size of this many packets or bytes, as a source's statistics count it.
    #[inline(always)]
    pub fn size(&self, amount: u64) -> u64 {
        amount.wrapping_add((1 << (self.size_shift % 64)) - 1) >> (self.size_shift % 64)
    }

    /// Spreads levels over the whole zone. They are logarithmic, so that they tell light sources apart as well as heavy
    /// ones, and so that a random load still spreads the drops at a thousandfold overload.
    #[inline(always)]
    fn spread(&self, level: u64) -> u64 {
        (level.wrapping_mul(self.scale.into()) >> 16).min(Rank::COUNT)
    }

    #[inline(always)]
    pub fn random_rank(&self, random: u64) -> Rank {
        Rank(self.spread(level((random >> 40).wrapping_mul(self.full_load) >> 24)))
    }

    /// Ranks a packet of this size.
    ///
    /// A flood of first packets would starve every newcomer's second one, and a flood from proven sources every first
    /// one. So either may ask for a promotion, and the lightest second ones get it first.
    #[inline(always)]
    pub fn claim(&self, stats: SourceStats, conduct: Conduct, size: u64, is_proven: bool) -> Claim {
        // What a fragmented datagram has beyond one packet counts against it at once.
        let beyond = size.saturating_sub(self.full_packet.into());
        let is_first = stats.is_new() && beyond == 0;
        // This is every packet of a spoofed flood.
        if is_first && !is_proven {
            let (rank, promotion) = (Rank(Rank::FIRST), Rank(Rank::COUNT / 2));
            return Claim { rank, promotion, promotion_cost: 2 * PROMOTION_COST, lasting: rank };
        }
        let weight = in_order(self.spread(level(stats.load() + SourceStats::load_of(beyond)) + stats.penalty()));
        let stats = SourceStats(in_order(stats.0));
        let rank = in_order(match conduct {
            Conduct::Usual(ahead @ ..Rank::LITTLE) => ahead * Rank::USUAL / Rank::LITTLE,
            Conduct::Seldom => Rank::SELDOM,
            _ if is_proven && !stats.is_pushing() && stats.load() <= self.full_load / 2 => {
                Rank::PROVEN + weight * 3 / 32
            }
            _ => Rank::OTHER + weight / 2,
        });
        let stats = SourceStats(in_order(stats.0));
        let is_lasting = rank >= Rank::OTHER && beyond == 0 && (!is_proven || stats.is_pushing());
        let (lasting, stats) = (Rank(in_order(rank * u64::from(is_lasting))), SourceStats(in_order(stats.0)));
        let weight = in_order(weight);
        let (promotion, promotion_cost) = match conduct {
            _ if is_proven && !stats.is_pushing() => (weight / 16, PROMOTION_COST),
            Conduct::Usual(_) | Conduct::Bursting if !stats.is_refused_now() => {
                (Rank::COUNT * 5 / 8 + weight * 3 / 8, PROMOTION_COST)
            }
            _ if is_proven || stats.is_refused_now() => (4 * Rank::COUNT, 0),
            Conduct::Early if !stats.is_pushing() => (Rank::COUNT / 2 + weight / 8, PROMOTION_COST),
            _ if stats.has_history() => (4 * Rank::COUNT, 0),
            _ => (Rank::COUNT / 8 + weight * 3 / 4, PROMOTION_COST),
        };
        Claim { rank: Rank(rank), promotion: Rank(promotion), promotion_cost, lasting }
    }
}
