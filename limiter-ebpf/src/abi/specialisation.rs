//! What a specialised program knows of its policy, beyond the settings, the classifier and the rules.
//!
//! No map holds this. The specialiser puts each value that the program reads of it into the code.

use bytemuck::{Pod, Zeroable};

use super::classifier::Step;
use crate::base::{hints::Hint, verifier::reloaded};

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Specialisation {
    /// The [`super::policy::Policy`] that it is for. Under any other, it leaves each packet to the general program.
    pub policy: u64,
    /// The classifier's switches and groups, and the first links of its lists.
    pub switches: KnownSteps,
    pub groups: KnownSteps,
    pub lists: KnownSteps,
}

/// The steps of one kind that have code of their own.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct KnownSteps {
    steps: [Step; KnownSteps::MAX],
    count: u32,
    /// If this is nonzero, the policy has others too, and those share one copy of the code.
    has_others: u32,
}

impl KnownSteps {
    pub const MAX: usize = 16;

    pub fn new(steps: &[Step], has_others: bool) -> Self {
        let mut known = Self { count: steps.len() as u32, has_others: has_others.into(), ..Self::zeroed() };
        known.steps[..steps.len()].copy_from_slice(steps);
        known
    }

    /// Gives `step` as a constant if it is one of them, and otherwise what `other` makes of it.
    #[inline(always)]
    pub fn find(&self, step: Step, other: impl FnOnce() -> Option<Step>) -> Option<Step> {
        for known in self.steps.iter().take(self.count as usize) {
            Hint::Step.give(known.0);
            if *known == step {
                // The compiler would otherwise go on with `step`, which it knows to be the same.
                return Some(*reloaded(known));
            }
            Hint::Step.give(Hint::ANY);
        }
        (self.has_others != 0).then(other)?
    }
}
