//! Feeds the finder its samples and the facts about the host, and puts its rules in force.

mod candidates;
mod store;

use std::{
    collections::BTreeMap,
    path::Path,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result};
use limiter_ebpf::{
    abi::{features::Features, verdict::RuleId},
    collections::expiring::Time,
};

use self::store::Store;
use super::{Daemon, change::Next, core::Core, events::Events, rules::Running, watch};
use crate::{
    api::{
        protocol::{Attacks, Batch, Candidate, samples},
        status::{ProtectStatus, Status},
    },
    config::{Config, ProtectMode},
    linux::{bpf::Datapath, host::services::Survey},
    protect::{Attack, AttackReport, Change, Finder, Host, Observation, Purpose, RuleKeys, TICK},
    types::error::Hinted,
};

/// The facts about the host are read this often while all is calm, and otherwise at most this often.
const SURVEY: [Duration; 2] = [Duration::from_secs(10), Duration::from_millis(200)];
/// The state is saved after the first of these, and then after twice as long each time, up to the second.
const SAVE: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(300)];
/// An attack that was last saved as active longer ago than this is over.
const STALE: Duration = Duration::from_secs(600);

pub struct Protector {
    finder: Finder,
    /// Without `[protect]`, this looks for attacks while someone watches.
    adviser: Option<Finder>,
    store: Store,
    survey: Survey,
    host: Host,
    /// When the last survey ended, and how long it took.
    surveyed: Option<(Instant, Duration)>,
    samples: Vec<Observation>,
    /// When the last tick was, if the finder is running.
    ticked: Option<Instant>,
    saved: Instant,
    save_after: Duration,
    /// The finder's rules as they are in force.
    applied: Vec<(u32, RuleKeys)>,
    candidates: Vec<Candidate>,
}

impl Protector {
    pub fn open(folder: &Path) -> Self {
        let (store, host) = (Store::new(folder), Host::default());
        let stored = store.load().inspect_err(|error| log::warn!("{error:#}; the baseline is learned afresh"));
        let (mut finder, saved) = stored.ok().flatten().unwrap_or((Finder::default(), SystemTime::UNIX_EPOCH));
        finder.end(|_| saved.elapsed().is_ok_and(|age| age > STALE), &host, saved);
        let (adviser, survey, surveyed, samples, ticked, applied, candidates) = Default::default();
        Self {
            finder,
            adviser,
            store,
            survey,
            host,
            surveyed,
            samples,
            ticked,
            saved: Instant::now(),
            save_after: SAVE[0],
            applied,
            candidates,
        }
    }

    /// Gives the configuration with the rules that the last daemon had against attacks, so that they have no gap.
    pub fn resume(&mut self, core: &Core<impl Datapath>) -> Option<Running> {
        let enforces = core.running.config.protect.is_some_and(|protect| protect.mode == ProtectMode::Enforce);
        (enforces && !self.finder.attacks().is_empty()).then(|| self.read_host(core).ok())??;
        let rules = self.finder.rules(&self.host);
        let running = with_rules(&core.running, &rules).ok()?;
        self.applied = rules;
        self.renew_deadline(core);
        Some(running)
    }

    pub fn save(&self) -> Result<()> {
        if self.ticked.is_some() && self.adviser.is_none() { self.store.save(&self.finder) } else { Ok(()) }
    }

    pub fn attacks(&self, config: &Config) -> Attacks {
        let with_capture = |report: AttackReport| {
            let path = Some(self.store.capture(report.id)).filter(|path| path.exists());
            AttackReport { capture: path.map(|path| path.display().to_string()), ..report }
        };
        let attacks = self.finder.reports(&self.host).map(with_capture).collect();
        Attacks { mode: config.protect.map(|protect| protect.mode), attacks, candidates: self.candidates.clone() }
    }

    pub fn describe(&self, config: &Config, status: &mut Status) {
        let attacks = self.adviser.as_ref().unwrap_or(&self.finder).attacks();
        status.attacks = attacks.iter().map(|attack| attack.report(&self.host, None)).collect();
        status.protect =
            config.protect.map(|protect| ProtectStatus { mode: protect.mode, attacks: self.finder.count() });
        for rule in &mut status.rules {
            let attack = attacks.iter().find(|attack| Some(attack.id) == rule.attack);
            rule.expires_in = attack.map(Attack::time_left).or(rule.expires_in);
        }
    }

    fn read_host(&mut self, core: &Core<impl Datapath>) -> Result<()> {
        let started = Instant::now();
        self.host = self.survey.read(core.kernel.tracker(), Time::of(core.now()), &core.running.config.management)?;
        self.surveyed = Some((Instant::now(), started.elapsed()));
        Ok(())
    }

    /// If the daemon dies, the rules lapse when their attacks would have ended.
    fn renew_deadline(&self, core: &Core<impl Datapath>) {
        let left = self.finder.attacks().iter().map(Attack::time_left).fold(0.0, f64::max);
        core.kernel.shared().attack_rules_until.set(core.now().after(Duration::from_secs_f64(left) + 4 * TICK).0);
    }

    fn take(&mut self, core: &Core<impl Datapath>, batch: &Batch, records: &[u8]) -> Result<()> {
        let number = |name: &String| core.kernel.layout().rules.get(name).map(|place| place.id);
        let own = BTreeMap::from_iter(
            core.running
                .config
                .rules
                .iter()
                .filter_map(|rule| rule.attack.and_then(|attack| Some((number(&rule.name)?, attack)))),
        );
        for (sample, frame) in samples(records) {
            let Some(seen) = Observation::new(&sample, frame, |id: RuleId| own.get(&id.number()).copied()) else {
                continue;
            };
            if let Some(attack) = self.store.is_capturing().then(|| self.finder.attack_of(&seen, &self.host)).flatten()
            {
                self.store.add(attack, batch.record(&sample, frame))?;
            }
            self.samples.push(seen);
        }
        Ok(())
    }

