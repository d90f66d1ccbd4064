//! Turns the kernel's reports of offenders into bans.

use std::{collections::HashMap, sync::Arc};

use anyhow::Result;
use limiter_ebpf::{
    abi::bans::{Ban, BanIndex, MAX_BANS},
    base::time::Nanos,
    collections::hash::Secret,
};

use super::{
    events::Events,
    lists::{ClockMap, Lists},
};
use crate::{
    bans::{BanOutcome, BanRecord, Bans},
    config::{BanTerms, Config, RuleAction},
    fleet::replica::DenyTarget,
    linux::bpf::BanTable,
    state::layout::Layout,
    types::{
        addresses::AddressRange,
        random,
        text::{grouped, quoted, seconds},
    },
};

/// The most reports that are handled, and bans that are ended, in one turn of the daemon's loop.
const BATCH: usize = 2048;
/// The most bans that are logged by name in a second. The rest are counted.
const LOGGED_A_SECOND: u64 = 20;

/// What a rule does with its offenders.
struct BanPolicy {
    name: Arc<str>,
    terms: BanTerms,
    prefixes: [u8; 2],
    observes: bool,
}

pub struct BanManager {
    pub secret: Secret,
    /// The policy of each rule, by its number.
    policies: HashMap<u32, BanPolicy>,
    /// What else each rule's bans cover: the management ranges that it names, and replies.
    coverage: HashMap<Arc<str>, (u16, bool)>,
    /// This says whether the kernel's bans were all written with that `coverage`.
    is_written: bool,
    /// The sources that rules which only observe would have banned.
    pub dry_run: Bans,
    pub refused: u64,
    /// The bans that began in this second, and `refused` when it began.
    begun: u64,
    refused_before: u64,
}

impl BanManager {
    pub fn new() -> Self {
        let secret = Secret::new(random::secret());
        Self {
            secret,
            policies: HashMap::new(),
            coverage: HashMap::new(),
            is_written: false,
            dry_run: Bans::default(),
            refused: 0,
            begun: 0,
            refused_before: 0,
        }
    }

    /// Gives, by family, the prefix lengths of each rule's bans.
    pub fn prefixes(&self) -> impl Iterator<Item = [u8; 2]> {
        self.policies.values().map(|policy| policy.prefixes)
    }

    /// Takes up a configuration, and writes the bans in force again if it changes what they cover.
    pub fn configure(
        &mut self,
        config: &Config,
        layout: &Layout,
        bans: &Bans,
        kernel: &mut impl BanTable,
        now: Nanos,
    ) -> Result<()> {
        let mut coverage = HashMap::new();
        self.policies.clear();
        for (rule, terms) in config.rules.iter().filter_map(|rule| Some((rule, rule.ban?))) {
            let name: Arc<str> = rule.name.as_str().into();
            let covered = (rule.scope.named(&config.management), rule.replies);
            coverage.extend((covered != (0, false)).then(|| (name.clone(), covered)));
            let policy =
                BanPolicy { name, terms, prefixes: rule.limit.prefixes, observes: rule.action == RuleAction::Observe };
            self.policies.extend(layout.rules.get(&rule.name).map(|place| (place.id, policy)));
        }
        self.is_written &= std::mem::replace(&mut self.coverage, coverage) == self.coverage;
        if !self.is_written {
            for (range, record) in bans.records().filter(|(_, record)| record.until > now) {
                self.write(kernel, range, record)?;
            }
            self.is_written = true;
        }
        Ok(())
    }

    fn key(&self, range: AddressRange) -> u64 {
        BanIndex::key_of(&self.secret, range.family, range.first, range.length().unwrap_or(0))
    }

    /// Starts a ban in the kernel.
    pub fn write(&self, kernel: &mut impl BanTable, range: AddressRange, record: &BanRecord) -> Result<()> {
        let (management, replies) = self.coverage.get(&record.rule).copied().unwrap_or_default();
        kernel
            .ban(self.key(range), Ban::new(record.until, management).on_replies(replies).spoofable(record.is_spoofable))
    }

