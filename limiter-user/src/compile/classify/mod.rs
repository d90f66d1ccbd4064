//! Builds the tables that [`limiter_ebpf::stages::classify`] follows.
//!
//! The selectors are cut into runs that the same rules match. Each run gets a decision tree of just those rules'
//! conditions, so the tables grow with the number of rules.

mod candidate;
mod matcher;
mod overlap;
mod partition;
mod steps;
mod terms;
mod tree;
mod values;

use std::collections::BTreeSet;

use limiter_ebpf::{
    abi::{classifier::Step, policy::Bank},
    net::packet::Selector,
};

use self::{terms::selectors, tree::TreeBuilder};
use super::{classes::ListClasses, words::Words};
use crate::config::{Problem, Traffic};
use limiter_ebpf::abi::features::Features;

pub use self::{matcher::Matcher, steps::Steps, tree::Bounds};

pub struct Classifier {
    /// Starts with a step for each selector.
    pub words: Words,
    pub bounds: Bounds,
    pub steps: Steps,
}

/// `matchers` are in the order in which a packet meets them.
pub fn build(
    matchers: &[Matcher],
    management: &[Traffic],
    classes: &ListClasses,
    start: u32,
) -> Result<Classifier, Problem> {
    let mut builder = TreeBuilder::new(matchers, Words { start, words: vec![Step::END.0; Bank::HEADER as usize] });
    let mut clauses = Vec::new();
    for (index, matcher) in matchers.iter().enumerate() {
        clauses.extend(matcher.clauses(index, classes, &mut builder.sets)?);
    }
    let mut edges = Vec::new();
    for (index, clause) in clauses.iter().enumerate() {
        edges.extend([(clause.selectors.start().0, true, index), (clause.selectors.end().0 + 1, false, index)]);
    }
    edges.sort_unstable();

    let (mut active, mut here, mut is_met) = (BTreeSet::new(), 0, vec![false; matchers.len()]);
    for (at, starts, index) in edges {
        if at > here {
            let candidates = builder.candidates(active.iter().map(|&index| &clauses[index]));
            candidates.iter().for_each(|&id| is_met[builder.matcher_of(id)] = true);
            let any =
                |has: &dyn Fn(&Matcher) -> bool| candidates.iter().any(|&id| has(&matchers[builder.matcher_of(id)]));
            let is_guarded = Selector(here).is_syn() && any(&|matcher| matcher.counts_handshakes);
            let marks = (u64::from(any(&|matcher| matcher.needs_state(Selector(here)))) * Step::STATEFUL)
                | (u64::from(is_guarded) * Step::GUARDED);
            let may_delay = any(&|matcher| matcher.features.contains(Features::DELAY));
            builder.bounds.has_stateful_ports |= marks != 0;
            let step = Step(builder.step(candidates)?.0 | marks | (u64::from(may_delay) * Step::DELAYED));
            builder.words.words[here as usize..at as usize].fill(step.0);
            here = at;
        }
        _ = if starts { active.insert(index) } else { active.remove(&index) };
    }
    let mut unmet = matchers.iter().zip(is_met).filter(|(_, is_met)| !is_met);
    unmet.try_for_each(|(matcher, _)| matcher.refuse_unmet())?;

    for (number, traffic) in (1..).zip(management) {
        for range in selectors(traffic) {
            let (Selector(first), Selector(last)) = range.into_inner();
            for word in &mut builder.words.words[first as usize..=last as usize] {
                *word = Step(*word).in_management(number).0;
            }
        }
    }
    Ok(Classifier { words: builder.words, bounds: builder.bounds, steps: builder.made })
}
