//! The counters, summed over CPUs.

use limiter_ebpf::abi::{
    counters::{self, CounterPage},
    verdict::Reason,
};
use serde::{Deserialize, Serialize};

/// Bytes are of IP length, or of the whole frame where it has no sound one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Count {
    pub packets: u64,
    pub bytes: u64,
}

impl Count {
    fn add(&mut self, other: counters::Counter) {
        self.packets += other.packets;
        self.bytes += other.bytes;
    }

    pub fn since(self, earlier: Self) -> Self {
        Self { packets: self.packets.saturating_sub(earlier.packets), bytes: self.bytes.saturating_sub(earlier.bytes) }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RuleTotals {
    pub passed: Count,
    pub limited: Count,
    pub evicted: u64,
    pub unreported: u64,
}

impl RuleTotals {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            passed: self.passed.since(earlier.passed),
            limited: self.limited.since(earlier.limited),
            evicted: self.evicted.saturating_sub(earlier.evicted),
            unreported: self.unreported.saturating_sub(earlier.unreported),
        }
    }
}

/// Counters only grow. A rule that takes over a number counts from where its last owner stopped.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    reasons: [Count; Reason::COUNT],
    rules: Vec<RuleTotals>,
}

impl Totals {
    pub fn reason(&self, reason: Reason) -> Count {
        self.reasons[reason as usize]
    }

    pub fn rule(&self, id: u32) -> RuleTotals {
        self.rules.get(id as usize).copied().unwrap_or_default()
    }

    pub fn passed(&self) -> Count {
        self.sum(true)
    }

    pub fn dropped(&self) -> Count {
        self.sum(false)
    }

    fn sum(&self, passed: bool) -> Count {
        let counts = Reason::ALL.iter().filter(|reason| reason.passes() == passed).map(|&reason| self.reason(reason));
        counts.fold(Count::default(), |sum, count| Count {
            packets: sum.packets + count.packets,
            bytes: sum.bytes + count.bytes,
        })
    }
}

/// Sums each page in turn, as every CPU has it.
impl<P: AsRef<[CounterPage]>> FromIterator<P> for Totals {
    fn from_iter<I: IntoIterator<Item = P>>(pages: I) -> Self {
        let mut totals = Self::default();
        for copies in pages {
            let mut rules = [RuleTotals::default(); CounterPage::RULES as usize];
            for page in copies.as_ref() {
                totals.reasons.iter_mut().zip(page.reasons).for_each(|(sum, count)| sum.add(count));
                for (sum, counters) in rules.iter_mut().zip(&page.rules) {
                    sum.passed.add(counters.passed);
                    sum.limited.add(counters.limited);
                    sum.evicted += counters.evicted;
                    sum.unreported += counters.unreported;
                }
            }
            totals.rules.extend(rules);
        }
        totals
    }
}
