//! A validated policy to the tables that the packet path reads. No map, clock or socket is touched here.

pub mod classes;
mod classify;
pub mod lists;
pub mod queue;
mod rule;
mod service;
mod tables;
mod trie;
mod words;

use std::{cmp::Reverse, collections::BTreeSet, time::Duration};

use bytemuck::Zeroable;
use limiter_ebpf::{
    abi::{
        bans::{BanIndex, MAX_LENGTHS},
        features::Features,
        policy::{Bank, Listing, TrieId},
        rule::CompiledRule,
        settings::{Interfaces, Settings},
        verdict::RuleId,
    },
    algorithms::{bulkhead::Bulkhead, share::Share},
    base::time::Moment,
    collections::hash::{Prefix, Secret},
    net::address::SourceKind,
};

use self::{
    classes::ListClasses,
    classify::{Classifier, Matcher},
    lists::{BulkIndex, Listed},
    queue::Queue,
};
use crate::{
    config::{Config, Problem, Rule},
    state::{
        growth::Needs,
        layout::{self, Layout, Moves},
        migrate::{Memories, Vacated},
        sizes::Budget,
    },
    types::addresses::AddressRange,
};

pub use self::{classify::Steps, words::Words};

const DEPTH_STEP: u32 = 6;
/// Each is a device, and a filter on every interface.
const MAX_QUEUES: usize = 32;

/// The machine that a policy is compiled for.
#[derive(Clone, Debug)]
pub struct Target {
    /// The length of a tick of the coarse clock.
    pub tick: Duration,
    pub cpus: u32,
    /// The bytes of memory that it has.
    pub memory: u64,
    /// What the traffic now needs of some rules' tables. The others keep what they had.
    pub needs: Needs,
    /// The indexes of the interfaces that have no Ethernet header.
    pub bare_interfaces: Vec<u32>,
    /// Those that are limited at the traffic-control hook, and those that are by XDP.
    pub tc_interfaces: Vec<u32>,
    pub xdp_interfaces: Vec<u32>,
    /// The largest of their MTUs.
    pub mtu: u32,
    /// What it takes of a fleet's total until it has leased a share.
    pub fleet_share: Share,
    pub diagnostics: bool,
    /// Someone runs `top` or `capture`.
    pub sampling: bool,
    /// Tests set the time themselves.
    pub manual_clock: bool,
}

impl Target {
    /// Gives the settings of a program that has no policy.
    pub fn settings(&self) -> Settings {
        Settings {
            tick: self.tick.as_nanos() as u64,
            manual_clock: self.manual_clock.into(),
            bare_interfaces: Interfaces::new(&self.bare_interfaces),
            ..Settings::EMPTY
        }
    }
}

impl Default for Target {
    /// This is one CPU with a perfect clock, on which a policy does just what it says.
    fn default() -> Self {
        Self {
            tick: Duration::ZERO,
            cpus: 1,
            memory: u64::MAX,
            needs: Needs::new(),
            bare_interfaces: Vec::new(),
            tc_interfaces: Vec::new(),
            xdp_interfaces: Vec::new(),
            mtu: 0,
            fleet_share: Share::WHOLE,
            diagnostics: false,
            sampling: false,
            manual_clock: false,
        }
    }
}

/// What comes before the rules.
#[derive(Clone, Debug, Default)]
pub struct ListInput {
    pub bulk: BulkIndex,
    pub recent: Vec<Listed>,
    /// What bans and unforced blocks spare.
    pub protected: Vec<AddressRange>,
    /// The prefix lengths of the bans in force, by kind of source.
    pub ban_lengths: [BTreeSet<u8>; 3],
    pub ban_secret: Secret,
}

#[derive(Clone, Debug)]
pub struct Compiled {
    pub settings: Settings,
    pub bank: Bank,
    pub policy: Words,
    pub steps: Steps,
    /// The rules and services, by number.
    pub rules: Vec<CompiledRule>,
    pub queues: Vec<Queue>,
    pub layout: Layout,
    pub moves: Moves,
    pub vacated: Vacated,
}

impl Compiled {
    /// Readies the state of the rules that move, before any packet meets this policy.
    pub fn prepare_state(&self, memories: Memories, now: Moment) {
        self.layout.prepare(&self.moves, &self.vacated, &self.rules, memories, now);
    }

    /// Says whether it needs [`Layout::finish`] once it is in force.
    pub fn is_migrating(&self) -> bool {
        self.rules.iter().any(|rule| rule.migration.from.table.sets != 0)
    }

