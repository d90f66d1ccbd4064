//! Chooses the steps of a classifier that get code of their own in a specialised program.

use limiter_ebpf::abi::{
    classifier::Step,
    policy::Policy,
    settings::Settings,
    specialisation::{KnownSteps, Specialisation},
};

/// The code is kept to about this many lookups of switches, and as many of groups.
const MOST_LOOKUPS: usize = 32;

#[derive(Clone, Debug, Default)]
pub struct Steps {
    pub(super) switches: Vec<Step>,
    /// Each group comes with the number of its lookups, and each list with its length.
    pub(super) groups: Vec<(Step, usize)>,
    pub(super) lists: Vec<(Step, usize)>,
}

/// Gives the first of some steps whose sizes add up to no more than `most`. It leaves room for one more.
fn first_within(steps: impl Iterator<Item = (Step, usize)>, mut most: usize) -> Vec<Step> {
    let fits = |&(_, size): &(Step, usize)| most.checked_sub(size).map(|rest| most = rest).is_some();
    steps.filter(fits).take(KnownSteps::MAX - 1).map(|(step, _)| step).collect()
}

impl Steps {
    /// Gives the lists that get code of their own. If all have more than `most_rules`, those are the ones that start with
    /// a `busy` rule, by its number, and then the ones that the shared code cannot charge.
    pub fn chosen(&self, most_rules: usize, busy: &[u32]) -> Vec<Step> {
        let all = first_within(self.lists.iter().copied(), most_rules);
        if all.len() == self.lists.len() {
            return all;
        }
        let place =
            |(step, _): &(Step, usize)| busy.iter().position(|&own| step.rule().is_some_and(|id| id.number() == own));
        let mut lists =
            Vec::from_iter(self.lists.iter().copied().filter(|list| place(list).is_some() || list.0.alone().is_none()));
        lists.sort_by_key(|list| place(list).unwrap_or(usize::MAX));
        first_within(lists.into_iter(), most_rules)
    }

    pub fn specialisation(&self, policy: Policy, settings: &Settings, mut lists: Vec<Step>) -> Specialisation {
        let has_others = lists.len() < self.lists.len();
        lists.push(Step::END);
        // Any switch may come at any depth, so each has its code that many times.
        let switches = self.switches.iter().map(|&step| (step, settings.most_switches as usize));
        let switches = first_within(switches, MOST_LOOKUPS);
        let has_all = switches.len() == self.switches.len();
        let groups = first_within(self.groups.iter().copied(), MOST_LOOKUPS);
        Specialisation {
            policy: policy.0,
            switches: KnownSteps::new(if has_all { &switches } else { &[] }, !has_all),
            groups: KnownSteps::new(&groups, false),
            lists: KnownSteps::new(&lists, has_others || !groups.is_empty()),
        }
    }
}
