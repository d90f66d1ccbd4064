//! Builds the decision tree for the rules of one run of selectors.
//!
//! Rules that differ in one key get a switch on it. More than a few that differ in several get a group, since a switch
//! on each would need a leaf for every combination. Rules that are too many for a group are first parted by switches.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use indexmap::IndexSet;
use limiter_ebpf::abi::{
    classifier::{Group, GroupLookup, LinkKind, MAX_GROUP_LOOKUPS, MAX_SWITCHES, Step},
    policy::{MAX_RULES_MATCHED, MAX_SERVICES_MATCHED},
};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{
    Matcher,
    candidate::{Candidate, set_of},
    matcher::Clause,
    overlap::most_together,
    partition::Partition,
    steps::Steps,
    terms::Role,
    values::{Key, SetId, Sets},
};
use crate::{compile::words::Words, config::Problem};

/// 64 MiB of tables, and the candidates that may be handled on the way to them, which takes a few seconds.
const MAX_WORDS: usize = 8 << 20;
const MAX_WORK: usize = 30_000_000;
const FEW: usize = 3;

/// The most of each thing that one packet meets. They bound the loops of the packet path.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bounds {
    pub rules: u32,
    pub services: u32,
    pub switches: u32,
    pub group_lookups: u32,
    pub lookup_depth: u32,
    pub has_address_lookups: bool,
    pub has_stateful_ports: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CandidateId(usize);

/// The sets that the terms of some candidates have for each key.
type SetsByKey = BTreeMap<Key, BTreeSet<SetId>>;

pub struct TreeBuilder<'a> {
    matchers: &'a [Matcher<'a>],
    pub words: Words,
    pub sets: Sets,
    pub bounds: Bounds,
    candidates: IndexSet<Candidate, FxBuildHasher>,
    simplified: FxHashMap<Candidate, Option<CandidateId>>,
    partitions: FxHashMap<(Key, Vec<SetId>), Rc<Partition>>,
    /// The steps made so far, each with the most switches that follow from it.
    steps: FxHashMap<Vec<CandidateId>, (Step, u32)>,
    work: usize,
    pub made: Steps,
}

fn too_many_ways() -> Problem {
    let why = "the rules' conditions combine in too many ways for 64 MiB of tables";
    Problem::new(None, format!("{why}; put long lists of addresses in a [[list]], or merge rules with `per`"))
}

