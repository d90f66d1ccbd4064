//! A host's side of the leases: it measures demand, makes claims, and takes up the answers. It is told the time.

use std::{collections::BTreeMap, time::Duration};

use limiter_ebpf::{
    abi::{
        rule::CompiledRule,
        state::{DemandRecord, RuleHeader},
    },
    algorithms::share::Share,
    base::{
        time::{Moment, Nanos},
        word::CacheLine,
    },
    collections::{
        hash::Secret,
        set::{FLAGS, Slot},
    },
};

use super::{
    Label,
    lease::{ALONE, Claim, Grant, LEASE, Subject},
};
use crate::{
    compile::Compiled,
    config::{Config, fleet::PREFIX},
    state::{account::Account, totals::Totals},
    types::units::Rate,
};

/// The most keys that one host claims, and that all do together, which bounds the work of a round.
const KEYS_OF_A_HOST: usize = 1024;
const KEYS_OF_A_FLEET: usize = 16384;
const FEWEST_KEYS: usize = 16;
/// Demands above this many times the limit rank alike, so that every host picks the same flooders.
const FLOOD: f64 = 4.0;
/// A key that several hosts share stays held for this long once it is quiet. Otherwise each pause would earn it a fresh
/// burst on every host.
const LINGER: Duration = Duration::from_secs(30);

/// A rule with `scope = "fleet"`.
#[derive(Clone, Debug)]
pub struct FleetRule {
    /// What every host calls it.
    name: Label,
    number: u32,
    rate: Rate,
    rule: CompiledRule,
}

impl FleetRule {
    pub fn all(config: &Config, compiled: &Compiled) -> Vec<Self> {
        let shared = config.rules.iter().filter(|rule| rule.limit.fleet).map(|rule| {
            let name = rule.published.as_ref().map_or_else(|| rule.name.clone(), |name| format!("{PREFIX}{name}"));
            let number = compiled.layout.rules[&rule.name].id;
            Self { name: Label::new(&name), number, rate: rule.limit.rate, rule: compiled.rules[number as usize] }
        });
        shared.collect()
    }

    /// Gives an amount in this time, as a multiple of the rate.
    fn load(&self, amount: u64, elapsed: Duration) -> f64 {
        self.rate.nanos_for(amount) / elapsed.as_nanos().max(1) as f64
    }

    /// Gives what tells its keys from the same keys of another rule.
    fn salt(&self) -> u64 {
        self.name.as_str().bytes().fold(0, |salt, byte| Secret::PUBLIC.chain(salt, byte.into()))
    }
}

/// The packet path's state at one moment.
#[derive(Clone, Copy)]
pub struct StateReading<'a> {
    pub memory: &'a [CacheLine],
    pub totals: &'a Totals,
    pub now: Moment,
}

/// What is known of a subject between two measurements.
#[derive(Clone, Copy, Debug, Default)]
struct History {
    number: u32,
    key: u64,
    /// The load in the last measurement, and the mean of the last two.
    load: f64,
    demand: f64,
    /// The rule's counters, for a total.
    offered: Option<u64>,
    freed: Share,
    /// This is when a key was last heavy or in debt.
    busy: Nanos,
}

#[derive(Debug)]
struct Asked {
    number: u64,
    time: Nanos,
    subjects: Vec<Subject>,
}

#[derive(Debug)]
pub struct Holder {
    /// The rules, by number.
    rules: BTreeMap<u32, FleetRule>,
    histories: BTreeMap<Subject, History>,
    asked: Option<Asked>,
    polled: Nanos,
    /// This is when the report was made whose answer is in force.
    renewed: Nanos,
}

impl Holder {
    pub fn new(now: Nanos) -> Self {
        Self { rules: BTreeMap::new(), histories: BTreeMap::new(), asked: None, polled: now, renewed: now }
    }

    /// Takes up the rules of a new policy.
    pub fn follow(&mut self, rules: Vec<FleetRule>) {
        self.rules = rules.into_iter().map(|shared| (shared.number, shared)).collect();
    }

    /// Stops waiting for an answer, as the report may never have arrived.
    pub fn give_up(&mut self) {
        self.asked = None;
    }

    /// Takes up `grant` if it answers the report that is out, and says whether it did.
    pub fn accept(&mut self, grant: &Grant, reading: StateReading) -> bool {
        let timely = |asked: &mut Asked| asked.number == grant.number && reading.now.coarse < asked.time.after(LEASE);
        let Some(asked) = self.asked.take_if(timely) else { return false };
        for (subject, &lease) in asked.subjects.iter().zip(&grant.leases) {
            let freed = self
                .account(subject, reading)
                .map(|account| account.take_up(lease.share, lease.fallback, lease.tokens));
            self.histories.entry(subject.clone()).and_modify(|history| history.freed = freed.unwrap_or_default());
        }
        for header in self.rules.values().filter_map(|shared| shared.rule.header(reading.memory)) {
            header.leases_until.set(asked.time.after(LEASE).0);
        }
        self.renewed = asked.time;
        true
    }

    /// Gives the claims of report `number`, unless the last one may still be answered.
    pub fn claim(&mut self, number: u64, hosts: u16, reading: StateReading) -> Option<Vec<Claim>> {
        let time = reading.now.coarse;
        if self.asked.as_ref().is_some_and(|asked| time < asked.time.after(LEASE)) {
            return None;
        }
        self.measure(hosts, reading);
        let claims = self.histories.iter().filter_map(|(subject, history)| {
            let account = self.account(subject, reading)?;
            let (demand, held, fallback) = (Share::of_fraction(history.demand), account.held(), account.fallback());
            Some(Claim { subject: subject.clone(), demand, held, fallback, freed: history.freed })
        });
        let claims: Vec<_> = claims.collect();
        self.histories.values_mut().for_each(|history| history.freed = Share::NONE);
        self.asked = Some(Asked { number, time, subjects: claims.iter().map(|claim| claim.subject.clone()).collect() });
        Some(claims)
    }