    /// Has the finder judge the samples since the last tick, if that is due.
    fn tick(&mut self, core: &mut Core<impl Datapath>) -> Result<()> {
        let elapsed = self.ticked.get_or_insert_with(Instant::now).elapsed();
        if elapsed < TICK {
            return Ok(());
        }
        let (samples, protect) = (std::mem::take(&mut self.samples), core.running.config.protect);
        self.ticked = Some(Instant::now());
        let is_alert = self.adviser.as_ref().unwrap_or(&self.finder).is_alert();
        // A host with very many sockets or flows spends a twentieth of its time on this.
        if self.surveyed.is_none_or(|(at, took)| at.elapsed() >= SURVEY[usize::from(is_alert)].max(20 * took)) {
            self.read_host(core).context("cannot look for attacks")?;
        }
        let Some(protect) = protect else {
            let adviser = self.adviser.get_or_insert_default();
            adviser.purpose = Purpose::Advise;
            adviser.tick(samples, elapsed, &self.host, SystemTime::now());
            return Ok(());
        };
        let purpose = if protect.mode == ProtectMode::Enforce { Purpose::Enforce } else { Purpose::Observe };
        // An attack is found again under the new mode.
        let mut changes = self.finder.end(|attack| attack.purpose != purpose, &self.host, SystemTime::now());
        (self.adviser, self.finder.purpose, self.finder.threshold) = (None, purpose, protect.threshold);
        changes.extend(self.finder.tick(samples, elapsed, &self.host, SystemTime::now()));
        self.renew_deadline(core);
        self.announce(changes, &mut core.events)
    }

    fn announce(&mut self, changes: Vec<Change>, events: &mut Events) -> Result<()> {
        for change in changes {
            self.saved = self.saved.checked_sub(self.save_after).unwrap_or(self.saved);
            match change {
                Change::Started(AttackReport { id, summary, .. }) => {
                    events.publish("attack-start", id, format_args!("attack {id} has started: {summary}"));
                    self.store.start_capture(id)?;
                }
                Change::Ended(AttackReport { id, summary, .. }) => {
                    events.publish("attack-end", id, format_args!("attack {id} has ended: {summary}"));
                }
            }
        }
        Ok(())
    }

    fn write(&mut self) -> Result<()> {
        let attacks = self.finder.attacks();
        self.store.write_captures(|id| attacks.iter().any(|attack| attack.id == id))?;
        if self.saved.elapsed() < self.save_after {
            return Ok(());
        }
        (self.saved, self.save_after) = (Instant::now(), SAVE[1].min(2 * self.save_after));
        self.save()
    }
}

fn with_rules(running: &Running, rules: &[(u32, RuleKeys)]) -> Result<Running> {
    let rules =
        rules.iter().map(|(attack, rule)| Config::attack_rule(*attack, &rule.toml())).collect::<Result<_, _>>()?;
    Ok(running.with_attack_rules(rules)?)
}

impl<K: Datapath> Daemon<K> {
    /// Hands the samples to those who watch, and to the finder.
    pub(super) fn take_samples(&mut self) -> Result<()> {
        let (batch, records) = watch::take_samples(&self.core);
        self.watchers.pass(&batch, &records);
        let outcomes = [
            self.protector.take(&self.core, &batch, &records),
            self.protector.tick(&mut self.core),
            self.apply_attack_rules(),
            self.follow_watchers(),
        ];
        // A full disk must not slow the finder down.
        let written = self.protector.write();
        self.inputs.log(written);
        outcomes.into_iter().collect()
    }

    fn apply_attack_rules(&mut self) -> Result<()> {
        let rules = self.protector.finder.rules(&self.protector.host);
        if rules == self.protector.applied {
            return Ok(());
        }
        let running = with_rules(&self.core.running, &rules);
        if let Err(error) = running.and_then(|running| self.apply(Next { running: Some(running), ..Next::default() })) {
            let Protector { finder, applied, .. } = &mut self.protector;
            for (attack, _) in rules.iter().filter(|rule| !applied.contains(rule)) {
                finder.withdraw(*attack, format!("not stopped: {}", Hinted::of(&error).message));
            }
            return Err(error.context("cannot apply the rules against attacks"));
        }
        self.protector.applied = rules;
        Ok(())
    }

    pub(super) fn lift_attack_rule(&mut self, attack: u32) -> Result<()> {
        self.protector.finder.withdraw(attack, "its rule was lifted by a command".into());
        self.apply_attack_rules()
    }

    /// Ends the attacks once `[protect]` has been removed, and the advice once nobody watches.
    pub(super) fn follow_protect(&mut self) -> Result<()> {
        let protector = &mut self.protector;
        if !self.core.kernel.has(Features::SAMPLING) {
            (protector.adviser, protector.ticked, protector.samples) = Default::default();
        }
        if self.core.running.config.protect.is_some() || protector.finder.attacks().is_empty() {
            return Ok(());
        }
        let changes = protector.finder.end(|_| true, &protector.host, SystemTime::now());
        protector.announce(changes, &mut self.core.events)?;
        protector.store.save(&protector.finder).and(self.apply_attack_rules())
    }
}
