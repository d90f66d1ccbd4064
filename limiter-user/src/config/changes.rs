//! What differs between two configurations.

use std::{collections::BTreeMap, fmt, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::Config;
use crate::types::text::some;

/// The names of one kind of thing, each in order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Changes {
    pub added: Vec<String>,
    pub changed: Vec<String>,
    pub removed: Vec<String>,
}

impl Changes {
    /// Says whether this name is added or changed.
    pub fn touch(&self, name: &String) -> bool {
        self.added.binary_search(name).or(self.changed.binary_search(name)).is_ok()
    }

    fn between<T: PartialEq>(old: &[T], new: &[T], name: fn(&T) -> &String) -> Self {
        let [old, new] = [old, new].map(|all| BTreeMap::from_iter(all.iter().map(|own| (name(own), own))));
        let names = |all: &BTreeMap<&String, &T>, others: &BTreeMap<&String, &T>, test: fn(&T, Option<&T>) -> bool| {
            let found = all.iter().filter(|&(name, own)| test(own, others.get(name).copied()));
            found.map(|(&name, _)| name.clone()).collect()
        };
        Self {
            added: names(&new, &old, |_, other| other.is_none()),
            changed: names(&new, &old, |own, other| other.is_some_and(|other| other != own)),
            removed: names(&old, &new, |_, other| other.is_none()),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConfigChanges {
    pub rules: Changes,
    pub services: Changes,
    pub dependencies: Changes,
    pub lists: Changes,
    /// The list files whose contents differ.
    pub files: Vec<PathBuf>,
    /// Some top-level key differs, or `[degrade]`, `[fleet]` or `[protect]` does.
    pub settings: bool,
}

impl ConfigChanges {
    pub fn between(old: &Config, new: &Config) -> Self {
        let [old, new] = [old, new].map(Config::without_spans);
        let settings = |config: &Config| {
            let (rules, services, dependencies, lists) = Default::default();
            Config { rules, services, dependencies, lists, ..config.clone() }
        };
        Self {
            rules: Changes::between(&old.rules, &new.rules, |rule| &rule.name),
            services: Changes::between(&old.services, &new.services, |service| &service.name),
            dependencies: Changes::between(&old.dependencies, &new.dependencies, |dependency| &dependency.name),
            lists: Changes::between(&old.lists, &new.lists, |list| &list.name),
            files: Vec::new(),
            settings: settings(&old) != settings(&new),
        }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// Shows a line for each kind of change, each after a line feed.
impl fmt::Display for ConfigChanges {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { rules, services, dependencies, lists, files, settings } = self;
        for (noun, changes) in
            [("rules", rules), ("services", services), ("dependencies", dependencies), ("lists", lists)]
        {
            for (verb, names) in
                [("added", &changes.added), ("changed", &changes.changed), ("removed", &changes.removed)]
            {
                if !names.is_empty() {
                    write!(formatter, "\n  {noun} {verb}: {}", some(names, 100).replace(',', ", "))?;
                }
            }
        }
        files.iter().try_for_each(|path| write!(formatter, "\n  new contents: {}", path.display()))?;
        formatter.write_str(if *settings { "\n  settings changed" } else { "" })
    }
}

impl Config {
    /// Gives all but where things stand in the text.
    pub fn without_spans(&self) -> Self {
        let mut config = self.clone();
        config.rules.iter_mut().for_each(|rule| rule.span = None);
        config.services.iter_mut().for_each(|service| service.span = None);
        config.lists.iter_mut().for_each(|list| list.span = None);
        config
    }
}
