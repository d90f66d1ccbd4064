//! `[protect]`, and the rules that it adds to a configuration.

use serde::{Deserialize, Serialize};

use super::{
    Config, Problem, Rule, Texts, key,
    section::{Section, variant},
};
use crate::types::{
    text::quoted,
    units::{Rate, Unit},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Protect {
    pub mode: ProtectMode,
    /// In packets a second.
    pub threshold: Option<f64>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::IntoStaticStr, strum::VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum ProtectMode {
    Enforce,
    Observe,
}

impl Protect {
    pub(super) fn read(section: &Section) -> Result<Self, Problem> {
        let threshold = section.get(key::THRESHOLD, |text| match Rate::parse(text)? {
            Rate { unit: Unit::Bytes, .. } => Err(format!("{} is a bandwidth; give packets, like 20k/s", quoted(text))),
            rate if rate.per_second() < 100.0 => Err("samples show nothing slower than 100/s".into()),
            rate => Ok(rate.per_second()),
        })?;
        Ok(Self { mode: section.get(key::MODE, variant)?.unwrap_or(ProtectMode::Enforce), threshold })
    }
}

impl Config {
    /// Reads the rule against the attack with this number.
    pub fn attack_rule(attack: u32, text: &str) -> Result<Rule, Problem> {
        let rule = Self::read(&Texts::of(text))?
            .rules
            .pop()
            .ok_or_else(|| Problem::new(None, "there is no rule".to_owned()))?;
        Ok(Rule { attack: Some(attack), span: None, ..rule })
    }

    /// Puts the rules against attacks beside the others.
    pub fn add_attack_rules(&mut self, rules: &[Rule]) {
        for rule in rules.iter().filter(|_| self.protect.is_some()) {
            let mut rule = rule.clone();
            while self.rules.iter().any(|other| other.name == rule.name) {
                rule.name.insert_str(0, "protect/");
            }
            self.rules.push(rule);
        }
    }
}
