//! The circuit breaker, for a service and for each address of a dependency.

use std::{collections::VecDeque, fmt, time::Duration};

use limiter_ebpf::base::time::Nanos;
use serde::{Deserialize, Serialize};

use crate::{config::BreakerTerms, types::text::grouped};

/// A window forgets its calls in this many steps.
const STEPS: u32 = 50;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Calls {
    pub ok: u64,
    pub failed: u64,
    pub slow: u64,
}

impl Calls {
    pub const OK: Self = Self { ok: 1, failed: 0, slow: 0 };
    pub const FAILED: Self = Self { ok: 0, failed: 1, slow: 0 };
    pub const SLOW: Self = Self { ok: 0, failed: 0, slow: 1 };

    fn plus(self, other: Self) -> Self {
        let (ok, failed) = (self.ok.saturating_add(other.ok), self.failed.saturating_add(other.failed));
        Self { ok, failed, slow: self.slow.saturating_add(other.slow) }
    }

    fn bad(self) -> u64 {
        self.failed.saturating_add(self.slow)
    }

    pub fn total(self) -> u64 {
        self.bad().saturating_add(self.ok)
    }
}

/// Where outcomes come from. Each is judged by itself: a hung server's kernel completes every handshake, and a
/// thousand of those must not outvote the check that sees it hang.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    Checks,
    Reports,
    Handshakes,
    AcceptQueue,
}

/// The states are in the order of how little gets through.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum BreakerState {
    #[default]
    Closed,
    HalfOpen,
    Open,
}

/// Why a breaker is in its state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Start,
    /// These calls opened or closed it.
    Calls(Signal, Calls),
    OpenTimeOver,
    Command,
    CommandOver,
}

impl fmt::Display for Cause {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self::Calls(signal, calls) = *self else {
            return formatter.write_str(match self {
                Self::OpenTimeOver => "open timeout elapsed",
                Self::Command => "by command",
                Self::CommandOver => "the command has expired",
                _ => "since the start",
            });
        };
        let (bad, total) = (grouped(calls.bad()), grouped(calls.total()));
        let noun = ["checks", "reported calls", "handshakes", ""][signal as usize];
        match signal {
            Signal::AcceptQueue => write!(formatter, "the accept queue was full in {bad} of {total} polls"),
            _ if calls.slow == 0 => write!(formatter, "{bad} of {total} {noun} failed"),
            _ => write!(formatter, "{bad} of {total} {noun} failed or were slow"),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Breaker {
    pub terms: BreakerTerms,
    state: BreakerState,
    cause: Cause,
    /// This is when being open, or a command, ends.
    until: Option<Nanos>,
    /// The time for which it was last open, and the signal that tripped it.
    opened: Option<(Duration, Signal)>,
    /// The calls of each signal in the window, or since it became half open.
    calls: [VecDeque<(Nanos, Calls)>; 4],
}

impl Breaker {
    pub fn new(terms: BreakerTerms) -> Self {
        Self {
            terms,
            state: BreakerState::Closed,
            cause: Cause::Start,
            until: None,
            opened: None,
            calls: Default::default(),
        }
    }

    pub fn state(&self) -> BreakerState {
        self.state
    }

    pub fn cause(&self) -> Cause {
        self.cause
    }

    pub fn until(&self) -> Option<Nanos> {
        self.until
    }

    /// Says whether a signal has a failure that still counts, or its successes could close the breaker.
    pub fn heeds(&self, signal: Signal) -> bool {
        self.state == BreakerState::HalfOpen || self.calls[signal as usize].iter().any(|(_, calls)| calls.bad() > 0)
    }

    fn enter(&mut self, state: BreakerState, cause: Cause, until: Option<Nanos>) -> bool {
        (self.state, self.cause, self.until, self.calls) = (state, cause, until, Default::default());
        if state == BreakerState::Closed {
            self.opened = None;
        }
        true
    }

    /// Holds it open or closed whatever the outcomes, or with none gives it back to them, closed.
    pub fn command(&mut self, state: Option<BreakerState>, until: Option<Nanos>) -> bool {
        match state {
            Some(state) => self.enter(state, Cause::Command, until),
            None => self.cause == Cause::Command && self.enter(BreakerState::Closed, Cause::CommandOver, None),
        }
    }

    /// Lets time pass. This and the other changes say whether it entered a state.
    pub fn advance(&mut self, now: Nanos) -> bool {
        match self.until {
            Some(until) if until <= now && self.cause == Cause::Command => self.command(None, None),
            Some(until) if until <= now => self.enter(BreakerState::HalfOpen, Cause::OpenTimeOver, None),
            _ => false,
        }
    }

    /// Takes a batch of outcomes, and judges after the whole of it.
    pub fn record(&mut self, signal: Signal, batch: Calls, now: Nanos) -> bool {
        if self.state == BreakerState::Open || self.cause == Cause::Command || batch.total() == 0 {
            return false;
        }
        let (terms, on_trial) = (self.terms, self.state == BreakerState::HalfOpen);
        let log = &mut self.calls[signal as usize];
        log.retain(|&(time, _)| on_trial || now.since(time) < terms.window);
        match log.back_mut() {
            Some((time, calls)) if on_trial || now.since(*time) < terms.window / STEPS => *calls = calls.plus(batch),
            _ => log.push_back((now, batch)),
        }
        let calls = log.iter().fold(Calls::default(), |sum, &(_, calls)| sum.plus(calls));
        if calls.total() < if on_trial { terms.probes } else { terms.min_calls } {
            return false;
        }
        // A hair less, since 0.4 x 5 need not be 2.
        if calls.bad() as f64 >= terms.failures * calls.total() as f64 * (1.0 - 1e-12) {
            let length = self.opened.map_or(terms.open, |(last, _)| (2 * last).min(terms.max_open));
            let tripped_by =
                self.opened.map_or(signal, |(_, first)| if signal.sees_answers() { signal } else { first });
            self.opened = Some((length, tripped_by));
            return self.enter(BreakerState::Open, Cause::Calls(signal, calls), Some(now.after(length)));
        }
        let clears =
            on_trial && (signal.sees_answers() || self.opened.is_some_and(|(_, tripped_by)| tripped_by == signal));
        if on_trial {
            self.calls[signal as usize].clear();
        }
        clears && self.enter(BreakerState::Closed, Cause::Calls(signal, calls), None)
    }
}

impl Signal {
    /// The others see only that a connection is made, which clears a breaker of nothing but their own charge.
    fn sees_answers(self) -> bool {
        matches!(self, Self::Checks | Self::Reports)
    }
}

#[cfg(test)]
mod tests;
