//! A service or a rule, as the classifier sees it.

use std::ops::Range;

use limiter_ebpf::{
    abi::{
        classifier::{Field, LinkKind},
        features::Features,
        verdict::RuleId,
    },
    net::packet::{self, FlowState, Selector},
};

use super::{
    candidate::Term,
    terms::{self, AddressTests, EVERYTHING, Role, Selectors, Tests, common, selectors},
    values::{Key, Sets, Values},
};
use crate::{
    compile::classes::ListClasses,
    config::{Problem, Protocol, Rule, Scope, Service, Traffic},
    types::text::quoted,
};

const SYNS: Selectors = Selector::syn(0)..=Selector::syn(u16::MAX);
const SEGMENTS: Selectors = Selector::tcp(0)..=Selector::tcp(u16::MAX);
const DATAGRAMS: Selectors = Selector::udp(0)..=Selector::udp(u16::MAX);

pub struct Matcher<'a> {
    pub id: RuleId,
    pub kind: LinkKind,
    pub(super) features: Features,
    pub(super) name: &'a str,
    pub(super) span: &'a Option<Range<usize>>,
    scope: &'a Scope,
    /// The selectors that concern it, of those in its scope, and for some the only state that does.
    concerns: Vec<(Selectors, Option<FlowState>)>,
    needs_state: bool,
    pub(super) counts_handshakes: bool,
    /// Replies come to the classifier for another rule's sake, and must not meet this.
    pub shuns_replies: bool,
    /// The management ports that it spares.
    spared: Vec<Selectors>,
}

/// A term that a matcher has for some selectors.
pub struct Clause {
    pub matcher: usize,
    pub role: Role,
    pub selectors: Selectors,
    pub term: Term,
}

impl<'a> Matcher<'a> {
    pub fn rule(
        rule @ Rule { name, span, scope, limit, .. }: &'a Rule,
        features: Features,
        management: &[Traffic],
    ) -> Self {
        let counts_handshakes = rule.counts_handshakes();
        let mut concerns = match limit.connections {
            _ if counts_handshakes => {
                vec![(SEGMENTS, Some(FlowState::COMPLETING)), (SYNS, Some(FlowState::CONNECTING))]
            }
            true => vec![(SYNS, None)],
            false => vec![(EVERYTHING, None)],
        };
        concerns.extend((limit.connections && scope.names_udp()).then_some((DATAGRAMS, Some(FlowState::NEW))));
        let needs_state = concerns.iter().any(|(_, state)| state.is_some())
            || scope.all_conditions().any(|conditions| !conditions.states.is_empty());
        // A drop that can lapse must leave the rules behind it in the list.
        let kind = if rule.is_plain_drop() && rule.attack.is_none() { LinkKind::Drop } else { LinkKind::Other };
        let spared = rule.spared(management).flat_map(selectors).collect();
        Self {
            id: RuleId(0),
            kind,
            features,
            name,
            span,
            scope,
            concerns,
            needs_state,
            counts_handshakes,
            shuns_replies: false,
            spared,
        }
    }

    /// Of TCP, a service without caps sees only the SYNs, so its open connections cost nothing.
    pub fn service(service @ Service { name, span, scope, .. }: &'a Service) -> Self {
        let tcp = if service.is_capped() { Selector::tcp(0)..=*SYNS.end() } else { SYNS };
        let others = [0..=packet::TCP - 1, packet::TCP + 1..=u8::MAX]
            .map(|all| Selector::portless(*all.start())..=Selector::portless(*all.end()));
        let concerns = [DATAGRAMS, tcp].into_iter().chain(others).map(|selectors| (selectors, None)).collect();
        let (needs_state, counts_handshakes, shuns_replies) = (service.is_capped(), false, false);
        let (kind, features) = (LinkKind::Service, Features::SERVICE);
        Self {
            id: RuleId(0),
            kind,
            features,
            name,
            span,
            scope,
            concerns,
            needs_state,
            counts_handshakes,
            shuns_replies,
            spared: Vec::new(),
        }
    }

    /// Says whether it is a bucket whose room can be told without a charge.
    pub(super) fn shows_room(&self) -> bool {
        let opaque = Features::SERVICE | Features::WINDOW | Features::WARMUP | Features::FLEET | Features::DROP_ALL;
        !self.features.intersects(opaque | Features::DEADLINE)
    }

    pub(super) fn is_shedding_total(&self) -> bool {
        self.features.contains(Features::TOTAL | Features::SHEDDING)
            && !self.features.intersects(Features::OBSERVE | Features::DEADLINE)
    }

