//! What `limiter status` reports. Its JSON form is part of the interface.

use std::{collections::BTreeMap, fmt, net::SocketAddr, time::Duration};

use limiter_ebpf::abi::verdict::Reason;
use serde::{Deserialize, Serialize};

use crate::{
    breakers::{breaker::BreakerState, degrade::Level},
    config::{Config, ProtectMode, RuleAction},
    protect::AttackReport,
    state::{
        layout::Layout,
        totals::{Count, Totals},
    },
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub passed: Count,
    pub dropped: Count,
    pub passed_per_second: Count,
    pub dropped_per_second: Count,
    pub reasons: BTreeMap<String, Count>,
    pub interfaces: Vec<InterfaceStatus>,
    /// A program that is specialised for the policy is in force. That takes a moment after each change.
    #[serde(default)]
    pub specialised: bool,
    pub rules: Vec<RuleStatus>,
    pub lists: ListStatus,
    /// The list files that could not be read when the daemon started.
    #[serde(default)]
    pub failed_lists: Vec<FailedList>,
    #[serde(default)]
    pub named_lists: Vec<NamedListStatus>,
    pub services: Vec<BreakerStatus>,
    pub dependencies: Vec<BreakerStatus>,
    pub degrade: DegradeStatus,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fleet: Option<FleetStatus>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub protect: Option<ProtectStatus>,
    /// The attacks that are active. Without `[protect]`, they are looked for only while `top` or `suggest` runs.
    #[serde(default)]
    pub attacks: Vec<AttackReport>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ProtectStatus {
    pub mode: ProtectMode,
    /// The number of attacks that there have ever been.
    pub attacks: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FleetStatus {
    pub name: String,
    pub store: String,
    pub connected: bool,
    pub error: Option<String>,
    /// The number of hosts, when this one last heard.
    pub size: u16,
    /// The version of the published rules in force, or zero, and why that is not the latest.
    pub version: u32,
    pub problem: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InterfaceStatus {
    pub name: String,
    pub mode: InterfaceMode,
    /// This is why it is not native.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::IntoStaticStr, strum::VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum InterfaceMode {
    Native,
    Generic,
    Tc,
    /// The interface is missing, or cannot be limited.
    Detached,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuleStatus {
    pub name: String,
    #[serde(rename = "match")]
    pub scope: String,
    /// The next four, in words.
    pub limit: String,
    pub rate: String,
    pub algorithm: String,
    pub burst: Option<u64>,
    pub per: Vec<String>,
    pub action: RuleAction,
    pub passed: Count,
    pub limited: Count,
    pub passed_per_second: Count,
    pub limited_per_second: Count,
    pub table: TableStatus,
    /// The seconds until a `set --for` undoes itself, or until a rule against an attack is lifted if no more comes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires_in: Option<f64>,
    /// It is one of the fleet's rules.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub published: bool,
    /// The number of the attack that it is against.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attack: Option<u32>,
    /// This host's part of a fleet's total.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub share: Option<f64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TableStatus {
    pub slots: u32,
    /// It has more keys than slots and cannot grow, so the keys that it forgets are limited together.
    #[serde(default)]
    pub overflowing: bool,
    /// Active entries that were evicted from the table.
    pub evicted: u64,
    pub evicted_per_second: u64,
    /// Times that an offender's report had to wait for room in the queue to the daemon.
    pub reports_delayed: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListStatus {
    pub allows: usize,
    pub blocks: usize,
    pub bans: usize,
    /// The number of offenders that there was no room to ban.
    pub bans_refused: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NamedListStatus {
    pub name: String,
    /// Its file or its URL.
    pub source: Option<String>,
    pub entries: usize,
    /// Otherwise it, or a list that it takes in, has no contents yet.
    pub loaded: bool,
    /// For a list that is refreshed, the seconds since that last succeeded.
    pub age: Option<f64>,
    /// That is more than three intervals ago, or never.
    pub stale: bool,
    /// This is why the last refresh failed.
    pub error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FailedList {
    pub file: String,
    pub error: String,
    /// Its last good copy is in force. Otherwise it is left out.
    pub uses_copy: bool,
}

impl fmt::Display for FailedList {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let outcome = if self.uses_copy { "its last good copy is in force" } else { "it is left out" };
        write!(formatter, "list {} failed to load, so {outcome} until a reload: {}", self.file, self.error)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BreakerStatus {
    pub name: String,
    /// For a dependency, this is the state of the address which is best off.
    pub state: BreakerState,
    pub cause: String,
    /// The seconds until it is next half open, or until a command ends.
    pub expires_in: Option<f64>,
    pub shed: bool,
    /// Packets to a service, or calls to a dependency.
    pub refused: u64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<AddressStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AddressStatus {
    pub address: Option<SocketAddr>,
    pub state: BreakerState,
    pub cause: String,
    pub expires_in: Option<f64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DegradeStatus {
    pub level: Level,
    pub cause: String,
}

/// The counters now, and a moment ago for the rates.
#[derive(Clone, Copy, Debug)]
pub struct Reading<'a> {
    pub now: &'a Totals,
    pub before: &'a Totals,
    pub elapsed: Duration,
}

impl Reading<'_> {
    fn per_second(&self, amount: u64) -> u64 {
        if self.elapsed.is_zero() { 0 } else { (amount as f64 / self.elapsed.as_secs_f64()).round() as u64 }
    }

    fn rate(&self, count: Count) -> Count {
        Count { packets: self.per_second(count.packets), bytes: self.per_second(count.bytes) }
    }
}

impl Status {
    /// Gives the part that comes from the rules and the counters.
    pub fn new(config: &Config, layout: &Layout, reading: Reading) -> Self {
        let Reading { now, before, .. } = reading;
        let rules = config.rules.iter().filter_map(|rule| {
            let place = layout.rules.get(&rule.name)?;
            let (total, recent) =
                (now.rule(place.id).since(place.baseline), now.rule(place.id).since(before.rule(place.id)));
            Some(RuleStatus {
                name: rule.name.clone(),
                scope: rule.scope.summary(),
                limit: rule.limit.to_string(),
                rate: rule.limit.rate.to_string(),
                algorithm: rule.limit.algorithm.name().into(),
                burst: rule.limit.algorithm.burst(),
                per: rule.limit.per.names().into_iter().map(Into::into).collect(),
                action: rule.action,
                passed: total.passed,
                limited: total.limited,
                passed_per_second: reading.rate(recent.passed),
                limited_per_second: reading.rate(recent.limited),
                table: TableStatus {
                    slots: place.slots(),
                    overflowing: place.shapes.overflows,
                    evicted: total.evicted,
                    evicted_per_second: reading.per_second(recent.evicted),
                    reports_delayed: total.unreported,
                },
                expires_in: None,
                published: rule.published.is_some(),
                attack: rule.attack,
                share: None,
            })
        });
        Self {
            passed: now.passed(),
            dropped: now.dropped(),
            passed_per_second: reading.rate(now.passed().since(before.passed())),
            dropped_per_second: reading.rate(now.dropped().since(before.dropped())),
            reasons: Reason::ALL.iter().map(|&reason| (reason.name().into(), now.reason(reason))).collect(),
            rules: rules.collect(),
            ..Self::default()
        }
    }
}
