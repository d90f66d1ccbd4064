//! One `[[rule]]`.

use super::key;
use limiter_ebpf::net::packet::{ACK, SYN};
use serde::{Deserialize, Serialize};
use std::{ops::Range, time::Duration};

use super::{
    Conditions, Limit, Problem, Scope, Traffic,
    section::{Section, boolean, label, variant},
};
use crate::types::{
    text::{quoted, some},
    units::{self, DAY},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub name: String,
    pub scope: Scope,
    pub limit: Limit,
    pub action: RuleAction,
    /// It limits replies too, and so do its bans.
    pub replies: bool,
    pub ban: Option<BanTerms>,
    /// Its name in the fleet's rules, if it is one of those.
    pub published: Option<String>,
    /// The number of the attack that `[protect]` has made it for.
    pub attack: Option<u32>,
    /// This is where it starts in its file.
    pub span: Option<Range<usize>>,
}

/// The actions are in the order in which otherwise equal rules are asked: a dry run first, so that it sees all the
/// traffic.
#[derive(
    Clone,
    Copy,
    Debug,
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
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum RuleAction {
    Observe,
    Reject,
    Drop,
    Challenge,
    Delay,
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
        let action = section.get(key::ACTION, variant)?.unwrap_or(RuleAction::Drop);
        let mut rule = Self {
            name: section.require(key::NAME, "\"dns\"", label(64))?,
            scope: Scope::read(section)?,
            limit: Limit::read(section, action == RuleAction::Delay)?,
            action,
            replies: section.get(key::REPLIES, boolean)?.unwrap_or(false),
            ban: section.section(key::BAN, key::OF_BAN)?.as_ref().map(BanTerms::read).transpose()?,
            published: None,
            attack: None,
            span: section.span(),
        };
        // Spoofed SYNs would use up a limit that sources share.
        if !section.has(key::ACTION) && !rule.limit.per.source && rule.can_count_handshakes() {
            rule.action = RuleAction::Challenge;
        }
        if rule.limit.connections && !rule.scope.has_tcp() && !rule.scope.names_udp() {
            return Err(
                section.problem(key::COUNT, "connections are those of TCP or UDP, and this rule matches neither")
            );
        }
        if rule.limit.connections
            && rule.scope.conditions.tcp_flags.is_some_and(|flags| !flags.hold(flags.set & !ACK | SYN))
        {
            return Err(section.problem(key::TCP_FLAGS, "connections are SYNs without ACK, and no SYN has these flags"));
        }
        Ok(rule)
    }

    fn can_count_handshakes(&self) -> bool {
        let Self { limit, scope, .. } = self;
        limit.connections
            && !limit.is_zero()
            && scope.has_tcp()
            && !scope.all_conditions().any(Conditions::tell_segments_apart)
    }

    /// Says whether it counts a TCP connection when that has proved its address, and not by its SYN.
    pub fn counts_handshakes(&self) -> bool {
        self.action == RuleAction::Challenge && self.can_count_handshakes()
    }

    /// Says whether it drops all that it matches.
    pub fn is_plain_drop(&self) -> bool {
        self.limit.is_zero() && self.action != RuleAction::Observe
    }

    /// Gives the warning for a plain drop that takes in management ports, unless it goes by what their clients would
    /// not send.
    pub fn sparing(&self, management: &[Traffic]) -> Option<String> {
        let ports = some(&Vec::from_iter(self.spared(management)), 15);
        let is_broad = self.limit.is_zero() && self.scope.conditions == Conditions::default();
        (is_broad && !ports.is_empty()).then(|| {
            format!(
                "rule {} spares the management port {ports}; to drop there too, name it in `match` or `unless`",
                quoted(&self.name)
            )
        })
    }

    /// Gives the management ports that its traffic takes in, and that it spares since it does not name them. A plain
    /// drop spares all their packets, and a limit that sources share all but stray segments.
    pub fn spared<'a>(&'a self, management: &'a [Traffic]) -> impl Iterator<Item = &'a Traffic> {
        management.iter().filter(|ports| {
            let Scope { traffic, conditions, .. } = &self.scope;
            let takes_in = traffic.is_empty() || traffic.iter().any(|own| own.overlaps(ports));
            let is_named = self.scope.singles_out(ports) || traffic.contains(ports);
            (self.limit.is_zero() || !self.limit.per.source) && takes_in && conditions.suit(ports.protocol) && !is_named
        })
    }

    /// Says whether it asks nothing that only a first fragment can tell, or that differs from one fragment to the next.
    pub fn meets_every_fragment(&self) -> bool {
        let Scope { traffic, conditions, unless, .. } = &self.scope;
        let asks = conditions.need_header()
            || !(conditions.icmp_types.is_empty() && conditions.states.is_empty() && conditions.lengths.is_empty());
        !asks && unless.is_empty() && !self.limit.connections && traffic.iter().all(|own| own.ports.is_none())
    }
}

impl BanTerms {
    fn read(section: &Section) -> Result<Self, Problem> {
        let lengths = || units::duration(Duration::from_millis(100)..=366 * DAY);
        let after = section.require(key::AFTER, "5000", units::count(1..=1_000_000_000))?;
        if after == 1 {
            return Err(section.problem(key::AFTER, "one spoofed packet would ban its victim; use 2 or more"));
        }
        let within = section.get(key::WITHIN, units::duration(Duration::from_millis(100)..=31 * DAY))?;
        let first = section.get(key::FOR, lengths())?.unwrap_or(Duration::from_secs(60));
        let max = section.get(key::MAX, lengths())?.unwrap_or(first.max(Duration::from_secs(3600)));
        if max < first {
            return Err(section.problem(key::MAX, "it is shorter than the first ban, `for`"));
        }
        Ok(Self { after, within: within.unwrap_or(Duration::from_secs(10)), first, max })
    }
}
