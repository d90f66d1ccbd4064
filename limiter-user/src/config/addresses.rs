//! Addresses, prefixes, ranges and named lists, as the value of a key.

use std::{fmt, str::FromStr};

use super::{Problem, list, section::Section};
use crate::types::addresses::AddressRange;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Addresses {
    pub ranges: Vec<AddressRange>,
    /// The names of lists, without their `@`.
    pub lists: Vec<String>,
}

/// One word of those.
#[derive(Clone, Debug)]
pub enum AddressOrList {
    Range(AddressRange),
    List(String),
}

impl FromStr for AddressOrList {
    type Err = String;

    fn from_str(word: &str) -> Result<Self, String> {
        if word.starts_with('@') { list::name(word).map(Self::List) } else { word.parse().map(Self::Range) }
    }
}

impl FromIterator<AddressOrList> for Addresses {
    fn from_iter<I: IntoIterator<Item = AddressOrList>>(words: I) -> Self {
        let mut all = Self::default();
        for word in words {
            match word {
                AddressOrList::Range(range) => all.ranges.push(range),
                AddressOrList::List(name) => all.lists.push(name),
            }
        }
        all
    }
}

impl Addresses {
    pub(super) fn read(section: &Section, key: &str) -> Result<Self, Problem> {
        Ok(section.words(key, str::parse::<AddressOrList>)?.into_iter().collect())
    }

    pub fn len(&self) -> usize {
        self.ranges.len() + self.lists.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

/// Shows the first, and how many more there are.
impl fmt::Display for Addresses {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut all =
            self.lists.iter().map(|name| format!("@{name}")).chain(self.ranges.iter().map(|it| it.to_string()));
        formatter.write_str(&all.next().unwrap_or_default())?;
        if self.len() > 1 { write!(formatter, " +{}", self.len() - 1) } else { Ok(()) }
    }
}