    /// Runs once a second. Without the store, it lets go of keys that have gone quiet, and in time takes the fallbacks.
    pub fn tick(&mut self, hosts: u16, reading: StateReading) {
        if reading.now.coarse.since(self.renewed) < ALONE {
            return;
        }
        self.measure(hosts, reading);
        for account in self.histories.keys().filter_map(|subject| self.account(subject, reading)) {
            account.take_up(account.fallback(), account.fallback(), Share::NONE);
        }
    }

    /// Gives the share of each total, by the number of its rule.
    pub fn shares<'a>(&'a self, reading: StateReading<'a>) -> impl Iterator<Item = (u32, Share)> {
        let totals = self.rules.values().filter(|shared| shared.rule.fleet.demand.sets == 0);
        totals.map(move |shared| (shared.number, account(shared, None, reading).share()))
    }

    fn account<'a>(&'a self, subject: &Subject, reading: StateReading<'a>) -> Option<Account<'a>> {
        let history = self.histories.get(subject)?;
        let shared = self.rules.get(&history.number)?;
        let demand = &shared.rule.fleet.demand;
        match subject {
            Subject::Total(name) => (*name == shared.name && demand.sets == 0).then(|| account(shared, None, reading)),
            Subject::Key(_) if demand.sets <= 1 => None,
            Subject::Key(_) => Some(account(shared, Some(demand.lookup(reading.memory, history.key)?), reading)),
        }
    }

    /// Measures the demand since the last measurement, and chooses the keys to hold.
    fn measure(&mut self, hosts: u16, reading: StateReading) {
        let elapsed = reading.now.coarse.since(std::mem::replace(&mut self.polled, reading.now.coarse));
        let before = std::mem::take(&mut self.histories);
        let noted = |subject: &Subject, shared: &FleetRule, key, load| {
            let old = before.get(subject).filter(|old| old.number == shared.number);
            let demand = f64::midpoint(load, old.map_or(load, |old| old.load));
            History { number: shared.number, key, load, demand, ..old.copied().unwrap_or_default() }
        };
        // What stays below this on every host adds up to a quarter of the limit.
        let heavy = 0.25 / f64::from(hosts);
        let mut keys = Vec::new();
        for shared in self.rules.values() {
            let demand = &shared.rule.fleet.demand;
            if demand.sets == 0 {
                let (subject, counts) = (Subject::Total(shared.name.clone()), reading.totals.rule(shared.number));
                let both = [counts.passed, counts.limited];
                let offered =
                    both.iter().map(|count| if shared.rule.counts_bytes != 0 { count.bytes } else { count.packets });
                let offered: u64 = offered.sum();
                let earlier =
                    before.get(&subject).filter(|old| old.number == shared.number).and_then(|old| old.offered);
                let load = shared.load(offered.saturating_sub(earlier.unwrap_or(offered)), elapsed);
                self.histories
                    .insert(subject.clone(), History { offered: Some(offered), ..noted(&subject, shared, 0, load) });
            }
            let salt = shared.salt();
            for slot in demand.slots(reading.memory).filter(|slot| slot.state.get() != 0) {
                let Some(record) = shared.rule.demand_record(reading.memory, &slot) else { continue };
                let (count, name) = (record.count.get(), record.name.get());
                let (subject, load) = (Subject::Key(name ^ salt), shared.load(count & !DemandRecord::LEASED, elapsed));
                let is_held = count & DemandRecord::LEASED != 0;
                if hosts < 2 || !is_held && load < heavy {
                    slot.state.set(0);
                    continue;
                }
                if !is_held {
                    record.share.set(0);
                }
                let mut history = noted(&subject, shared, slot.key.get() & !FLAGS, load);
                // A key is held until its debt is paid, so that to take turns on the hosts earns nothing.
                let (account, now) = (account(shared, Some(slot), reading), reading.now.coarse);
                let owes = account.spent() != Share::NONE;
                if history.demand >= heavy / 2.0 || owes {
                    history.busy = now;
                }
                let wanted =
                    history.busy == now || account.fallback() < Share::WHOLE && now.since(history.busy) < LINGER;
                let weight = history.demand.min(FLOOD) + f64::from(owes) + f64::from(is_held) * heavy;
                keys.push((if wanted { weight } else { 0.0 }, subject, history, slot));
            }
        }
        keys.sort_unstable_by(|(a, a_name, ..), (b, b_name, ..)| b.total_cmp(a).then_with(|| a_name.cmp(b_name)));
        let most = (KEYS_OF_A_FLEET / usize::from(hosts.max(1))).clamp(FEWEST_KEYS, KEYS_OF_A_HOST);
        for (rank, (weight, subject, history, slot)) in keys.into_iter().enumerate() {
            let holds = rank < most && weight > 0.0 && !self.histories.contains_key(&subject);
            slot.state.set(if holds { DemandRecord::LEASED } else { 0 });
            self.histories.extend(holds.then_some((subject, history)));
        }
    }
}

/// Gives the total of a rule, or the key that has this slot in its table of demand.
fn account<'a>(
    shared: &'a FleetRule,
    slot: Option<Slot<'a>>,
    StateReading { memory, now, .. }: StateReading<'a>,
) -> Account<'a> {
    let rule = &shared.rule;
    let (key, leased) = match slot {
        None => (0, &memory[rule.header as usize].view::<RuleHeader>().share),
        Some(slot) => {
            (slot.key.get() & !FLAGS, rule.demand_record(memory, &slot).expect("a slot has its side words").share)
        }
    };
    Account { rule, memory, now, key, leased }
}
