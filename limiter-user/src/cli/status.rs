//! `limiter status`.

use std::{
    io::{IsTerminal, stdout},
    time::Duration,
};

use anyhow::Result;
use clap::Args;
use limiter_ebpf::abi::verdict::Reason;

use super::{
    client::Client,
    output::{self, Output, table},
};
use crate::{
    api::{
        protocol::Request,
        status::{FleetStatus, NamedListStatus, RuleStatus, Status},
    },
    breakers::{breaker::BreakerState, degrade::Level},
    config::RuleAction,
    types::text::{counted, grouped, seconds, short},
};

#[derive(Debug, Args)]
pub struct StatusArgs {
    /// Repeat every second
    #[arg(long, short)]
    pub watch: bool,
}

impl StatusArgs {
    pub fn run(self, client: Client, output: Output) -> Result<()> {
        loop {
            let status: Status = client.call(&Request::Status)?;
            if self.watch && !output.json {
                output::write(if stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "\n" })?;
            }
            output.report(&status, render)?;
            if !self.watch {
                return Ok(());
            }
            std::thread::sleep(Duration::from_secs(1));
        }
    }
}

pub fn render(status: &Status) -> String {
    let interfaces = status.interfaces.iter().map(|interface| {
        let note = interface.note.as_ref().map(|note| format!(" ({note})")).unwrap_or_default();
        format!("{}: {}{note}", interface.name, interface.mode)
    });
    let rules = status.rules.iter().map(|rule| {
        let [passed, limited] = [rule.passed, rule.limited].map(|count| grouped(count.packets));
        let [passing, limiting] = [rule.passed_per_second, rule.limited_per_second].map(|rate| short(rate.packets));
        [rule.name.clone(), rule.scope.clone(), limit(rule), passed, passing, limited, limiting]
    });
    let header = ["RULE", "MATCH", "LIMIT", "PASSED", "/s", "LIMITED", "/s"];
    let rules = if status.rules.is_empty() { "no rules".into() } else { table(header, 3, rules) };
    let parts = [
        interfaces.collect::<Vec<_>>().join("\n"),
        totals(status),
        attacks(status),
        rules,
        named_lists(status),
        breakers(status),
        notes(status).join("\n"),
    ];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
}

fn totals(status: &Status) -> String {
    let mut rows = Vec::new();
    for (name, total, rate) in
        [("passed", status.passed, status.passed_per_second), ("dropped", status.dropped, status.dropped_per_second)]
    {
        rows.push([
            name.into(),
            grouped(total.packets),
            short(total.bytes),
            short(rate.packets),
            short(rate.bytes * 8),
        ]);
    }
    for name in Reason::ALL.iter().filter(|reason| !reason.passes()).map(|reason| reason.name()) {
        if let Some(count) = status.reasons.get(name).filter(|count| count.packets > 0) {
            rows.push([
                format!("  {}", name.replace('_', " ")),
                grouped(count.packets),
                short(count.bytes),
                String::new(),
                String::new(),
            ]);
        }
    }
    table(["", "PACKETS", "BYTES", "PACKETS/s", "BITS/s"], 1, rows)
}

fn attacks(status: &Status) -> String {
    let lines = Vec::from_iter(status.attacks.iter().map(|attack| format!("ATTACK {}: {}", attack.id, attack.summary)));
    match status.protect {
        Some(protect) if lines.is_empty() => format!("protect ({}): no attack now", protect.mode),
        _ => lines.join("\n"),
    }
}

pub fn limit(rule: &RuleStatus) -> String {
    let action = if rule.action == RuleAction::Drop { String::new() } else { format!(", {}", rule.action) };
    format!("{}{action}", rule.limit)
}

