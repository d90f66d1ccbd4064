//! Turns a rule's rates and times into the integers that the packet path works with.

use std::time::Duration;

use bytemuck::Zeroable;
use limiter_ebpf::{
    abi::{
        features::Features,
        meter::Meter,
        rule::{CompiledFleet, CompiledRule, LeasedShare},
    },
    algorithms::{
        fair_share::{self, PROMOTION_COST, Rank, Shed},
        gcra::{Bucket, MAX_SKEW},
        share::Share,
        source_stats::SourceStats,
        warmup::{COLD_BITS, Warmup},
        window::Window,
    },
    base::time::Clock,
    collections::hash::Prefix,
    net::{address::Family, packet::Amount},
};

use super::{Target, queue};
use crate::{
    config::{self, Algorithm, BanTerms, FULL_PACKET, HOST_PREFIXES, Limit, Rule, RuleAction},
    types::{
        addresses::bits,
        units::{Rate, Unit},
    },
};

/// The coarse clock serves a bucket that holds this many ticks' worth, and a window that lasts this many ticks.
const BUCKET_TICKS: f64 = 8.0;
const WINDOW_TICKS: f64 = 100.0;
/// A fixed window starts at the first packet, to this fraction of its length.
const FIXED_CELLS: u32 = 1000;
/// The loads of a slower limit than this many packets a second are ranked as if it were this fast.
const FEWEST_RANKED: f64 = 100.0;
const STRIKE_CELLS: u32 = 10;
/// The most bytes in one packet: generic mode can see several merged.
const LARGEST_PACKET: u64 = 1 << 19;
pub const SMALL_PACKET: u64 = 64;

/// Compiles everything but the places of its tables.
pub fn compile(rule: &Rule, target: &Target) -> CompiledRule {
    let limit = &rule.limit.admitting();
    let per = limit.per;
    let actions = Features::when([
        (Features::OBSERVE, rule.action == RuleAction::Observe),
        (Features::RESET, rule.action == RuleAction::Reject),
        (Features::CHALLENGE, rule.action == RuleAction::Challenge),
        (Features::DELAY, rule.action == RuleAction::Delay),
        (Features::STRIKES, rule.ban.is_some()),
        (Features::DEADLINE, rule.attack.is_some()),
    ]);
    let (offender, strikes) =
        (Prefix::of_sources(limit.prefixes), rule.ban.as_ref().map_or_else(Meter::zeroed, strikes));
    let source = if per.source || per.subnet { offender } else { Default::default() };
    if limit.is_zero() {
        return CompiledRule {
            source,
            features: actions | Features::DROP_ALL,
            offender,
            strikes,
            ..Zeroable::zeroed()
        };
    }
    let whole = Family::BOTH.map(|family| Prefix::new(family, bits(family)));
    let clock = clock(limit, target);
    let meter = meter(limit, if clock == Clock::Coarse { target.tick } else { Duration::ZERO });
    let (prefetch, shed) = (prefetch(limit, &meter.bucket, target), shed(limit, &meter));
    let sheds = shed.pacer.capacity != 0;
    let features = actions
        | Features::when([
            (Features::FINE_CLOCK, clock == Clock::Fine),
            (Features::WIDE_KEY, per.destination || per.port || per.source_port),
            (Features::TOTAL, per.is_total()),
            (Features::WINDOW, meter.is_window()),
            (Features::WARMUP, limit.warmup.is_some()),
            (Features::SHEDDING, sheds),
            (Features::FAIRNESS, sheds && limit.shed == Some(config::ShedMode::Fair)),
            (Features::PREFETCH, prefetch != 0),
            (Features::FLEET, limit.fleet),
        ]);
    CompiledRule {
        source,
        features,
        counts_bytes: (limit.rate.unit == Unit::Bytes).into(),
        meets_fragments: rule.meets_every_fragment().into(),
        meter,
        port_mask: (u32::from(per.source_port) << 16 | u32::from(per.port)) * u32::from(u16::MAX),
        destination: if per.destination { whole } else { Default::default() },
        prefetch,
        delay: queue::delay(&rule.limit, &meter.bucket),
        warmup: warmup(limit),
        fleet: fleet(limit, target),
        shed,
        stats_prefix: Prefix::of_sources(if per.subnet { HOST_PREFIXES } else { limit.prefixes }),
        offender,
        strikes,
        ..Zeroable::zeroed()
    }
}

