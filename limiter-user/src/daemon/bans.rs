//! Turns the kernel's reports of offenders into bans.

use std::{collections::HashMap, sync::Arc};

use anyhow::Result;
use limiter_ebpf::{
    abi::bans::{Ban, BanIndex, MAX_BANS},
    base::time::Nanos,
    collections::hash::{Prefix, Secret},
};

use super::{Daemon, events::Events, fleet::Note, list_state::ClockMap};
use crate::{
    bans::{BanOutcome, BanRecord, Bans},
    config::{BanTerms, Config, RuleAction},
    fleet::replica::DenyTarget,
    linux::bpf::Kernel,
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
    /// By rule number.
    policies: HashMap<u32, BanPolicy>,
    /// The management ranges that each rule names, and that its bans therefore cover.
    management: HashMap<Arc<str>, u16>,
    /// Whether the kernel's bans were all written with that `management`.
    is_written: bool,
    /// Those whom rules that only observe would have banned.
    pub dry_run: Bans,
    pub refused: u64,
    /// The bans that began in this second, and `refused` when it began.
    passed: u64,
    refused_before: u64,
}

impl BanManager {
    pub fn new() -> Self {
        let secret = Secret::new(random::secret());
        Self {
            secret,
            policies: HashMap::new(),
            management: HashMap::new(),
            is_written: false,
            dry_run: Bans::default(),
            refused: 0,
            passed: 0,
            refused_before: 0,
        }
    }

    /// By family, the prefix lengths of each rule's bans.
    pub fn prefixes(&self) -> impl Iterator<Item = [u8; 2]> {
        self.policies.values().map(|policy| policy.prefixes)
    }

    /// Takes up a configuration, and writes the bans in force again if it changes what they cover.
    pub fn configure(&mut self, config: &Config, layout: &Layout, bans: &Bans, kernel: &mut Kernel) -> Result<()> {
        let mut management = HashMap::new();
        self.policies.clear();
        for (rule, terms) in config.rules.iter().filter_map(|rule| Some((rule, rule.ban?))) {
            let name: Arc<str> = rule.name.as_str().into();
            let covered = rule.scope.named(&config.management);
            management.extend((covered != 0).then(|| (name.clone(), covered)));
            let policy =
                BanPolicy { name, terms, prefixes: rule.limit.prefixes, observes: rule.action == RuleAction::Observe };
            self.policies.extend(layout.rules.get(&rule.name).map(|place| (place.id, policy)));
        }
        self.is_written &= std::mem::replace(&mut self.management, management) == self.management;
        if !self.is_written {
            let now = kernel.now().coarse;
            for (range, record) in bans.records().filter(|(_, record)| record.until > now) {
                self.write(kernel, range, Some(record))?;
            }
            self.is_written = true;
        }
        Ok(())
    }

    /// Starts or ends a ban in the kernel.
    pub fn write(&self, kernel: &mut Kernel, range: AddressRange, record: Option<&BanRecord>) -> Result<()> {
        let key = BanIndex::key(&self.secret, &Prefix::new(range.family, range.length().unwrap_or(0)), range.first);
        let covered = |record: &BanRecord| self.management.get(&record.rule).copied();
        kernel.bans()?.set(key, record.map(|record| Ban::new(record.until, covered(record).unwrap_or(0))))
    }

    /// Once a second: frees the room of bans that the kernel has stopped enforcing, and sums up the log.
    pub fn tick(&mut self, bans: &mut Bans, kernel: &mut Kernel, events: &mut Events, now: Nanos) -> Result<()> {
        let unlogged = std::mem::take(&mut self.passed).saturating_sub(LOGGED_A_SECOND);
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
        std::iter::from_fn(|| bans.release(now)).take(16 * BATCH).try_for_each(|range| {
            events.publish_unlogged("unban", range, format_args!("the ban of {range} has expired"));
            self.write(kernel, range, None)
        })
    }
}

impl Daemon {
    /// Handles a batch of reports, and says whether more may be waiting.
    pub(super) fn handle_offences(&mut self) -> Result<bool> {
        let clock_map = ClockMap::new(self.now());
        let offences: Vec<_> = std::iter::from_fn(|| self.kernel.next_offence()).take(BATCH).collect();
        let ban_manager = &mut self.ban_manager;
        let (mut changes, mut banned) = (Vec::new(), Vec::new());
        let is_protected = |address| self.protected.as_ref().is_some_and(|protected| protected.contains(address));
        for offence in offences.iter().filter(|offence| !is_protected(offence.source.ip(offence.family))) {
            let Some(policy) = ban_manager.policies.get(&offence.rule.number()) else { continue };
            let range = AddressRange::source(offence.family, offence.source, policy.prefixes);
            let bans = if policy.observes { &mut ban_manager.dry_run } else { &mut self.list_state.bans };
            let record = match bans.ban(range, &policy.name, &policy.terms, clock_map.now) {
                BanOutcome::Banned(record) => record,
                refusal => {
                    ban_manager.refused += u64::from(refusal == BanOutcome::NoRoom && !policy.observes);
                    continue;
                }
            };
            if !policy.observes {
                if ban_manager.write(&mut self.kernel, range, Some(&record)).is_err() {
                    self.list_state.bans.unban(&range);
                    ban_manager.refused += 1;
                    continue;
                }
                changes.push(clock_map.ban(range, &record));
                banned.push(DenyTarget::Ban(range));
            }
            ban_manager.passed += 1;
            let (kind, verb) = if policy.observes { ("would-ban", "would ban") } else { ("ban", "banned") };
            let (length, rule, after) = (seconds(record.length), quoted(&policy.name), grouped(policy.terms.after));
            let message = format!("{verb} {range} for {length}: rule {rule} refused {after} of its packets");
            let publish =
                if ban_manager.passed <= LOGGED_A_SECOND { Events::publish } else { Events::publish_unlogged };
            publish(&mut self.events, kind, range, message);
        }
        self.tell_fleet(banned, Note::Made(None));
        // The bans are in force whether or not the disk takes them.
        if !changes.is_empty() {
            self.list_state.store.append(&changes)?;
        }
        Ok(offences.len() == BATCH)
    }
}
