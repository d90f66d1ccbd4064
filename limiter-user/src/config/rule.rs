//! One `[[rule]]`.

use std::{ops::Range, time::Duration};

use super::{
    Limit, Problem, Scope,
    section::{Section, keyword, label},
};
use crate::types::units::{self, DAY};

pub const KEYS: [&str; 20] = [
    "name",
    "match",
    "from",
    "to",
    "except",
    "rate",
    "algorithm",
    "burst",
    "cells",
    "per",
    "ipv4_prefix",
    "ipv6_prefix",
    "count",
    "action",
    "shed",
    "warmup",
    "cold_factor",
    "clock",
    "scope",
    "ban",
];

#[derive(Clone, Debug)]
pub struct Rule {
    pub name: String,
    pub scope: Scope,
    pub limit: Limit,
    pub action: RuleAction,
    pub ban: Option<BanTerms>,
    /// Its name in the fleet's rules, if it is one of those.
    pub published: Option<String>,
    /// Where it starts in its file.
    pub span: Option<Range<usize>>,
}

/// In the order in which otherwise equal rules are asked: a dry run first, so that it sees all the traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RuleAction {
    Observe,
    Reject,
    Drop,
}

const ACTIONS: [(&str, RuleAction); 3] =
    [("observe", RuleAction::Observe), ("reject", RuleAction::Reject), ("drop", RuleAction::Drop)];

impl RuleAction {
    pub fn name(self) -> &'static str {
        ACTIONS[self as usize].0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BanTerms {
    /// This many refusals `within` that time earn a ban.
    pub after: u64,
    pub within: Duration,
    /// The length of a first ban, and the most that repeats double it to.
    pub first: Duration,
    pub max: Duration,
}

impl Rule {
    pub(super) fn read(section: &Section) -> Result<Self, Problem> {
        let rule = Self {
            name: section.require("name", "\"dns\"", label(64))?,
            scope: Scope::read(section)?,
            limit: Limit::read(section)?,
            action: section.get("action", keyword(&ACTIONS))?.unwrap_or(RuleAction::Drop),
            ban: section
                .section("ban", &["after", "within", "for", "max"])?
                .as_ref()
                .map(BanTerms::read)
                .transpose()?,
            published: None,
            span: section.span(),
        };
        if rule.limit.connections && !rule.scope.has_tcp() {
            return Err(section.problem("count", "connections are TCP SYNs, and this rule matches no TCP"));
        }
        Ok(rule)
    }
}

impl BanTerms {
    fn read(section: &Section) -> Result<Self, Problem> {
        let lengths = || units::duration(Duration::from_millis(100)..=366 * DAY);
        let after = section.require("after", "5000", units::count(1..=1_000_000_000))?;
        if after == 1 {
            return Err(section.problem("after", "one spoofed packet would ban its victim; use 2 or more"));
        }
        let within = section.get("within", units::duration(Duration::from_millis(100)..=31 * DAY))?;
        let first = section.get("for", lengths())?.unwrap_or(Duration::from_secs(60));
        let max = section.get("max", lengths())?.unwrap_or(first.max(Duration::from_secs(3600)));
        if max < first {
            return Err(section.problem("max", "it is shorter than the first ban, `for`"));
        }
        Ok(Self { after, within: within.unwrap_or(Duration::from_secs(10)), first, max })
    }
}
