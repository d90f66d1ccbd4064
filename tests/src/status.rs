//! The output of `limiter status --json` and `limiter list --json`, as an outside program would read it.

use std::collections::BTreeMap;

use serde::Deserialize;

#[derive(Debug, Deserialize)]
pub struct Status {
    pub passed: Count,
    pub dropped: Count,
    pub interfaces: Vec<Interface>,
    #[serde(default)]
    pub specialised: bool,
    pub rules: Vec<Rule>,
    pub reasons: BTreeMap<String, Count>,
    pub lists: Lists,
    pub services: Vec<Breaker>,
    pub dependencies: Vec<Breaker>,
    pub degrade: Degrade,
}

/// A service or a dependency.
#[derive(Clone, Debug, Deserialize)]
pub struct Breaker {
    pub name: String,
    pub state: String,
    pub cause: String,
    pub shed: bool,
    pub refused: u64,
    #[serde(default)]
    pub addresses: Vec<Address>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Address {
    pub state: String,
    pub cause: String,
}

#[derive(Debug, Deserialize)]
pub struct Degrade {
    pub level: String,
    pub cause: String,
}

#[derive(Debug, Deserialize)]
pub struct Lists {
    pub allows: u64,
    pub blocks: u64,
    pub bans: u64,
}

/// A line of `list`.
#[derive(Debug, Deserialize)]
pub struct Row {
    pub kind: String,
    pub address: Option<String>,
    pub entries: u64,
    pub origin: String,
    pub reason: Option<String>,
    pub expires_in: Option<f64>,
    pub expires_at: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
pub struct Count {
    pub packets: u64,
    pub bytes: u64,
}

#[derive(Debug, Deserialize)]
pub struct Interface {
    pub name: String,
    pub mode: String,
}

#[derive(Debug, Deserialize)]
pub struct Rule {
    pub name: String,
    pub passed: Count,
    pub limited: Count,
    pub table: Table,
}

#[derive(Debug, Deserialize)]
pub struct Table {
    pub slots: u64,
    pub evicted: u64,
}

impl Status {
    #[track_caller]
    pub fn rule(&self, name: &str) -> &Rule {
        let rule = self.rules.iter().find(|rule| rule.name == name);
        rule.unwrap_or_else(|| panic!("no rule {name:?} among {:?}", self.rule_names()))
    }

    #[track_caller]
    pub fn breaker(&self, name: &str) -> &Breaker {
        let breaker = self.services.iter().chain(&self.dependencies).find(|breaker| breaker.name == name);
        breaker.unwrap_or_else(|| panic!("no service or dependency {name:?} in {self:?}"))
    }

    pub fn rule_names(&self) -> Vec<&str> {
        self.rules.iter().map(|rule| rule.name.as_str()).collect()
    }
}

impl Rule {
    /// The packets passed and the packets limited.
    pub fn packets(&self) -> (u64, u64) {
        (self.passed.packets, self.limited.packets)
    }
}
