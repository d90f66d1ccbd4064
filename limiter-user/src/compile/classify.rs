//! Builds the tables that [`limiter_ebpf::stages::classify`] follows.
//!
//! Each of the three things that rules match on is cut into classes: runs of ports or addresses that the same rules
//! match. A packet's rules are the intersection of its three classes, and every intersection that can occur is worked
//! out here, once.

use std::ops::{Range, RangeInclusive};

use limiter_ebpf::{
    abi::{
        features::Features,
        policy::{Bank, LinkKind, MAX_RULES_MATCHED, MAX_SERVICES_MATCHED, Side, Step},
        verdict::RuleId,
    },
    collections::trie::Trie,
    net::{
        address::{Address, Family},
        packet::{self, Selector},
    },
};
use rustc_hash::FxHashMap;

use super::{
    trie::{self, Span},
    words::Words,
};
use crate::{
    config::{Problem, Protocol, Rule, Scope, Service, Traffic},
    types::addresses::AddressRange,
};

/// 64 MiB of tables. A thousand rules that each have their own port, source and destination need a quarter of it.
const MAX_WORDS: usize = 8 << 20;

/// A service or a rule, in the order in which a packet meets them.
pub struct Matcher<'a> {
    pub id: RuleId,
    pub kind: LinkKind,
    features: Features,
    name: &'a str,
    span: &'a Option<Range<usize>>,
    scope: &'a Scope,
    /// The selectors that concern it, of those in its scope.
    concerns: Vec<RangeInclusive<Selector>>,
}

const EVERYTHING: RangeInclusive<Selector> = Selector(0)..=Selector(Selector::COUNT - 1);
const SYNS: RangeInclusive<Selector> = Selector::syn(0)..=Selector::syn(u16::MAX);

impl<'a> Matcher<'a> {
    pub fn rule(Rule { name, span, scope, limit, .. }: &'a Rule, features: Features) -> Self {
        let concerns = vec![if limit.connections { SYNS } else { EVERYTHING }];
        let kind = if Features::INLINE.contains(features) { LinkKind::Inline } else { LinkKind::Other };
        Self { id: RuleId(0), kind, features, name, span, scope, concerns }
    }

    /// Says whether it is a bucket whose room can be told without a charge.
    fn shows_room(&self) -> bool {
        !self.features.intersects(Features::SERVICE | Features::WINDOW | Features::WARMUP | Features::FLEET)
    }

    fn is_shedding_total(&self) -> bool {
        self.features.contains(Features::TOTAL | Features::SHEDDING) && !self.features.contains(Features::OBSERVE)
    }

    /// Of TCP, a service without caps sees only the SYNs, so its open connections cost nothing.
    pub fn service(service @ Service { name, span, scope, .. }: &'a Service) -> Self {
        let tcp = if service.is_capped() { Selector::tcp(0)..=*SYNS.end() } else { SYNS };
        let others = [0..=packet::TCP - 1, packet::TCP + 1..=u8::MAX]
            .map(|all| Selector::portless(*all.start())..=Selector::portless(*all.end()));
        let concerns = [Selector::udp(0)..=Selector::udp(u16::MAX), tcp].into_iter().chain(others).collect();
        Self { id: RuleId(0), kind: LinkKind::Service, features: Features::SERVICE, name, span, scope, concerns }
    }
}

pub struct Classifier {
    /// Starts with a step for each selector.
    pub words: Words,
    pub sources: Trie,
    pub destinations: Trie,
    /// The most rules, and the most services, that one packet matches.
    pub depth: u32,
    pub services: u32,
}

pub fn build(members: &[Matcher], management: &[Traffic], start: u32) -> Result<Classifier, Problem> {
    let mut words = Words { start, words: vec![Step::END.0; Bank::HEADER as usize] };
    let destinations = Classes::new(&mut words, members, |scope| (&scope.to, &[]));
    let sources = Classes::new(&mut words, members, |scope| (&scope.from, &scope.except));
    let (source_trie, destination_trie) = (sources.trie, destinations.trie);
    let sides = [destinations, sources];
    let mut builder = StepBuilder { members, words, sides: &sides, known: Default::default(), depth: 0, services: 0 };

    let mut marks = Vec::new();
    for (index, Matcher { scope, concerns, .. }) in members.iter().enumerate() {
        let mut ranges: Vec<_> = scope.traffic.iter().flat_map(selectors).collect();
        ranges.extend(scope.traffic.is_empty().then_some(EVERYTHING));
        let pairs = ranges.iter().flat_map(|range| concerns.iter().map(move |concern| (range, concern)));
        let clipped =
            pairs.map(|(range, concern)| (range.start().max(concern.start()), range.end().min(concern.end())));
        for (first, last) in clipped.filter(|(first, last)| first <= last) {
            marks.push(Mark { first: first.0.into(), last: last.0.into(), member: index, weight: 1 });
        }
    }
    let mut runs = Vec::new();
    sweep(marks, vec![0; members.len()], |first, last, set| runs.push((first, last, builder.step(set.clone(), 0))));
    for (first, last, step) in runs {
        let end = last.min((Selector::COUNT - 1).into()) as usize + 1;
        builder.words.words[first as usize..end].fill(step?.0);
    }

    for (number, traffic) in (1..).zip(management) {
        for range in selectors(traffic) {
            for word in &mut builder.words.words[range.start().0 as usize..=range.end().0 as usize] {
                *word = Step(*word).in_management(number).0;
            }
        }
    }
    Ok(Classifier {
        words: builder.words,
        sources: source_trie,
        destinations: destination_trie,
        depth: builder.depth,
        services: builder.services,
    })
}

