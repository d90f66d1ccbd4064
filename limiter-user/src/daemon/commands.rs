//! The commands that change what is in force: `reload`, `set`, `unset`, `block`, `allow` and their opposites.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::{
    Daemon,
    change::Next,
    fleet::Note,
    lists::EntryChange,
    rules::{FileEdit, Running},
    save::Save,
};
use crate::{
    api::protocol::{Addition, Done},
    config::{ConfigChanges, edit::Keys},
    fleet::replica::DenyTarget,
    linux::bpf::Datapath,
    lists::{configured::ConfiguredLists, entries::Kind},
    types::{
        addresses::AddressRange,
        text::{bare, quoted, seconds},
    },
};

impl<K: Datapath> Daemon<K> {
    pub(super) fn reload(&mut self) -> Result<Done> {
        self.follow_interfaces()?;
        let running = self.core.running.reloaded()?;
        let (config, folder, copies) =
            (running.config.clone(), running.folder().to_owned(), self.lists.feeds.copies.clone());
        let configured = self.in_background(move || ConfiguredLists::read(&config, &folder, &copies))??;
        configured.all().try_for_each(|list| self.lists.check_list(list))?;
        let files: Vec<_> = configured.changed_since(&self.lists.configured).map(Path::to_owned).collect();
        let before = self.core.running.config.clone();
        let mut warnings = self.apply_file(running, configured)?;

        let config = &self.core.running.config;
        let changes = ConfigChanges { files, ..ConfigChanges::between(&before, config) };
        let touched = config.rules.iter().filter(|rule| changes.rules.touch(&rule.name));
        warnings.extend(touched.filter_map(|rule| rule.sparing(&config.management)));
        let message = format!("reloaded: {}{changes}", self.lists.configured.summary(config));
        Ok(Done { warnings, changes: Some(changes.clone()), ..Done::new(message, !changes.is_empty()) })
    }

    /// Makes a change that brings new lists, and gives the warnings about them.
    pub(super) fn apply_lists(&mut self, running: Running, configured: ConfiguredLists) -> Result<Vec<String>> {
        let running = running.with_ssh_ports(self.sshd.ports())?.unwrap_or(running);
        let next = Next { running: Some(running), configured: Some(configured.into()), ..Next::default() };
        // A daemon that cannot start leaves the hooks to the policy that is still in force.
        self.apply(next).inspect_err(|_| _ = self.has_started().then(|| self.health.follow_routes(&mut self.core)))?;
        let followed = self.lists.follow_file(&self.core.running, self.core.now());
        self.inputs.log(followed);
        let review = self.lists.review();
        let mut warnings = self.in_background(review).unwrap_or_else(|error| vec![format!("{error:#}")]);
        warnings.extend(self.lists.configured.unfetched(&self.core.running.config));
        Ok(warnings)
    }

    /// Carries out `set`, or with no keys `unset`.
    pub(super) fn edit(&mut self, name: &str, keys: Option<&Keys>, duration: Option<Duration>) -> Result<Done> {
        let against =
            self.core.running.config.rules.iter().find(|rule| rule.name == bare(name)).and_then(|rule| rule.attack);
        if let Some(attack) = against.filter(|_| keys.is_none()) {
            self.lift_attack_rule(attack)?;
            return Ok(Done::new(format!("rule {}: lifted until its attack has ended", quoted(name)), true));
        }
        let (running, edit) = self.core.running.edited(name, keys, duration)?;
        let changed = running.differs_from(&self.core.running) || edit.as_ref().is_some_and(FileEdit::changes_file);
        let save = edit.as_ref().map_or(Save::Nothing, Save::File);
        self.apply(Next { running: Some(running), save, ..Next::default() })?;

        let rule = self.core.running.config.rules.iter().find(|rule| rule.name == bare(name));
        let what = rule.map_or("removed".into(), |rule| format!("{} at {}", rule.scope.summary(), rule.limit));
        let kept = match (duration, &edit) {
            (Some(duration), _) => format!("for {}", seconds(duration)),
            (None, Some(edit)) if !edit.changes_file() => format!("as {} already says", edit.path.display()),
            (None, Some(edit)) => format!("saved to {}", edit.path.display()),
            (None, None) => "not saved, as the daemon has no configuration file".into(),
        };
        let warnings = Vec::from_iter(rule.and_then(|rule| rule.sparing(&self.core.running.config.management)));
        Ok(Done { warnings, ..Done::new(format!("rule {}: {what} ({kept})", quoted(name)), changed) })
    }

    /// Undoes each `--for` that has run out.
    pub(super) fn expire_overrides(&mut self) -> Result<()> {
        let (running, names) = self.core.running.expired(Instant::now())?;
        self.apply(Next { running: Some(running), ..Next::default() })?;
        for name in names {
            self.core.events.publish("rule", &name, format_args!("the change to rule {} has expired", quoted(&name)));
        }
        Ok(())
    }

    pub(super) fn add(&mut self, mut addition: Addition) -> Result<Done> {
        addition.ranges.extend(self.lists.expand(&self.core.running.config, &addition.lists)?);
        let kind = addition.kind.name();
        let snapshot = addition.lists.first().map(|name| {
            format!("these are the entries that @{name} has now; to follow the list, put it under `{kind}` in the file")
        });
        let is_guarded = addition.kind == Kind::Block && !addition.force;
        let protected = is_guarded.then(|| self.discover_protected(&self.core.running.config)).transpose()?;
        let (change, mut done) = self.lists.plan_addition(addition, protected, &self.fleet, self.core.now())?;
        let (blocked, note) = (change.blocks(), Note::Made(change.owner.as_ref().and_then(|owner| owner.name.clone())));
        self.fleet.iter().try_for_each(|member| member.check_room(blocked.len()))?;
        self.change_entries(change)?;
        done.warnings
            .extend(self.fleet.as_mut().and_then(|member| member.tell(blocked, note)).into_iter().chain(snapshot));
        Ok(done)
    }

    /// With an owner's name, only that owner's blocks go. Without, everyone's do, and the bans too.
    pub(super) fn remove(
        &mut self,
        kind: Kind,
        mut ranges: Vec<AddressRange>,
        lists: &[String],
        owner: Option<String>,
    ) -> Result<Done> {
        ranges.extend(self.lists.expand(&self.core.running.config, lists)?);
        let (change, removal) = self.lists.plan_removal(kind, ranges, owner, self.core.now())?;
        let mut lifted = change.blocks();
        self.change_entries(change)?;
        for &range in &removal.unbans {
            self.bans.unban(range, &mut self.lists.bans, &mut self.core.kernel);
            lifted.push(DenyTarget::Ban(range));
        }
        let note = removal.owner.clone().map_or(Note::LiftedAll, |owner| Note::Lifted(owner.name));
        let untold = self.fleet.as_mut().and_then(|member| member.tell(lifted, note));
        let mut done = self.lists.describe_removal(removal, &self.fleet, self.core.now())?;
        done.warnings.extend(untold);
        Ok(done)
    }

    fn change_entries(&mut self, EntryChange { kind, edits, stored, .. }: EntryChange) -> Result<()> {
        if edits.is_empty() {
            // Bans are no part of the policy.
            return if stored.is_empty() { Ok(()) } else { self.lists.store.commit(&stored) };
        }
        let undo = self.lists.edit(kind, edits, self.core.now());
        self.apply(Next { save: Save::Store(&stored), ..Next::default() }).inspect_err(|_| self.lists.undo(undo))
    }
}
