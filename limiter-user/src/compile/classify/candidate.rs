//! A rule that a packet may still match, with what is left to test.

use std::collections::BTreeMap;

use super::values::{Key, SetId, Sets, Values};

/// It holds for a packet whose every key has a value in the set. The keys are in order.
pub type Term = Vec<(Key, SetId)>;

pub fn set_of(term: &Term, key: Key) -> Option<SetId> {
    term.iter().find(|(own, _)| *own == key).map(|&(_, set)| set)
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Candidate {
    pub matcher: usize,
    pub term: Term,
    pub exceptions: Vec<Term>,
}

impl Candidate {
    pub fn terms(&self) -> impl Iterator<Item = &Term> {
        self.exceptions.iter().chain([&self.term])
    }

    /// Says whether every packet that gets here matches it.
    pub fn is_certain(&self) -> bool {
        self.term.is_empty() && self.exceptions.is_empty()
    }

    /// Gives it with as few exceptions and tests as are easy to find, or `None` if it can never match.
    pub fn simplified(mut self, sets: &mut Sets) -> Option<Self> {
        loop {
            self.term.retain(|&(key, set)| !Values::all(key.field).is_within(&sets[set]));
            if self.term.iter().any(|&(_, set)| sets[set].is_empty()) {
                return None;
            }
            // An exception on one key takes its values out of the rule's own.
            let mut folded: BTreeMap<Key, Vec<SetId>> = BTreeMap::new();
            for mut exception in std::mem::take(&mut self.exceptions) {
                let own = |key: Key| set_of(&self.term, key).map(|set| &sets[set]);
                if !exception.iter().all(|&(key, set)| sets[set].overlaps(own(key).unwrap_or(&sets[set]))) {
                    continue;
                }
                exception.retain(|&(key, set)| !own(key).unwrap_or(&Values::all(key.field)).is_within(&sets[set]));
                match exception[..] {
                    [] => return None,
                    [(key, set)] => folded.entry(key).or_default().push(set),
                    _ => self.exceptions.push(exception),
                }
            }
            if folded.is_empty() {
                self.exceptions.sort_unstable();
                self.exceptions.dedup();
                return Some(self);
            }
            for (key, excepted) in folded {
                let own = set_of(&self.term, key).unwrap_or_else(|| sets.id(Values::all(key.field)));
                self.term.retain(|&(other, _)| other != key);
                self.term.push((key, sets.without(own, excepted)));
            }
            self.term.sort_unstable();
        }
    }

    /// Gives what is left of it once a key's value is known to lie in just the sets for which `holds` is true.
    pub fn given(&self, key: Key, holds: impl Fn(SetId) -> bool, sets: &mut Sets) -> Option<Self> {
        let rest = |term: &Term| {
            let others = term.iter().copied().filter(|&(other, _)| other != key);
            set_of(term, key).is_none_or(&holds).then(|| others.collect())
        };
        let exceptions = self.exceptions.iter().filter_map(rest).collect();
        Self { matcher: self.matcher, term: rest(&self.term)?, exceptions }.simplified(sets)
    }
}