    pub fn unban(&self, range: AddressRange, bans: &mut Bans, kernel: &mut impl BanTable) {
        bans.unban(&range);
        kernel.unban(self.key(range));
    }

    /// Runs once a second. It frees the room of bans that the kernel has stopped enforcing, and sums up the log.
    pub fn tick(&mut self, bans: &mut Bans, kernel: &mut impl BanTable, events: &mut Events, now: Nanos) {
        let unlogged = std::mem::take(&mut self.begun).saturating_sub(LOGGED_A_SECOND);
        if unlogged > 0 {
            log::info!("and {} more bans in that second", grouped(unlogged));
        }
        let refused = self.refused - std::mem::replace(&mut self.refused_before, self.refused);
        if refused > 0 {
            log::warn!(
                "no room to ban {} offenders, with up to {} bans in force; their limits still hold",
                grouped(refused),
                grouped(MAX_BANS.into())
            );
        }
        while self.dry_run.release(now).is_some() {}
        for range in std::iter::from_fn(|| bans.release(now)).take(16 * BATCH) {
            events.publish_unlogged("unban", range, format_args!("the ban of {range} has expired"));
            kernel.unban(self.key(range));
        }
    }

    /// Turns a batch of the kernel's reports into bans.
    pub fn handle_offences(
        &mut self,
        lists: &mut Lists,
        kernel: &mut impl BanTable,
        events: &mut Events,
        now: Nanos,
    ) -> BanBatch {
        let clock_map = ClockMap::new(now);
        let offences: Vec<_> = std::iter::from_fn(|| kernel.next_offence()).take(BATCH).collect();
        let (mut changes, mut banned) = (Vec::new(), Vec::new());
        let is_protected = |address| lists.protected.as_ref().is_some_and(|protected| protected.contains(address));
        for offence in offences.iter().filter(|offence| !is_protected(offence.source.ip(offence.family))) {
            let Some(policy) = self.policies.get(&offence.rule.number()) else { continue };
            let range = AddressRange::source(offence.family, offence.source, policy.prefixes);
            let bans = if policy.observes { &mut self.dry_run } else { &mut lists.bans };
            let outcome = bans.ban(range, &policy.name, &policy.terms, offence.is_proven == 0, clock_map.now);
            let BanOutcome::Banned(record, displaced) = outcome else { continue };
            if !policy.observes {
                if let Some(other) = displaced {
                    kernel.unban(self.key(other));
                    changes.extend(lists.bans.get(&other).map(|record| clock_map.ban(other, record)));
                    events.publish_unlogged("unban", other, format_args!("the ban of {other} has ended to make room"));
                }
                if self.write(kernel, range, &record).is_err() {
                    lists.bans.unban(&range);
                    self.refused += 1;
                    continue;
                }
                changes.push(clock_map.ban(range, &record));
                banned.push(DenyTarget::Ban(range));
            }
            self.begun += 1;
            let (kind, verb) = if policy.observes { ("would-ban", "would ban") } else { ("ban", "banned") };
            let (length, rule, after) = (seconds(record.length), quoted(&policy.name), grouped(policy.terms.after));
            let what = if record.is_spoofable { "packets" } else { "packets on proven connections" };
            let message = format!("{verb} {range} for {length}: rule {rule} refused {after} of its {what}");
            let publish = if self.begun <= LOGGED_A_SECOND { Events::publish } else { Events::publish_unlogged };
            publish(events, kind, range, message);
        }
        // The bans are in force whether or not the disk takes them.
        let saved = if changes.is_empty() { Ok(()) } else { lists.store.append(&changes) };
        BanBatch { banned, more: offences.len() == BATCH, saved }
    }
}

pub struct BanBatch {
    pub banned: Vec<DenyTarget>,
    /// More reports may be waiting.
    pub more: bool,
    pub saved: Result<()>,
}