/// Gives what a packet of this size counts for.
fn amount(rate: Rate, bytes: u64) -> u64 {
    if rate.unit == Unit::Bytes { bytes } else { 1 }
}

/// Gives the most that a packet can put a limit over by, with the fragments that follow it.
fn largest(rate: Rate) -> u64 {
    if rate.unit == Unit::Bytes { LARGEST_PACKET } else { 2 * Amount::MAX_PACKETS }
}

/// Nanoseconds in which a small packet is paid for.
pub fn interval(rate: Rate) -> f64 {
    rate.nanos_for(amount(rate, SMALL_PACKET))
}

fn cold_factor(limit: &Limit) -> f64 {
    limit.warmup.map_or(1.0, |warmup| warmup.cold_factor)
}

/// The coarse clock moves a tick at a time, so a bucket must have room for the tokens of several, beyond the packet
/// at hand. One that has not, such as a leaky bucket, spaces its packets by the fine clock.
fn clock(limit: &Limit, target: &Target) -> Clock {
    let (room, ticks) = match limit.algorithm.burst() {
        Some(burst) => (limit.rate.nanos_for(burst - amount(limit.rate, FULL_PACKET)), BUCKET_TICKS),
        None => (limit.rate.period.as_nanos() as f64, WINDOW_TICKS),
    };
    if !limit.fine_clock && room >= ticks * target.tick.as_nanos() as f64 { Clock::Coarse } else { Clock::Fine }
}

fn meter(limit: &Limit, tick: Duration) -> Meter {
    let Rate { count, period, .. } = limit.rate;
    let (mut meter, largest) = (Meter::zeroed(), amount(limit.rate, LARGEST_PACKET));
    match limit.algorithm {
        Algorithm::TokenBucket { burst } | Algorithm::LeakyBucket { burst } => {
            let dearest = if limit.fleet { Share::WHOLE.parts() as f64 } else { cold_factor(limit) };
            meter.bucket = bucket(limit.rate, burst, dearest);
        }
        Algorithm::FixedWindow => meter.window = window(period / FIXED_CELLS, FIXED_CELLS - 1, 0, count, largest),
        // A packet counts in its own cell and the `cells` after it, so for more than a whole period. The coarse clock
        // may put it up to a tick, and an interrupt's delay, too early, so the cells are that much longer.
        Algorithm::SlidingWindow { cells } => {
            let cell = (period + 2 * tick).as_nanos().div_ceil(cells.into());
            meter.window = window(Duration::from_nanos(cell as u64), cells, cells, count, largest);
        }
    }
    meter
}

/// `largest` is the most that one packet counts for.
fn window(cell: Duration, span: u32, ring: u32, limit: u64, largest: u64) -> Window {
    /// This many CPUs may add to a count at the moment when it becomes full.
    const RACERS: u64 = 1024;
    let cell = cell.as_nanos() as u64;
    // An eviction score has room for 2^19 cells of the largest step.
    let skew = (MAX_SKEW / cell).clamp(1, 1 << 16);
    let step = 2 * (limit + RACERS * largest + 1).next_power_of_two();
    Window { cell, limit, horizon: (u64::from(span) + 1 + skew) * step, span, ring, step }
}

/// A scale up to 1,024 makes the cost exact, and wraps the clock no sooner than every 200 days. A rate that needs
/// more has its cost rounded up, by a millionth or, for the very fastest, by what 16 bits of fraction leave.
fn bucket(rate: Rate, burst: u64, dearest: f64) -> Bucket {
    let (count, period) = (u128::from(rate.count), rate.period.as_nanos());
    let exact = (1..=1024u128).find(|scale| (period * scale).is_multiple_of(count));
    let scale = exact.unwrap_or(((count << 20) / period).clamp(1, 1 << 16));
    // No debt may pass 2^58: the burst, and on top of it a largest packet at the least share of the rate.
    let largest = (largest(rate) as f64 * dearest).ceil() as u128;
    let deepest = ((u128::from(burst) + largest) * period).div_ceil(count) + u128::from(MAX_SKEW);
    let scale = scale.min((1 << 58) / deepest).max(1);
    let shift = (deepest.ilog2() + 1).saturating_sub(58) * u32::from(scale == 1);
    let cost = (period * scale).div_ceil(count << shift);
    let horizon = (u128::from(burst) + largest) * cost + ((u128::from(MAX_SKEW) * scale) >> shift);
    let horizon = horizon.min((1 << 59) - 1) as u64;
    Bucket { scale: scale as u32, shift, cost: cost as u64, capacity: burst * cost as u64, horizon }
}