    pub fn caps(&self) -> Vec<Cap> {
        let cap = |name: &String| Cap {
            service: name.clone(),
            bulkhead: self.rules[self.layout.rules[name].id as usize].service.bulkhead,
            is_new: false,
        };
        let is_new = |cap: &Cap| self.moves.rules.iter().any(|(name, _)| *name == cap.service);
        let capped = self.layout.rules.keys().map(cap).filter(|cap| cap.bulkhead.total + cap.bulkhead.per_source > 0);
        capped.map(|cap| Cap { is_new: is_new(&cap), ..cap }).collect()
    }
}

/// The caps of one service.
#[derive(Clone, Debug)]
pub struct Cap {
    /// The service's key.
    pub service: String,
    pub bulkhead: Bulkhead,
    /// Its table is new or copied, and so may lack connections.
    pub is_new: bool,
}

/// Compiles `config` with nothing before it and nothing around it. Its named lists are not read.
pub fn alone(config: &Config, target: &Target) -> Result<Compiled, Problem> {
    let bulk = BulkIndex { classes: ListClasses::apart(config.classified_lists()).into(), ..BulkIndex::default() };
    compile(config, &ListInput { bulk, ..ListInput::default() }, target, &Layout::default(), Bank::FIRST)
}

/// Compiles `config` for `bank`, to follow the policy whose state is laid out as `old`.
pub fn compile(
    config: &Config,
    lists: &ListInput,
    target: &Target,
    old: &Layout,
    bank: Bank,
) -> Result<Compiled, Problem> {
    let mut ordered: Vec<_> = config.rules.iter().collect();
    ordered.sort_by_key(|rule| breadth(rule));
    let has_reply_rules = config.rules.iter().any(|rule| rule.replies);
    let budget = Budget::new(config.memory, target.memory);
    let services = config.services.iter().map(|own| {
        let compiled = service::compile(own, &config.management);
        let mut member = Matcher::service(own);
        member.shuns_replies = has_reply_rules;
        (service::request(own, &compiled), compiled, member)
    });
    let limits = ordered.into_iter().map(|own| {
        let compiled = rule::compile(own, target);
        let mut member = Matcher::rule(own, compiled.features, &config.management);
        member.shuns_replies = has_reply_rules && !own.replies;
        let keys = target.needs.get(&own.name).or(old.rules.get(&own.name).map(|place| &place.keys));
        (tables::request(own, &compiled, budget.at_first, keys.copied().unwrap_or_default()), compiled, member)
    });
    let (requests, unplaced, mut members): (Vec<_>, Vec<_>, Vec<_>) = services.chain(limits).collect();
    let names: Vec<_> = requests.iter().map(|request| request.name.clone()).collect();
    let (layout, moves) = layout::plan(requests, budget, old)?;
    let vacated = old.vacated(&moves);

    let highest = layout.rules.values().map(|place| place.id).max().unwrap_or(0);
    let mut rules = vec![CompiledRule::zeroed(); highest as usize + 1];
    for ((name, compiled), member) in names.iter().zip(unplaced).zip(&mut members) {
        let place = &layout.rules[name];
        rules[place.id as usize] = compiled;
        tables::install(place, vacated.get(name), &mut rules[place.id as usize]);
        member.id = RuleId::new(place.id, bank.number);
    }
    let classifier = classify::build(&members, &config.management, &lists.bulk.classes, bank.start)?;
    let Classifier { words: mut policy, bounds, steps } = classifier;

    let protected = lists.protected.iter().map(|&range| Listed::permanent(range, Listing::ALLOW));
    let tries = [
        (TrieId::Recent, lists::build(&mut policy, lists.recent.iter().copied().collect())),
        (TrieId::Protected, lists::build(&mut policy, protected.collect())),
    ];
    let depths = tries.map(|(kind, trie)| {
        (bank.start + kind.roots()..).zip(trie.roots).for_each(|(index, root)| policy.set(index, root.0));
        // Generous, and at the ready beside a bulk list, so that one more entry seldom needs a new program.
        let wanted = trie.depth != 0 || lists.bulk.has_listings;
        if wanted { (trie.depth as u32).max(1).next_multiple_of(DEPTH_STEP) } else { 0 }
    });
    let bans = ban_index(config, lists)?;
    let has_state = bounds.has_stateful_ports || !bans.is_empty();
    let needs_flows = |rule: &Rule| !rule.replies || rule.limit.shed.is_some();
    let is_sampled = target.sampling || config.protect.is_some();
    let queues = queues(config, &layout, target)?;
    // The hook that follows flows is the one that runs the pipeline at tc.
    let has_flows = has_state
        || !(queues.is_empty() && target.tc_interfaces.is_empty())
        || is_sampled
        || config.rules.iter().any(needs_flows)
        || has_reply_rules && !config.services.is_empty();
    let features = Features::when([
        (Features::FLOWS, has_flows),
        (Features::FRAGMENTS, !members.is_empty() || config.protect.is_some()),
        (Features::REPLY_RULES, has_flows && has_reply_rules),
        (Features::STATE, has_state),
        (Features::CHAINS, bounds.rules > 1),
        (Features::LISTS, depths[TrieId::Recent as usize] != 0),
        (Features::BULK_LISTINGS, lists.bulk.has_listings),
        (Features::BANS, !bans.is_empty()),
        (Features::SWITCHES, bounds.switches != 0),
        (Features::ADDRESS_LOOKUPS, bounds.has_address_lookups),
        (Features::GROUPS, bounds.group_lookups != 0),
        (Features::SAMPLING, is_sampled),
        (Features::DIAGNOSTICS, target.diagnostics),
    ]);
    let rings = rules.iter().map(|rule| rule.meter.window.ring.max(rule.strikes.window.ring));
    let settings = Settings {
        bulk_list: lists.bulk.trie,
        depths,
        bans,
        features: features | rules.iter().map(|rule| rule.features).collect(),
        most_rules: bounds.rules,
        most_services: bounds.services,
        most_switches: bounds.switches,
        most_group_lookups: bounds.group_lookups.next_multiple_of(DEPTH_STEP),
        lookup_depth: bounds.lookup_depth.next_multiple_of(DEPTH_STEP).into(),
        longest_ring: rings.max().unwrap_or(0),
        tc_interfaces: Interfaces::new(&target.tc_interfaces),
        delaying_interfaces: Interfaces::new(if queues.is_empty() { &[] } else { &target.xdp_interfaces }),
        tunnel_peers: config.peers(),
        ..target.settings()
    };
    Ok(Compiled { settings, bank, policy, steps, rules, queues, layout, moves, vacated })
}

