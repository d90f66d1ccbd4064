//! Numbers the combinations of named lists that addresses are in, so that one lookup answers for all the lists.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
};

use indexmap::IndexSet;
use limiter_ebpf::abi::policy::ListClass;
use rustc_hash::{FxBuildHasher, FxHashMap};

/// The classes that each list's addresses have.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ListClasses(BTreeMap<String, Vec<RangeInclusive<u32>>>);

impl ListClasses {
    /// Takes lists to have no address in common, for a check that does not read them.
    pub fn apart(names: BTreeSet<String>) -> Self {
        Self((1..).zip(names).map(|(class, name)| (name, vec![class..=class])).collect())
    }

    /// Gives `None` for a list that has not been loaded.
    pub fn of(&self, name: &str) -> Option<&[RangeInclusive<u32>]> {
        self.0.get(name).map(Vec::as_slice)
    }
}

/// Follows a sweep over the addresses, as lists begin and cease to hold them.
pub struct ClassNumbers {
    /// The numbers of the lists in each combination that has come up, even between two changes at one address.
    combinations: IndexSet<Vec<u16>, FxBuildHasher>,
    transitions: FxHashMap<(usize, u16), usize>,
    current: usize,
    /// The combinations that addresses have, by class.
    classes: IndexSet<usize, FxBuildHasher>,
}

impl Default for ClassNumbers {
    fn default() -> Self {
        let (combinations, classes) = ([Vec::new()].into_iter().collect(), [0].into_iter().collect());
        Self { combinations, transitions: FxHashMap::default(), current: 0, classes }
    }
}

impl ClassNumbers {
    /// Notes that a list begins or ceases to hold the addresses from here on.
    pub fn toggle(&mut self, list: u16) {
        self.current = *self.transitions.entry((self.current, list)).or_insert_with(|| {
            let mut lists = self.combinations[self.current].clone();
            match lists.binary_search(&list) {
                Ok(at) => _ = lists.remove(at),
                Err(at) => lists.insert(at, list),
            }
            self.combinations.insert_full(lists).0
        });
    }

    pub fn class(&mut self) -> ListClass {
        ListClass(if self.current == 0 { 0 } else { self.classes.insert_full(self.current).0 as u32 })
    }

    /// `names` are those of the lists, by number.
    pub fn finish(self, names: &[String]) -> ListClasses {
        let mut of_list = vec![Vec::new(); names.len()];
        for (class, &combination) in (0..).zip(&self.classes) {
            self.combinations[combination].iter().for_each(|&list| of_list[usize::from(list)].push(class..=class));
        }
        ListClasses(names.iter().cloned().zip(of_list).collect())
    }
}
