//! Joining and leaving a fleet with a configuration file, and the rules that it publishes.

use anyhow::Result;

use super::Member;
use crate::{
    config::{Rule, fleet::published},
    daemon::{Daemon, change::Next, rules::Running},
    fleet::{RulesVersion, copy::CacheRecord, holder::Holder},
    linux::bpf::Datapath,
    lists::configured::ConfiguredLists,
    types::{error::Hinted, text::counted},
};

fn rules_of(rules_version: &RulesVersion) -> Result<Vec<Rule>> {
    published(&rules_version.text)
        .map_err(|problem| problem.in_file(format_args!("version {}", rules_version.version), &rules_version.text))
}

impl<K: Datapath> Daemon<K> {
    /// Puts a configuration file in force, and joins, changes or leaves a fleet as it says. Gives the warnings.
    pub(in crate::daemon) fn apply_file(
        &mut self,
        running: Running,
        configured: ConfiguredLists,
    ) -> Result<Vec<String>> {
        let terms = Member::terms(&running, &self.setup.instance);
        if terms == self.fleet.as_ref().map(|member| (member.access.clone(), member.copy.identity.host.clone())) {
            let warnings = self.apply_lists(running, configured)?;
            // The host's own rules may have made room.
            if let Some((rules_version, _)) = self.fleet.as_mut().and_then(|member| member.refused.take()) {
                self.adopt_rules(rules_version);
            }
            return Ok(warnings);
        }

        // At the start, a password or a certificate that is missing must not keep the limits from loading.
        terms.iter().filter(|_| self.has_started()).try_for_each(|(access, _)| access.client().map(drop))?;
        let open = |terms| Member::open(terms, &self.setup.store, Holder::new(self.core.now()));
        let mut member = terms.map(open).transpose()?;
        let mut running = running.with_published(Vec::new())?;
        if let Some(member) = &mut member
            && let Some(rules_version) = member.copy.rules_version.take()
        {
            match rules_of(&rules_version).and_then(|rules| self.fitted(&running, rules)) {
                Ok(fitted) => (running, member.copy.rules_version) = (fitted, Some(rules_version)),
                Err(error) => {
                    log::error!("the fleet's rules are not in force: {error:#}");
                    member.refused = Some((rules_version, Hinted::of(&error)));
                }
            }
        }
        let old = std::mem::replace(&mut self.fleet, member);
        let warnings = match self.apply_lists(running, configured) {
            Ok(warnings) => warnings,
            Err(error) => {
                self.fleet = old;
                return Err(error);
            }
        };
        let id = self.fleet.as_ref().map(|member| member.copy.identity.id.clone());
        old.filter(|old| Some(&old.copy.identity.id) != id.as_ref()).into_iter().for_each(Member::leave);
        // The change is in force, and each second tries again.
        let connected = self.fleet.iter_mut().try_for_each(Member::connect);
        self.inputs.log(connected);
        Ok(warnings)
    }

    /// Gives `running` with these published rules, if they compile together.
    pub(super) fn fitted(&self, running: &Running, rules: Vec<Rule>) -> Result<Running> {
        let running = running.with_published(rules)?;
        crate::compile::alone(&running.config, &self.core.kernel.target(&[]))?;
        Ok(running)
    }

    /// Puts the fleet's rules in force whole, or keeps the ones that are.
    pub(super) fn adopt_rules(&mut self, rules_version: RulesVersion) {
        let outcome = rules_of(&rules_version).and_then(|rules| {
            let count = rules.len();
            let running = self.core.running.with_published(rules)?;
            self.apply(Next { running: Some(running), ..Next::default() }).map(|()| count)
        });
        let (Some(member), version) = (&mut self.fleet, rules_version.version) else { return };
        match outcome {
            Ok(count) => {
                let message = format!("version {version} of the fleet's rules is in force: {}", counted(count, "rule"));
                self.core.events.publish("fleet-rules", version, message);
                _ = member
                    .copy
                    .store
                    .commit(&[CacheRecord::Rules(rules_version.clone())])
                    .inspect_err(|why| log::error!("{why:#}"));
                (member.copy.rules_version, member.refused) = (Some(rules_version), None);
            }
            Err(error) => {
                let message =
                    format!("version {version} of the fleet's rules is refused, and changes nothing: {error:#}");
                log::error!("{message}");
                self.core.events.publish_unlogged("fleet-rules-failed", version, message);
                member.refused = Some((rules_version, Hinted::of(&error)));
            }
        }
    }
}
