//! The question and the answer of `limiter why`.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::config::{Conditions, RuleAction, Traffic, edit::Keys};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Question {
    pub source: IpAddr,
    /// The traffic, as in a rule's `match`. With none, a packet is tried for each kind of traffic that the rules name.
    pub traffic: Option<String>,
    pub destination: Option<IpAddr>,
    /// The rest of the packet, as a rule's conditions would give it.
    #[serde(default)]
    pub conditions: Keys,
    /// A TCP packet belongs to an open connection, and so is no SYN.
    pub established: bool,
}

impl Question {
    /// Reads what it says of the packet.
    pub fn packet(&self) -> Result<(Vec<Traffic>, Conditions), String> {
        let traffic = self.traffic.as_deref().map(Traffic::parse).transpose()?.unwrap_or_default();
        Conditions::of_flags(&self.conditions, &traffic)
            .map(|conditions| (traffic, conditions))
            .map_err(|why| why.message)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    pub source: IpAddr,
    /// This is a drop if any of the packets would be dropped.
    pub verdict: Decision,
    pub packets: Vec<Fate>,
    /// Kinds of traffic that the rules name and that were left out.
    pub untried: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fate {
    pub traffic: String,
    pub destination: IpAddr,
    pub verdict: Decision,
    /// The reason, by its name in `status`.
    pub reason: String,
    /// The rule that refuses it.
    pub rule: Option<String>,
    /// The list, ban or rule that decides, in words.
    pub because: String,
    pub rules: Vec<Allowance>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Allowance {
    pub name: String,
    pub limit: String,
    pub action: RuleAction,
    /// What could be sent at once, now and after a long rest.
    pub left: u64,
    pub of: u64,
    /// This is `packets`, `connections` or `bytes`.
    pub unit: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "UPPERCASE")]
pub enum Decision {
    Pass,
    Drop,
}