/// Gives the order in which a packet meets its rules, and so which one a refusal is counted under: plain drops, those
/// against attacks, and then the narrowest first. It does not depend on their order in the file.
fn breadth(rule: &Rule) -> impl Ord {
    let per = rule.limit.per;
    let sources = if per.source || per.subnet { rule.limit.prefixes } else { [0; 2] };
    let others = u8::from(per.destination) + u8::from(per.port) + u8::from(per.source_port);
    let drop = rule.is_plain_drop().then_some((rule.attack, rule.ban.is_none(), rule.action));
    (
        drop.is_none(),
        drop,
        rule.attack.is_none(),
        !per.source,
        Reverse((sources, others)),
        rule.action,
        rule.ban.is_none(),
        rule.name.as_str(),
    )
}

fn queues(config: &Config, layout: &Layout, target: &Target) -> Result<Vec<Queue>, Problem> {
    let mut queues = Vec::new();
    for rule in &config.rules {
        let Some(qdisc) = queue::qdisc(&rule.limit, target.mtu) else { continue };
        if queues.len() == MAX_QUEUES {
            return Err(Problem::new(rule.span.clone(), format!("up to {MAX_QUEUES} rules can delay")));
        }
        queues.push(Queue { rule: rule.name.clone(), number: layout.rules[&rule.name].id as usize, qdisc });
    }
    Ok(queues)
}

fn ban_index(config: &Config, lists: &ListInput) -> Result<BanIndex, Problem> {
    let mut index = BanIndex { secret: lists.ban_secret, ..BanIndex::default() };
    for kind in SourceKind::ALL {
        let mut lengths = lists.ban_lengths[kind.index()].clone();
        for rule in config.rules.iter().filter(|rule| rule.ban.is_some()) {
            lengths.insert(kind.length(rule.limit.prefixes));
            if lengths.len() > MAX_LENGTHS {
                let why =
                    format!("bans can have {MAX_LENGTHS} prefix lengths in a family, and with this rule they have");
                return Err(Problem::new(rule.span.clone(), format!("{why} {lengths:?}")));
            }
        }
        for (prefix, &length) in index.prefixes[kind.index()].iter_mut().zip(&lengths) {
            *prefix = Prefix::new(kind.family(), length).keyed(&index.secret);
            index.counts[kind.index()] += 1;
        }
    }
    Ok(index)
}
