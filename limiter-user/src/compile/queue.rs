//! Chooses the qdisc that holds the packets which a rule delays.

use limiter_ebpf::{abi::rule::CompiledDelay, algorithms::gcra::Bucket};

use crate::{config::Limit, types::units::Unit};

/// In a limit on packets, tbf takes each to be this long.
pub const PACKET_SIZE: u16 = u16::MAX;
/// What tbf's timer is late by, it could otherwise never make up.
const CATCH_UP: f64 = 1.01;
const TIMER_SLACK: f64 = 0.0005;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Qdisc {
    /// fq lets each packet out at the time that the program has given it.
    Timed,
    /// tbf keeps one steady pace by itself, which serves a total on a kernel without fq. The rate and the burst are in
    /// bytes, and the limit in the rule's unit.
    Shaped { unit: Unit, rate: u64, burst: u32, limit: u32 },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Queue {
    pub rule: String,
    /// The rule's number.
    pub number: usize,
    pub qdisc: Qdisc,
}

fn is_shaped(limit: &Limit) -> bool {
    let most = u64::from(if limit.rate.unit == Unit::Bytes { 1 << 30 } else { 1_u32 << 14 });
    let fits = limit.algorithm.burst() <= Some(most) && limit.rate.per_second() * TIMER_SLACK <= most as f64;
    limit.per.is_total() && limit.warmup.is_none() && !limit.fleet && fits
}

pub(super) fn delay(limit: &Limit, bucket: &Bucket) -> CompiledDelay {
    let Some(burst) = limit.max_delay.and(limit.algorithm.burst()) else { return CompiledDelay::default() };
    CompiledDelay { burst: burst * bucket.cost, queue: 0, is_shaped: is_shaped(limit).into() }
}

/// Gives the qdisc of a limit that delays. `mtu` is the largest of the interfaces'.
pub(super) fn qdisc(limit: &Limit, mtu: u32) -> Option<Qdisc> {
    let (burst, room) = limit.max_delay.and(limit.algorithm.burst().zip(limit.admitting().algorithm.burst()))?;
    if !is_shaped(limit) {
        return Some(Qdisc::Timed);
    }
    // tbf drops a frame that is longer than its burst, and the program may admit 64 KiB of merged segments as one.
    let (size, burst, room) = match limit.rate.unit {
        Unit::Bytes => (1, burst.max(u64::from(mtu) + 32), room + (1 << 16)),
        _ => (PACKET_SIZE, burst, room + room / 50 + 1),
    };
    let rate = limit.rate.per_second() * f64::from(size) * CATCH_UP;
    let burst = burst * u64::from(size) + (rate * TIMER_SLACK) as u64;
    Some(Qdisc::Shaped { unit: limit.rate.unit, rate: rate.ceil() as u64, burst: burst as u32, limit: room as u32 })
}
