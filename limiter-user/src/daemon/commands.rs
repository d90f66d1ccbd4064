//! The commands that change what is in force: `reload`, `set`, `unset`, `block`, `allow` and their opposites.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Daemon, change::Next, fleet::Note, lists::EntryChange, rules::Running, save::Save};
use crate::{
    api::protocol::{Addition, Done},
    config::edit::Keys,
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
        let (config, folder) = (running.config.clone(), running.folder().to_owned());
        let configured = self.in_background(move || ConfiguredLists::read(&config, &folder))??;
        configured.files.iter().try_for_each(|(_, list)| self.lists.check_list(list))?;
        let warnings = self.apply_file(running, configured)?;
        let summary = self.lists.configured.summary(&self.core.running.config);
        Ok(Done { message: format!("reloaded: {summary}"), warnings })
    }

    /// Makes a change that brings new lists, and gives the warnings about them.
    pub(super) fn apply_lists(&mut self, running: Running, configured: ConfiguredLists) -> Result<Vec<String>> {
        let running = running.with_ssh_ports(self.sshd.ports())?.unwrap_or(running);
        let next = Next { running: Some(running), configured: Some(configured.into()), ..Next::default() };
        self.apply(next).inspect_err(|_| _ = self.health.follow_routes(&mut self.core))?;
        let review = self.lists.review();
        Ok(self.in_background(review).unwrap_or_else(|error| vec![format!("{error:#}")]))
    }

    /// Carries out `set`, or with no keys `unset`.
    pub(super) fn edit(&mut self, name: &str, keys: Option<&Keys>, duration: Option<Duration>) -> Result<Done> {
        let (running, edit) = self.core.running.edited(name, keys, duration)?;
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
        Ok(Done::new(format!("rule {}: {what} ({kept})", quoted(name))))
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

    pub(super) fn add(&mut self, addition: Addition) -> Result<Done> {
        let is_guarded = addition.kind == Kind::Block && !addition.force;
        let protected = is_guarded.then(|| self.discover_protected(&self.core.running.config)).transpose()?;
        let (change, mut done) = self.lists.plan_addition(addition, protected, &self.fleet, self.core.now())?;
        let (blocked, note) = (change.blocks(), Note::Made(change.owner.as_ref().and_then(|owner| owner.name.clone())));
        self.fleet.iter().try_for_each(|member| member.check_room(blocked.len()))?;
        self.change_entries(change)?;
        done.warnings.extend(self.fleet.as_mut().and_then(|member| member.tell(blocked, note)));
        Ok(done)
    }

    /// With an owner's name, only that owner's blocks go. Without, everyone's do, and the bans too.
    pub(super) fn remove(&mut self, kind: Kind, ranges: Vec<AddressRange>, owner: Option<String>) -> Result<Done> {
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