fn selectors(traffic: &Traffic) -> Vec<RangeInclusive<Selector>> {
    let portless = |protocol| Selector::portless(protocol)..=Selector::portless(protocol);
    let (first, last) = traffic.ports.clone().unwrap_or(0..=u16::MAX).into_inner();
    let ports = |selector: fn(u16) -> Selector| selector(first)..=selector(last);
    let (mut ranges, protocol) = match traffic.protocol {
        Protocol::Udp => (vec![ports(Selector::udp)], packet::UDP),
        Protocol::Tcp => (vec![ports(Selector::tcp), ports(Selector::syn)], packet::TCP),
        Protocol::Icmp => (vec![portless(packet::ICMPV6), Selector::TOO_BIG_V4..=Selector::TOO_BIG_V6], packet::ICMP),
        Protocol::Other(packet::VRRP) => (vec![Selector::VRRP_ON_LINK..=Selector::VRRP_ON_LINK], packet::VRRP),
        Protocol::Other(protocol) => (Vec::new(), protocol),
    };
    ranges.extend(traffic.ports.is_none().then(|| portless(protocol)));
    ranges
}

/// A bit for each member.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct MemberSet(Vec<u64>);

impl MemberSet {
    fn of(included: impl ExactSizeIterator<Item = bool>) -> Self {
        let mut set = Self(vec![0; included.len().div_ceil(64)]);
        included.enumerate().for_each(|(member, on)| set.put(member, on));
        set
    }

    fn put(&mut self, member: usize, on: bool) {
        self.0[member / 64] = self.0[member / 64] & !(1 << (member % 64)) | u64::from(on) << (member % 64);
    }

    fn and<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = u64> + Clone + 'a {
        self.0.iter().zip(&other.0).map(|(ours, theirs)| ours & theirs)
    }

    fn members(&self) -> impl Iterator<Item = usize> {
        let used = self.0.iter().enumerate().filter(|(_, word)| **word != 0);
        used.flat_map(|(index, word)| (0..64).filter(move |bit| word >> bit & 1 != 0).map(move |bit| index * 64 + bit))
    }
}

/// Adds `weight` to a member's score from `first` to `last`. A member matches where its score is positive.
struct Mark {
    first: u128,
    last: u128,
    member: usize,
    weight: i64,
}

/// Calls `run` for each stretch in which the matching members stay the same, from zero upwards.
fn sweep(marks: Vec<Mark>, mut scores: Vec<i64>, mut run: impl FnMut(u128, u128, &MemberSet)) {
    let ends = |mark: &Mark| [(Some(mark.first), mark.weight), (mark.last.checked_add(1), -mark.weight)];
    let edges = |mark: Mark| ends(&mark).into_iter().filter_map(move |(at, by)| Some((at?, mark.member, by)));
    let mut edges: Vec<_> = marks.into_iter().flat_map(edges).collect();
    edges.sort_unstable();
    let mut set = MemberSet::of(scores.iter().map(|&score| score > 0));
    let mut here = 0;
    for (at, member, by) in edges {
        if at > here {
            run(here, at - 1, &set);
            here = at;
        }
        scores[member] += by;
        set.put(member, scores[member] > 0);
    }
    run(here, u128::MAX, &set);
}

/// The classes of source or of destination addresses. Class 0 is every address that no rule names.
struct Classes {
    trie: Trie,
    matching: Vec<MemberSet>,
    /// The members that name an address on this side.
    selective: MemberSet,
}

