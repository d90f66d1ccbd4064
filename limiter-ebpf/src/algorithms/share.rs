//! The part of its rate that a rule admits, while it warms up or shares the rate with other hosts.

use core::ops::{Add, Div, Sub};

/// A share counts in 2^20 parts, which leaves each of 2,000 hosts 500. Sums may pass the whole, and differences stop at
/// nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Share(u64);

impl Share {
    pub const BITS: u32 = 20;
    pub const NONE: Self = Self(0);
    pub const WHOLE: Self = Self(1 << Self::BITS);

    #[inline(always)]
    pub const fn of_parts(parts: u64) -> Self {
        Self(parts)
    }

    #[inline(always)]
    pub const fn parts(self) -> u64 {
        self.0
    }

    /// Makes a share of at most the whole.
    pub fn of_fraction(fraction: f64) -> Self {
        Self((fraction * Self::WHOLE.0 as f64) as u64).min(Self::WHOLE)
    }

    pub fn fraction(self) -> f64 {
        self.0 as f64 / Self::WHOLE.0 as f64
    }

    #[inline(always)]
    pub fn at_least_some(self) -> Self {
        Self(self.0.max(1))
    }

    /// Gives this share of another.
    #[inline(always)]
    pub fn of(self, other: Self) -> Self {
        Self(other.scale_limit(self.0))
    }

    /// Raises what a bucket charges, so that it admits only this share.
    #[inline(always)]
    pub fn scale_cost(self, cost: u64) -> u64 {
        if self == Self::WHOLE {
            return cost;
        }
        let share = self.at_least_some().0;
        if cost >> (u64::BITS - Self::BITS) == 0 {
            return (cost << Self::BITS) / share;
        }
        // It takes two steps, since a slow rule's cost has no bits to spare.
        ((cost / share) << Self::BITS).wrapping_add(((cost % share) << Self::BITS) / share)
    }

    /// Lowers the limit of a window, so that it admits only this share.
    #[inline(always)]
    pub fn scale_limit(self, limit: u64) -> u64 {
        limit.wrapping_mul(self.0) >> Self::BITS
    }
}

impl Add for Share {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

impl Sub for Share {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

/// Gives one of this many equal parts. To divide among nobody changes nothing.
impl Div<usize> for Share {
    type Output = Self;

    fn div(self, count: usize) -> Self {
        Self(self.0 / count.max(1) as u64)
    }
}

impl core::iter::Sum for Share {
    fn sum<I: Iterator<Item = Self>>(shares: I) -> Self {
        shares.fold(Self::NONE, Add::add)
    }
}