/// A CPU takes at most 20 µs of the rate in advance, and all together at most a hundredth of the burst.
fn prefetch(limit: &Limit, bucket: &Bucket, target: &Target) -> u64 {
    if !limit.per.is_total() || !matches!(limit.algorithm, Algorithm::TokenBucket { .. }) {
        return 0;
    }
    let units = ((20_000 * u64::from(bucket.scale)) >> bucket.shift)
        .min(bucket.capacity / 100 / u64::from(target.cpus))
        / bucket.cost;
    if units >= 2 * amount(limit.rate, FULL_PACKET) { units * bucket.cost } else { 0 }
}

/// A rule is busy while it sees two thirds of its cold rate, or more.
fn warmup(limit: &Limit) -> Warmup {
    let Some(config::WarmupTerms { length, cold_factor }) = limit.warmup else { return Warmup::default() };
    let credit = |amount| limit.rate.nanos_for(amount) * cold_factor * 1.5;
    let hold = (length / 4).min(Duration::from_secs(1)).as_nanos() as u64;
    Warmup {
        length: length.as_nanos() as u64,
        cold: (f64::from(1 << COLD_BITS) / cold_factor).ceil() as u64,
        credit: (credit(256).ceil() as u64).min(u64::MAX / largest(limit.rate)),
        hold: hold.max(credit(amount(limit.rate, FULL_PACKET)) as u64),
    }
}

/// A key has its whole limit until it is found to be heavy on several hosts. Two seconds' worth shows that it is.
fn fleet(limit: &Limit, target: &Target) -> CompiledFleet {
    if !limit.fleet {
        return CompiledFleet::zeroed();
    }
    let share = if limit.per.is_total() { target.fleet_share } else { Share::WHOLE };
    let enough = (2.0 * limit.rate.per_second()) as u64 + 64 * amount(limit.rate, FULL_PACKET);
    CompiledFleet { unleased: LeasedShare::new(share, share), demand: Default::default(), enough }
}

/// The shedding zone is 128 ms of the rate or 32 packets, whichever is more, and must fit in the limit's own burst.
/// A bucket of one packet has no room to prefer anyone, and does not shed.
fn shed(limit: &Limit, Meter { bucket: own, window, .. }: &Meter) -> Shed {
    let (rate, packet) = (limit.rate, amount(limit.rate, FULL_PACKET));
    let room = limit.algorithm.burst().unwrap_or(rate.count) - packet;
    let zone = (rate.per_second() * 0.128).max(32.0 * packet as f64).min(room as f64 * 0.75);
    if limit.shed.is_none() || zone < 0.5 * packet as f64 {
        return Shed::default();
    }
    // In an overload a window is spread out, just under the rate that it can sustain, so that it never runs dry.
    let stretch = match limit.algorithm {
        Algorithm::SlidingWindow { cells } => {
            f64::from(cells + 1) * window.cell as f64 / rate.period.as_nanos() as f64 * 1.01
        }
        Algorithm::FixedWindow => 1.005,
        _ => 1.0,
    };
    let paced = Rate { period: if stretch == 1.0 { rate.period } else { rate.period.mul_f64(stretch) }, ..rate };
    // Below the zone is as much again, which keeps the pacer in debt while the heaviest source is served.
    let capacity = (2.0 * zone + packet as f64 * cold_factor(limit)).ceil() as u64;
    let pacer = bucket(paced, capacity, cold_factor(limit) * 2.0 * PROMOTION_COST as f64);
    let size = amount(rate, SMALL_PACKET);
    let full_load = SourceStats::load_at((rate.per_second() / size as f64).max(FEWEST_RANKED));
    Shed {
        pacer,
        step: ((zone * pacer.cost as f64) as u64 / Rank::COUNT).max(1),
        calm_debt: (zone * own.cost as f64) as u64,
        full_load,
        scale: ((Rank::COUNT << 16) / fair_share::level(2 * full_load)) as u32,
        size_shift: size.ilog2() as u16,
        full_packet: packet.div_ceil(size) as u16,
        source_stats: Default::default(),
    }
}

/// The window is between nine tenths of `within` and all of it, so no source is reported too soon.
fn strikes(terms: &BanTerms) -> Meter {
    let window = window(terms.within / STRIKE_CELLS, STRIKE_CELLS - 1, STRIKE_CELLS - 1, terms.after - 1, 1);
    Meter { window, ..Meter::zeroed() }
}
