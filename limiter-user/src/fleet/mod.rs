//! Hosts that share blocks, bans, rules and limits through Redis or Valkey.
//!
//! No packet waits for any of this. A thread ([`link`]) talks to the store ([`session`]) four times a second, and
//! hands the daemon what it has read, and takes what the daemon has to send.
//!
//! - Limits: each host [`holder`] reports its demand, and is leased a share in answer ([`lease`]). The answers are
//!   worked out by whichever host gets the turn ([`plan`]), and written in one transaction.
//! - Blocks and bans: each host has a [`replica`] of every record, and the later of an author's two records wins.
//! - Rules: one text, of which the later wins too.
//! - Attacks: each host repeats the signatures that it has found, for as long as their attacks last.
//!
//! What a host needs in order to start without the store is in its [`copy`].

pub mod access;
pub mod copy;
pub mod encoding;
pub mod holder;
pub mod lease;
pub mod link;
pub mod plan;
pub mod replica;
pub mod session;

use std::{fmt, ops::Add, time::Duration};

use serde::{Deserialize, Serialize};

use crate::config::section::label;

/// Milliseconds on the store's clock, the only one that hosts compare.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StoreTime(pub u64);

impl StoreTime {
    pub const NEVER: Self = Self(1 << 53);

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }

    /// Gives a time to order a change by: the present, but after the change that it replaces.
    pub fn following(self, replaced: Option<Self>) -> Self {
        self.max(replaced.map_or(self, |replaced| replaced + Duration::from_millis(1)))
    }

    /// Says whether a change could have this time. One from much later could never be replaced.
    pub fn is_credible(self, now: Self) -> bool {
        self.since(now) < crate::types::units::LONGEST
    }
}

impl Add<Duration> for StoreTime {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_millis() as u64)).min(Self::NEVER)
    }
}

/// Text from another host that is short and safe to print.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Label(String);

impl Label {
    const LONGEST: usize = 200;

    /// Keeps as much of `text` as fits.
    pub fn new(text: &str) -> Self {
        let clean = crate::types::text::printable(text).replace('\n', " ");
        Self(if clean.is_empty() { "-".into() } else { clean.chars().take(Self::LONGEST).collect() })
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Label {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        label(Self::LONGEST)(&text).map(Self)
    }
}

impl fmt::Display for Label {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// The format of a value in the store. The first release wrote none, which reads as zero.
///
/// It goes up only with a change that an earlier release would misread. Such a value then fails to decode there, and
/// is left as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "u32")]
pub struct Format(u32);

impl Format {
    pub const CURRENT: Self = Self(1);

    pub fn is_unversioned(&self) -> bool {
        self.0 == 0
    }
}

impl TryFrom<u32> for Format {
    type Error = &'static str;

    fn try_from(number: u32) -> Result<Self, Self::Error> {
        if number <= Self::CURRENT.0 { Ok(Self(number)) } else { Err("it is from a later limiter") }
    }
}

/// The rules that were last published.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RulesVersion {
    /// It orders the versions, also across a store that has lost them.
    pub time: StoreTime,
    /// Counts them, for people.
    pub version: u32,
    pub text: String,
}
