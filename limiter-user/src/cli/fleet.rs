//! `limiter fleet`.

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use clap::{Args, Subcommand};

use super::{
    client::Client,
    output::{Output, table},
    status::fleet_notes,
};
use crate::{
    api::protocol::{Request, Roster},
    compile::{self, Target},
    config::{
        Config, Problem, Texts,
        fleet::{MAX_PUBLISHED_BYTES, published},
    },
    files,
    types::text::{counted, grouped, seconds},
};

#[derive(Debug, Args)]
pub struct FleetArgs {
    #[command(subcommand)]
    verb: Option<FleetVerb>,
}

#[derive(Debug, Subcommand)]
enum FleetVerb {
    /// Show each host, its version of the rules, its shares and when it was last seen
    Status,
    /// Validate a file of rules, and publish it in place of the fleet's rules
    Apply { file: PathBuf },
    /// Give the shares of hosts that are gone for good to the others
    Forget {
        /// Silent hosts [default: all of them]
        hosts: Vec<String>,
    },
}

impl FleetArgs {
    pub fn run(self, client: Client, output: Output) -> Result<()> {
        let request = match self.verb.unwrap_or(FleetVerb::Status) {
            FleetVerb::Status => return output.report(&client.call(&Request::Roster)?, render),
            FleetVerb::Forget { hosts } => Request::Forget { hosts },
            FleetVerb::Apply { file } => {
                let text = files::read(&file, MAX_PUBLISHED_BYTES)?;
                let located = |problem: Problem| problem.in_file(file.display(), &text);
                published(&text).map_err(located)?;
                compile::alone(&Config::read_unresolved(&Texts::of(&text))?, &Target::default()).map_err(located)?;
                Request::Publish { text }
            }
        };
        output.done(&client.call(&request)?)
    }
}

fn render(roster: &Roster) -> String {
    let rows = roster.hosts.iter().map(|host| {
        let shares = host.shares.iter().map(|(rule, share)| format!("{rule} {:.1}%", 100.0 * share));
        let seen = match host.last_seen {
            _ if !roster.fleet.connected => "-".into(),
            ago if host.silent => format!("{} ago, silent", seconds(Duration::from_secs(ago as u64))),
            ago => format!("{ago:.1}s ago"),
        };
        [
            format!("{}{}", host.name, if host.this { " (this host)" } else { "" }),
            if host.version == 0 { "none".into() } else { format!("version {}", host.version) },
            seen,
            shares.collect::<Vec<_>>().join(", "),
            grouped(host.heavy_keys as u64),
        ]
    });
    let others = roster.hosts.iter().filter(|host| !host.this);
    let mut notes: Vec<_> = others
        .filter_map(|host| Some(format!("{} refuses the latest rules: {}", host.name, host.problem.as_ref()?)))
        .collect();
    if roster.missing > 0 {
        notes.push(format!("{} not back since the store lost its data", counted(roster.missing, "host")));
    }
    if roster.missing > 0 || roster.hosts.iter().any(|host| host.silent) {
        notes.push("a silent host keeps its share for an hour; if it is gone for good, run `fleet forget`".into());
    }
    let hosts = table(["HOST", "RULES", "LAST SEEN", "SHARES", "HEAVY SOURCES"], 4, rows);
    [fleet_notes(&roster.fleet).join("\n"), hosts, notes.join("\n")].join("\n\n").trim_end().into()
}