impl<'a> TreeBuilder<'a> {
    pub fn new(matchers: &'a [Matcher<'a>], words: Words) -> Self {
        let (sets, bounds, candidates, simplified, partitions, steps, made) = Default::default();
        Self { matchers, words, sets, bounds, candidates, simplified, partitions, steps, work: 0, made }
    }

    pub fn matcher_of(&self, CandidateId(index): CandidateId) -> usize {
        self.candidates[index].matcher
    }

    fn get(&self, CandidateId(index): CandidateId) -> &Candidate {
        &self.candidates[index]
    }

    fn matcher(&self, id: CandidateId) -> &'a Matcher<'a> {
        &self.matchers[self.matcher_of(id)]
    }

    fn add(&mut self, candidate: Candidate) -> CandidateId {
        CandidateId(self.candidates.insert_full(candidate).0)
    }

    /// Gives the candidates of a run of selectors, from the clauses that cover it, which are in order.
    pub fn candidates<'c>(&mut self, clauses: impl Iterator<Item = &'c Clause>) -> Vec<CandidateId> {
        let mut found: Vec<Candidate> = Vec::new();
        for Clause { matcher, role, term, .. } in clauses {
            match (found.last_mut().filter(|last| last.matcher == *matcher), role) {
                (None, Role::Own) => {
                    found.push(Candidate { matcher: *matcher, term: term.clone(), exceptions: Vec::new() })
                }
                (Some(last), Role::Exception) => last.exceptions.push(term.clone()),
                _ => {}
            }
        }
        let simplify = |candidate: Candidate| {
            if let Some(&known) = self.simplified.get(&candidate) {
                return known;
            }
            let id = candidate.clone().simplified(&mut self.sets).map(|simple| self.add(simple));
            *self.simplified.entry(candidate).or_insert(id)
        };
        found.into_iter().filter_map(simplify).collect()
    }

    pub fn step(&mut self, candidates: Vec<CandidateId>) -> Result<Step, Problem> {
        let [_, rules] = self.counted(&candidates);
        // Where too many overlap, the tree can outgrow its bounds before it comes to the leaf that says so.
        let (step, switches) = self.node(candidates, 0).map_err(|problem| {
            let most = (problem.span.is_none() && rules.len() <= Group::TERMS as usize)
                .then(|| self.most_together(&rules, MAX_RULES_MATCHED));
            most.and_then(|count| self.within("rules", &rules, count, MAX_RULES_MATCHED).err()).unwrap_or(problem)
        })?;
        self.bounds.switches = self.bounds.switches.max(switches);
        Ok(step)
    }

    /// Gives the step for these candidates, which lies `depth` switches down, and the most switches from it on.
    fn node(&mut self, mut ids: Vec<CandidateId>, depth: u32) -> Result<(Step, u32), Problem> {
        self.work += ids.len();
        if self.work > MAX_WORK || self.words.words.len() > MAX_WORDS {
            return Err(too_many_ways());
        }
        self.prune(&mut ids);
        let (step, switches) = match self.steps.get(&ids) {
            Some(&known) => known,
            None => {
                let made = self.make(&ids, depth)?;
                *self.steps.entry(ids).or_insert(made)
            }
        };
        if depth + switches > MAX_SWITCHES { Err(too_many_ways()) } else { Ok((step, switches)) }
    }

    /// A drop that is certain settles the packet. Of the drops before it, only those that do more still matter.
    fn prune(&self, ids: &mut Vec<CandidateId>) {
        let is_drop = |id| self.matcher(id).kind == LinkKind::Drop;
        if let Some(last) = ids.iter().position(|&id| is_drop(id) && self.get(id).is_certain()) {
            let certain = ids[last];
            ids.truncate(last + 1);
            ids.retain(|&id| id == certain || self.matcher(id).features != self.matcher(certain).features);
        }
    }

    fn make(&mut self, ids: &[CandidateId], depth: u32) -> Result<(Step, u32), Problem> {
        let mut keys = SetsByKey::new();
        for &(key, set) in ids.iter().flat_map(|&id| self.get(id).terms()).flatten() {
            keys.entry(key).or_default().insert(set);
        }
        let Some((&key, sets)) = keys.iter().rev().max_by_key(|(_, sets)| sets.len()) else {
            return Ok((self.list(ids)?, 0));
        };
        if keys.len() > 1 && !self.are_few(ids, &keys) && self.fits_group(ids, &keys) {
            return Ok((self.group(ids, &keys)?, 0));
        }
        if depth == MAX_SWITCHES { Err(too_many_ways()) } else { self.switch(ids, key, sets, depth) }
    }

    /// Says whether switches on all their keys would have few leaves. Each leaf is a list, which a specialised program
    /// has code for.
    fn are_few(&self, ids: &[CandidateId], keys: &SetsByKey) -> bool {
        let terms = ids.iter().flat_map(|&id| self.get(id).terms()).filter(|term| !term.is_empty());
        terms.count() <= FEW && keys.len() <= FEW
    }

    fn partition(&mut self, key: Key, members: &BTreeSet<SetId>) -> Result<Rc<Partition>, Problem> {
        let known = (key, Vec::from_iter(members.iter().copied()));
        if let Some(partition) = self.partitions.get(&known) {
            return Ok(partition.clone());
        }
        let partition =
            Partition::new(key, &known.1, &self.sets, &mut self.words, MAX_WORK).ok_or_else(too_many_ways)?;
        self.bounds.has_address_lookups |= key.field.is_of_address();
        self.bounds.lookup_depth = self.bounds.lookup_depth.max(partition.trie.depth as u32);
        Ok(self.partitions.entry(known).or_insert(partition.into()).clone())
    }

    fn switch(
        &mut self,
        ids: &[CandidateId],
        key: Key,
        sets: &BTreeSet<SetId>,
        depth: u32,
    ) -> Result<(Step, u32), Problem> {
        let partition = self.partition(key, sets)?;
        let mut by_set: FxHashMap<Option<SetId>, Vec<CandidateId>> = FxHashMap::default();
        ids.iter().for_each(|&id| by_set.entry(set_of(&self.get(id).term, key)).or_default().push(id));
        let (mut results, mut switches) = (vec![Step::END.0; partition.classes.len()], 0);
        for (result, class) in results.iter_mut().zip(&partition.classes).skip((!partition.has_default).into()) {
            let mut inside = Vec::new();
            for &id in class.iter().copied().map(Some).chain([None]).filter_map(|set| by_set.get(&set)).flatten() {
                let candidate = &self.candidates[id.0];
                if candidate.terms().all(|term| set_of(term, key).is_none()) {
                    inside.push(id);
                } else if let Some(rest) = candidate.given(key, |set| class.binary_search(&set).is_ok(), &mut self.sets)
                {
                    inside.push(self.add(rest));
                }
            }
            inside.sort_unstable_by_key(|&id| self.matcher_of(id));
            let (step, below) = self.node(inside, depth + 1)?;
            (*result, switches) = (step.0, switches.max(below));
        }
        let step = Step::switch(partition.lookup(key, &results, &mut self.words));
        self.made.switches.push(step);
        Ok((step, switches + 1))
    }

    /// Gives the services, and the rules that count against the limit. A packet meets no rule beside a plain drop.
    fn counted(&self, ids: &[CandidateId]) -> [Vec<CandidateId>; 2] {
        let limiting = ids.iter().copied().filter(|&id| self.matcher(id).kind != LinkKind::Drop);
        <(_, _)>::into(limiting.partition(|&id| self.matcher(id).kind == LinkKind::Service))
    }

    /// Says whether one group can decide them, and notes its bounds if so.
    fn fits_group(&mut self, ids: &[CandidateId], keys: &SetsByKey) -> bool {
        let terms = ids.iter().flat_map(|&id| self.get(id).terms()).count();
        if terms > Group::TERMS as usize || keys.len() > MAX_GROUP_LOOKUPS as usize {
            return false;
        }
        let [services, rules] = self.counted(ids);
        let services = self.most_together(&services, MAX_SERVICES_MATCHED);
        let rules = self.most_together(&rules, MAX_RULES_MATCHED);
        let fits = services <= MAX_SERVICES_MATCHED && rules <= MAX_RULES_MATCHED;
        if fits {
            self.note(services, rules);
            self.bounds.group_lookups = self.bounds.group_lookups.max(keys.len() as u32);
        }
        fits
    }

    fn most_together(&self, ids: &[CandidateId], enough: u32) -> u32 {
        most_together(&Vec::from_iter(ids.iter().map(|&id| self.get(id))), enough, &self.sets)
    }

    /// Fails if `count` of these, which can match one packet, are more than `most`.
    fn within(&self, noun: &str, ids: &[CandidateId], count: u32, most: u32) -> Result<(), Problem> {
        let Some(&extra) = ids.get(most as usize).filter(|_| count > most) else { return Ok(()) };
        let names = ids.iter().take(20).map(|&id| self.matcher(id).name).collect::<Vec<_>>().join(", ");
        let why = format!("{count} {noun} can match one packet, and the limit is {most}");
        Err(Problem::new(self.matcher(extra).span.clone(), format!("{why}; narrow or merge some of {names}")))
    }

    fn note(&mut self, services: u32, rules: u32) {
        (self.bounds.services, self.bounds.rules) = (self.bounds.services.max(services), self.bounds.rules.max(rules));
    }

    fn group(&mut self, ids: &[CandidateId], keys: &SetsByKey) -> Result<Step, Problem> {
        let terms: Vec<_> = ids.iter().flat_map(|&id| self.get(id).terms()).cloned().collect();
        let mut lookups = Vec::new();
        for (&key, sets) in keys {
            let mut by_set: FxHashMap<SetId, u64> = FxHashMap::default();
            for (bit, set) in terms.iter().enumerate().filter_map(|(bit, term)| Some((bit, set_of(term, key)?))) {
                *by_set.entry(set).or_default() |= 1 << bit;
            }
            let (partition, terms) = (self.partition(key, sets)?, by_set.values().sum::<u64>());
            let failing = |class: &Vec<SetId>| terms - class.iter().map(|set| by_set[set]).sum::<u64>();
            let index = partition.lookup(key, &Vec::from_iter(partition.classes.iter().map(failing)), &mut self.words);
            lookups.push(GroupLookup { terms, index: index.into() });
        }

        let start = self.words.end() + Group::WORDS as u32;
        let (mut links, mut rules, mut position) = ([Step::END.0; Group::TERMS as usize], 0, 0);
        for (&id, before_total) in ids.iter().zip(self.before_total(ids)) {
            position += self.get(id).exceptions.len() as u32;
            let link = Step::grouped_link(self.matcher(id).id, self.matcher(id).kind, start, position);
            links[Group::slot(1 << position) as usize] = if before_total { link.before_total().0 } else { link.0 };
            (rules, position) = (rules | 1 << position, position + 1);
        }
        let group = Group { rules, exceptions: u64::MAX >> (64 - position) & !rules, lookups: lookups.len() as u64 };
        let head = bytemuck::cast::<_, [u64; Group::WORDS]>(group).into_iter().chain(links);
        let step = Step::group(self.words.push(head.chain(bytemuck::cast_slice(&lookups).iter().copied())));
        self.made.groups.push((step, lookups.len()));
        Ok(step)
    }

    /// Says of each whether only buckets lead on from it, to a total that sheds and that every packet here meets.
    fn before_total(&self, ids: &[CandidateId]) -> Vec<bool> {
        let is_total = |&id: &CandidateId| self.matcher(id).is_shedding_total() && self.get(id).is_certain();
        let first = ids.iter().rposition(|&id| !self.matcher(id).shows_room()).map_or(0, |last| last + 1);
        let marked = first..if ids.last().is_some_and(is_total) { ids.len() - 1 } else { 0 };
        (0..ids.len()).map(|index| marked.contains(&index)).collect()
    }

    fn list(&mut self, ids: &[CandidateId]) -> Result<Step, Problem> {
        let [services, rules] = self.counted(ids);
        self.within("services", &services, services.len() as u32, MAX_SERVICES_MATCHED)?;
        self.within("rules", &rules, rules.len() as u32, MAX_RULES_MATCHED)?;
        self.note(services.len() as u32, rules.len() as u32);
        let first = ids.iter().zip(self.before_total(ids)).rev().fold(Step::END, |rest, (&id, before_total)| {
            let Matcher { id, kind, .. } = *self.matcher(id);
            let link = Step::link(id, kind, if rest == Step::END { 0 } else { self.words.push([rest.0]) });
            if before_total { link.before_total() } else { link }
        });
        self.made.lists.extend((!ids.is_empty()).then_some((first, ids.len())));
        Ok(first)
    }
}