    /// Gives its own clauses, and then those of its exceptions. `index` is its place among the matchers.
    pub(super) fn clauses(&self, index: usize, classes: &ListClasses, sets: &mut Sets) -> Result<Vec<Clause>, Problem> {
        let mut clauses = Vec::new();
        let mut add = |role, ranges: &[Selectors], tests: Tests| {
            let term: Term = tests.into_iter().map(|(key, values)| (key, sets.id(values))).collect();
            let clause = |selectors: &Selectors| Clause {
                matcher: index,
                role,
                selectors: selectors.clone(),
                term: term.clone(),
            };
            clauses.extend(ranges.iter().map(clause));
        };

        let AddressTests { sides, except } = terms::of_addresses(self.scope, Role::Own, classes);
        let (single, double): (Vec<_>, Vec<_>) = sides.into_iter().partition(|tests| tests.len() == 1);
        let mut own = Vec::new();
        for (ranges, tests) in terms::by_selector(self.scope, Role::Own) {
            for (selectors, state) in &self.concerns {
                let (ranges, mut tests) = (common(&ranges, std::slice::from_ref(selectors)), tests.clone());
                tests.extend(single.iter().flatten().cloned());
                let others = state.map(|state| Values::all(Field::State).without([&Values::states([state])]));
                for unwanted in others.into_iter().chain(self.shuns_replies.then(|| Values::states([FlowState::REPLY])))
                {
                    let states = tests.remove(&Field::State.into()).unwrap_or_else(|| Values::all(Field::State));
                    tests.insert(Field::State.into(), states.without([&unwanted]));
                }
                add(Role::Own, &ranges, tests.clone());
                own.push((ranges, tests));
            }
        }
        let everywhere: Vec<_> = own.iter().flat_map(|(ranges, _)| ranges).cloned().collect();
        // To pass either of two tests is not to fail both.
        double.iter().for_each(|tests| add(Role::Exception, &everywhere, tests.iter().map(opposite).collect()));
        except.into_iter().for_each(|test| add(Role::Exception, &everywhere, [test].into()));
        let (always, if_valid) = self.spared_parts();
        add(Role::Exception, &always, Tests::new());
        let valid = Values::all(Field::State).without([&Values::states([FlowState::INVALID])]);
        add(Role::Exception, &if_valid, [(Field::State.into(), valid)].into());

        for (server, client) in [(67, 68), (547, 546)].into_iter().filter(|&(_, client)| self.spares_dhcp(client)) {
            let tests = [(Field::SourcePort.into(), Values::numbers([server..=server]))];
            add(Role::Exception, &[Selector::udp(client)..=Selector::udp(client)], tests.into());
        }

        for exception in &self.scope.unless {
            let parts = of_exception(exception, classes);
            let can_hold = |(ranges, tests): &(Vec<Selectors>, Tests)| {
                let agree =
                    |own: &Tests| tests.iter().all(|(key, values)| values.overlaps(own.get(key).unwrap_or(values)));
                own.iter().any(|(own_ranges, own)| !common(ranges, own_ranges).is_empty() && agree(own))
            };
            if !self.has_lists() && !parts.iter().any(can_hold) {
                let why = format!("unless: no packet of rule {} is {}", quoted(self.name), exception.summary());
                return Err(Problem::new(self.span.clone(), why + ", so that exception can never hold"));
            }
            parts.into_iter().for_each(|(ranges, tests)| add(Role::Exception, &ranges, tests));
        }
        Ok(clauses)
    }

    /// Gives the selectors that it spares whatever their state, and those that it spares unless that is invalid.
    fn spared_parts(&self) -> (Vec<Selectors>, Vec<Selectors>) {
        let is_drop = self.features.contains(Features::DROP_ALL);
        self.spared.iter().cloned().partition(|range| is_drop || !range.start().is_tcp_segment())
    }

    pub(super) fn needs_state(&self, selector: Selector) -> bool {
        self.needs_state || self.spared_parts().1.iter().any(|range| range.contains(&selector))
    }

    /// Says whether it lets DHCP servers answer this port. A drop of all of UDP would cost the host its addresses.
    fn spares_dhcp(&self, client: u16) -> bool {
        let Scope { traffic, conditions, .. } = self.scope;
        self.features.contains(Features::DROP_ALL)
            && conditions.source_ports.is_empty()
            && traffic.iter().all(|own| own.protocol != Protocol::Udp || own.ports.is_none())
            && !self.scope.singles_out(&Traffic { protocol: Protocol::Udp, ports: Some(client..=client) })
    }

    /// What a list holds changes, so a rule that has one may match nothing for now.
    fn has_lists(&self) -> bool {
        self.scope.lists().next().is_some()
    }

    /// Refuses a rule that no packet meets, if its conditions are to blame.
    pub(super) fn refuse_unmet(&self) -> Result<(), Problem> {
        if !self.scope.has_conditions() || self.has_lists() {
            return Ok(());
        }
        let why = format!("the conditions of rule {} can never hold together", quoted(self.name));
        Err(Problem::new(self.span.clone(), format!("{why}: {}", self.scope.summary())))
    }
}

fn opposite((key, values): &(Key, Values)) -> (Key, Values) {
    (*key, Values::all(key.field).without([values]))
}

/// Gives the parts of an exception, of which a packet may meet any.
fn of_exception(scope: &Scope, classes: &ListClasses) -> Vec<(Vec<Selectors>, Tests)> {
    let AddressTests { sides, except } = terms::of_addresses(scope, Role::Exception, classes);
    let mut parts = terms::by_selector(scope, Role::Exception);
    for choices in sides {
        let with = |(ranges, tests): (Vec<_>, Tests)| {
            choices.iter().map(move |test| (ranges.clone(), tests.clone().into_iter().chain([test.clone()]).collect()))
        };
        parts = parts.into_iter().flat_map(with).collect();
    }
    for (key, values) in &except {
        for (_, tests) in &mut parts {
            let left = tests.remove(key).unwrap_or_else(|| Values::all(key.field)).without([values]);
            tests.insert(*key, left);
        }
    }
    parts
}
