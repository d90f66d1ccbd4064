//! A [`Status`] in Prometheus's text format. Every label's values come from the configuration, and none from traffic.
//!
//! `prometheus-client` writes only OpenMetrics, whose counters `promtool check metrics` takes to be undocumented.

use std::fmt::Write;

use limiter_ebpf::abi::verdict::Reason;
use strum::VariantArray;

use super::status::{InterfaceMode, NamedListStatus, RuleStatus, Status};
use crate::{breakers::breaker::BreakerState, state::totals::Count, types::text::is_disruptive};

struct Exposition(String);

impl Exposition {
    /// A name that ends in `_total` makes a counter, and any other a gauge.
    fn family<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        labels: [&str; N],
        series: impl IntoIterator<Item = ([&'a str; N], u64)>,
    ) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        _ = writeln!(self.0, "# HELP limiter_{name} {help}\n# TYPE limiter_{name} {kind}");
        for (values, number) in series {
            self.0.extend(["limiter_", name]);
            for (place, (label, value)) in labels.into_iter().zip(values).enumerate() {
                self.0.extend([if place == 0 { "{" } else { "," }, label, "=\""]);
                for character in value.chars() {
                    match character {
                        '\\' | '"' => self.0.extend(['\\', character]),
                        // Linux lets an interface's name hold these, and the format has no escape for them.
                        _ if is_disruptive(character) => self.0.push(char::REPLACEMENT_CHARACTER),
                        _ => self.0.push(character),
                    }
                }
                self.0.push('"');
            }
            _ = writeln!(self.0, "{} {number}", if N == 0 { "" } else { "}" });
        }
    }
}

pub fn render(status: &Status) -> String {
    let mut page = Exposition(String::new());
    page.family("build_info", "The version that is running.", ["version"], [([env!("CARGO_PKG_VERSION")], 1)]);
    traffic(&mut page, status, ["packets", "Packets"], |count| count.packets);
    traffic(&mut page, status, ["bytes", "Bytes of IP length"], |count| count.bytes);

    let mut by_rule = |name, help, value: fn(&RuleStatus) -> u64| {
        page.family(name, help, ["rule"], status.rules.iter().map(|rule| ([rule.name.as_str()], value(rule))));
    };
    by_rule("rule_slots", "Capacity of the rule's table, in entries.", |rule| rule.table.slots.into());
    by_rule("rule_overflowing", "1 while the rule's table is too small and cannot grow.", |rule| {
        rule.table.overflowing.into()
    });
    by_rule("rule_evictions_total", "Active entries evicted from the rule's table.", |rule| rule.table.evicted);

    let interfaces = status.interfaces.iter().flat_map(|interface| {
        InterfaceMode::VARIANTS
            .iter()
            .map(|&mode| ([interface.name.as_str(), mode.into()], (interface.mode == mode).into()))
    });
    page.family("interface_mode", "1 for the mode that the interface is in.", ["interface", "mode"], interfaces);

    let lists = status.lists;
    let entries = [("allow", lists.allows), ("block", lists.blocks), ("ban", lists.bans)];
    page.family(
        "list_entries",
        "Active allowlist, blocklist and ban entries.",
        ["list"],
        entries.map(|(list, held)| ([list], held as u64)),
    );
    let help = "List files that failed to load at the start, by fallback.";
    let failed = |copy| status.failed_lists.iter().filter(|list| list.uses_copy == copy).count() as u64;
    page.family("lists_failed", help, ["fallback"], [(["last_good_copy"], failed(true)), (["none"], failed(false))]);
    let mut by_list = |name, help, value: fn(&NamedListStatus) -> Option<u64>| {
        page.family(
            name,
            help,
            ["list"],
            status.named_lists.iter().filter_map(|list| Some(([list.name.as_str()], value(list)?))),
        );
    };
    by_list("named_list_entries", "Entries of the named list.", |list| Some(list.entries as u64));
    by_list("list_age_seconds", "Time since the list was last refreshed.", |list| list.age.map(|age| age as u64));
    by_list("list_stale", "1 if the list has missed three refreshes, or was never fetched.", |list| {
        Some(list.stale.into())
    });
    page.family(
        "bans_refused_total",
        "Bans not applied because the ban table was full.",
        [],
        [([], lists.bans_refused)],
    );

    let kinds = [("service", &status.services), ("dependency", &status.dependencies)];
    let mut breakers = Vec::new();
    for (kind, all) in kinds {
        for breaker in all {
            let series =
                |&state: &BreakerState| ([kind, breaker.name.as_str(), state.into()], (state == breaker.state).into());
            breakers.extend(BreakerState::VARIANTS.iter().map(series));
        }
    }
    page.family("breaker_state", "1 for the state that the breaker is in.", ["kind", "name", "state"], breakers);
    let refusals =
        kinds.into_iter().flat_map(|(kind, all)| all.iter().map(move |own| ([kind, own.name.as_str()], own.refused)));
    let help = "Packets to a service, or calls to a dependency, that were refused.";
    page.family("breaker_refusals_total", help, ["kind", "name"], refusals);
    let help = "0 while nothing is shed, 1 for services of low priority, and 2 for all but the critical ones.";
    page.family("degrade_level", help, [], [([], status.degrade.level as u64)]);
    if let Some(protect) = status.protect {
        let rate = status.attacks.iter().map(|attack| attack.packets_per_second).sum();
        page.family("attacks_total", "Attacks that have been found.", [], [([], protect.attacks.into())]);
        page.family("attacks_active", "Attacks that have not yet ended.", [], [([], status.attacks.len() as u64)]);
        page.family("attack_packets_per_second", "The rate of all active attacks, from samples.", [], [([], rate)]);
    }
    if let Some(fleet) = &status.fleet {
        page.family("fleet_connected", "1 while the fleet's store answers.", [], [([], fleet.connected.into())]);
        page.family(
            "fleet_hosts",
            "Hosts in the fleet, as of the last exchange with the store.",
            [],
            [([], fleet.size.into())],
        );
        page.family(
            "fleet_rules_version",
            "Version of the published rules in force.",
            [],
            [([], fleet.version.into())],
        );
        let refused = [([], fleet.problem.is_some().into())];
        page.family("fleet_rules_refused", "1 while later rules cannot be put in force here.", [], refused);
    }
    page.0
}

fn traffic(page: &mut Exposition, status: &Status, [unit, what]: [&str; 2], amount: fn(Count) -> u64) {
    let reasons = Reason::ALL.iter().map(|reason| {
        let name = reason.name();
        let verdict = if reason.passes() { "passed" } else { "dropped" };
        ([verdict, name], amount(status.reasons.get(name).copied().unwrap_or_default()))
    });
    page.family(&format!("{unit}_total"), &format!("{what}, by verdict and reason."), ["verdict", "reason"], reasons);

    let rules = status.rules.iter().flat_map(|rule| {
        [("passed", rule.passed), ("limited", rule.limited)]
            .map(|(outcome, count)| ([rule.name.as_str(), outcome], amount(count)))
    });
    let help = format!("{what} that a rule passed, and those over its limit whatever its action.");
    page.family(&format!("rule_{unit}_total"), &help, ["rule", "outcome"], rules);
}