fn named_lists(status: &Status) -> String {
    let rows = status.named_lists.iter().map(|list| {
        let age = list.age.map(|age| format!("{} ago", seconds(Duration::from_secs_f64(age))));
        let refreshed = match (age, list.stale) {
            (Some(age), true) => age + ", stale",
            (None, true) => "never".into(),
            (age, false) => age.unwrap_or_default(),
        };
        let entries = if list.loaded { grouped(list.entries as u64) } else { "not loaded".into() };
        [format!("@{}", list.name), list.source.clone().unwrap_or_default(), refreshed, entries]
    });
    if status.named_lists.is_empty() { String::new() } else { table(["LIST", "FROM", "REFRESHED", "ENTRIES"], 3, rows) }
}

fn breakers(status: &Status) -> String {
    let row = |name: String, state: BreakerState, shed: bool, left: Option<f64>, cause: &str, refused: String| {
        let next = if state == BreakerState::Closed { " for" } else { ", retry in" };
        let left = left.map(|left| format!("{next} {}", seconds(Duration::from_secs_f64(left)))).unwrap_or_default();
        [name, format!("{}{state}{left}", if shed { "shed, " } else { "" }), cause.into(), refused]
    };
    let mut rows = Vec::new();
    for own in status.services.iter().chain(&status.dependencies) {
        rows.push(row(own.name.clone(), own.state, own.shed, own.expires_in, &own.cause, grouped(own.refused)));
        for part in own.addresses.iter().filter(|_| own.addresses.len() > 1) {
            let address = part.address.map(|address| format!("  {address}")).unwrap_or_default();
            rows.push(row(address, part.state, false, part.expires_in, &part.cause, String::new()));
        }
    }
    if rows.is_empty() { String::new() } else { table(["BREAKER", "STATE", "WHY", "REFUSED"], 3, rows) }
}

pub fn fleet_notes(fleet: &FleetStatus) -> Vec<String> {
    let rules = if fleet.version == 0 { String::new() } else { format!(", rules version {}", fleet.version) };
    let summary = format!("fleet {} at {}: {}{rules}", fleet.name, fleet.store, counted(fleet.size.into(), "host"));
    let problem = fleet.problem.as_ref().map(|why| format!("this host refuses the latest rules: {why}"));
    [Some(summary), fleet.error.clone(), problem].into_iter().flatten().collect()
}

fn notes(status: &Status) -> Vec<String> {
    let degrade = &status.degrade;
    let mut notes =
        Vec::from_iter((degrade.level != Level::Off).then(|| format!("degrade {}: {}", degrade.level, degrade.cause)));
    let lists = status.lists;
    let held = [(lists.allows, "allow"), (lists.blocks, "block"), (lists.bans, "ban")]
        .into_iter()
        .filter(|(count, _)| *count > 0);
    notes.extend(held.map(|(count, noun)| counted(count, noun)).reduce(|all, next| format!("{all}, {next}")));
    notes.extend(status.failed_lists.iter().map(ToString::to_string));
    let failed =
        |list: &NamedListStatus| Some(format!("list {} failed to refresh: {}", list.name, list.error.as_ref()?));
    notes.extend(status.named_lists.iter().filter_map(failed));
    if lists.bans_refused > 0 {
        notes.push(format!("there was no room to ban {} offenders", grouped(lists.bans_refused)));
    }
    notes.extend(status.fleet.iter().flat_map(fleet_notes));
    for RuleStatus { name, table, expires_in, share, attack, .. } in &status.rules {
        notes.extend(share.map(|share| format!("{name}: this host has {:.1}% of the limit", 100.0 * share)));
        notes.extend(expires_in.map(|left| seconds(Duration::from_secs_f64(left))).map(|left| match attack {
            Some(_) => format!("{name}: lifted in {left}, unless the attack goes on"),
            None => format!("{name}: set for {left} more"),
        }));
        if table.overflowing {
            let slots = grouped(table.slots.into());
            notes.push(format!(
                "{name}: table full: sources beyond its {slots} slots are limited together; raise `memory`"
            ));
        }
        if table.evicted > 0 {
            let (slots, evicted, rate) =
                (grouped(table.slots.into()), grouped(table.evicted), short(table.evicted_per_second));
            notes.push(format!(
                "{name}: table pressure: {evicted} of the lightest sources evicted from {slots} slots ({rate}/s now)"
            ));
        }
    }
    notes
}