impl Classes {
    /// `named` gives the addresses that a scope takes in, and those that it leaves out.
    fn new(words: &mut Words, members: &[Matcher], named: fn(&Scope) -> (&[AddressRange], &[AddressRange])) -> Self {
        let named: Vec<_> = members.iter().map(|member| named(member.scope)).collect();
        let open = named.iter().map(|(included, _)| included.is_empty());
        let mut matching = vec![MemberSet::of(open.clone())];
        let mut numbers = FxHashMap::from_iter([(matching[0].clone(), 0)]);
        let spans = Family::BOTH.map(|family| {
            let mut marks = Vec::new();
            for (member, (included, excluded)) in named.iter().enumerate() {
                for (ranges, weight) in [(included, 1), (excluded, -1 << 32)] {
                    let ranges = ranges.iter().filter(|range| range.family == family);
                    marks.extend(ranges.map(|range| Mark {
                        first: range.first.bits(),
                        last: range.last.bits(),
                        member,
                        weight,
                    }));
                }
            }
            let mut spans = Vec::new();
            sweep(marks, open.clone().map(i64::from).collect(), |first, last, set| {
                let value = *numbers.entry(set.clone()).or_insert_with(|| {
                    matching.push(set.clone());
                    matching.len() as u32 - 1
                });
                trie::append(
                    &mut spans,
                    Span { first: Address::from_bits(first), last: Address::from_bits(last), value },
                );
            });
            spans
        });
        let selective = MemberSet::of(named.iter().map(|(included, excluded)| included.len() + excluded.len() > 0));
        Self { trie: trie::build(words, &spans), matching, selective }
    }
}

struct StepBuilder<'a> {
    members: &'a [Matcher<'a>],
    words: Words,
    /// Destinations, then sources.
    sides: &'a [Classes; 2],
    /// The steps made so far: before each side, and after both.
    known: [FxHashMap<MemberSet, Step>; 3],
    depth: u32,
    services: u32,
}

impl StepBuilder<'_> {
    /// Gives the step for a packet that may match `set`, and that has been told apart by `side` of the sides.
    fn step(&mut self, set: MemberSet, side: usize) -> Result<Step, Problem> {
        if let Some(&step) = self.known[side].get(&set) {
            return Ok(step);
        }
        let step = match self.sides.get(side) {
            None => self.list(&set)?,
            Some(classes) if classes.trie.depth == 0 || set.and(&classes.selective).all(|word| word == 0) => {
                self.step(MemberSet(set.and(&classes.matching[0]).collect()), side + 1)?
            }
            Some(classes) => Step::by([Side::Destination, Side::Source][side], self.table(&set, classes, side)?),
        };
        self.known[side].insert(set, step);
        Ok(step)
    }

    fn table(&mut self, set: &MemberSet, classes: &Classes, side: usize) -> Result<u32, Problem> {
        let table = self.words.zeroes(classes.matching.len());
        if self.words.words.len() > MAX_WORDS {
            let why = "the rules' ports, sources and destinations combine in too many ways for 64 MiB of tables";
            return Err(Problem::new(
                None,
                format!("{why}; with `per`, one rule can serve many ports or destinations"),
            ));
        }
        // Where each rule has its own port, a set has few members, and so only a word or two can differ.
        let used: Vec<_> = (0..set.0.len()).filter(|&index| set.0[index] != 0).collect();
        let alike =
            |a: &MemberSet, b: &MemberSet| used.iter().all(|&index| (a.0[index] ^ b.0[index]) & set.0[index] == 0);
        let mut previous: Option<(&MemberSet, Step)> = None;
        for (place, class) in (table..).zip(&classes.matching) {
            let step = match previous {
                Some((before, step)) if alike(before, class) => step,
                _ => self.step(MemberSet(set.and(class).collect()), side + 1)?,
            };
            previous = Some((class, step));
            self.words.set(place, step.0);
        }
        Ok(table)
    }

    fn list(&mut self, set: &MemberSet) -> Result<Step, Problem> {
        let members: Vec<_> = set.members().map(|index| &self.members[index]).collect();
        let (services, rules) = members.split_at(members.partition_point(|member| member.kind == LinkKind::Service));
        for (noun, some, most) in [("services", services, MAX_SERVICES_MATCHED), ("rules", rules, MAX_RULES_MATCHED)] {
            if let Some(extra) = some.get(most as usize) {
                let names = some.iter().take(20).map(|member| member.name).collect::<Vec<_>>().join(", ");
                let why = format!("{} {noun} can match one packet, and the limit is {most}", some.len());
                return Err(Problem::new(extra.span.clone(), format!("{why}; narrow or merge some of {names}")));
            }
        }
        self.services = self.services.max(services.len() as u32);
        self.depth = self.depth.max(rules.len() as u32);
        let mut leads_to_total = members.last().is_some_and(|last| last.is_shedding_total());
        Ok(members.iter().rev().fold(Step::END, |rest, member| {
            let step =
                Step::link(member.id, member.kind, if rest == Step::END { 0 } else { self.words.push([rest.0]) });
            leads_to_total &= member.shows_room();
            if leads_to_total && rest != Step::END { step.before_total() } else { step }
        }))
    }
}
