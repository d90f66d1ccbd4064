//! `limiter attacks` and `limiter suggest`.

use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use super::{client::Client, flags::duration, output::Output};
use crate::{
    api::{
        protocol::{Attacks, Frames, Request},
        status::Status,
    },
    protect::{AttackReport, RuleKeys},
};

pub fn list(client: Client, output: Output) -> Result<()> {
    output.report(&client.call(&Request::Attacks)?, |Attacks { mode, attacks, candidates }| {
        let mut parts = Vec::from_iter(attacks.iter().map(render));
        parts.extend(candidates.iter().map(|other| format!("on {}: {}", other.host, other.summary)));
        let advice = "attacks are looked for only with `limiter protect`, or with [protect] in the file";
        parts.extend(if mode.is_none() { Some(advice.into()) } else { parts.is_empty().then(|| "no attacks".into()) });
        parts.join("\n\n")
    })
}

pub fn render(attack: &AttackReport) -> String {
    let AttackReport { id, started, summary, rule, .. } = attack;
    let when = attack.ended.as_ref().map_or(format!("ACTIVE since {started}"), |ended| format!("{started} to {ended}"));
    let capture = attack.capture.as_ref().map(|path| format!("\n  capture: {path}")).unwrap_or_default();
    let keys = rule.keys().0.into_iter().map(|(key, values)| format!("{key} {}", values.concat()));
    format!("attack {id}, {when}\n  {summary}\n  rule: {}{capture}", Vec::from_iter(keys).join("; "))
}

#[derive(Debug, Args)]
#[command(after_help = "Example:\n  sudo limiter suggest >> /etc/limiter/limiter.toml && sudo limiter reload")]
pub struct Suggest {
    /// How long to watch
    #[arg(long = "for", value_name = "DURATION", value_parser = duration, default_value = "2s")]
    duration: Duration,
}

#[derive(Serialize)]
struct Suggestions {
    rules: Vec<RuleKeys>,
    toml: String,
}

impl Suggest {
    pub fn run(self, client: Client, output: Output) -> Result<()> {
        let (mut stream, started) = (client.follow(&Request::Samples(Frames::None))?, Instant::now());
        while started.elapsed() < self.duration {
            stream.batch()?;
        }
        let Status { mut attacks, protect, .. } = client.call(&Request::Status)?;
        attacks.retain(|attack| attack.packets_per_second > 0);
        let mut toml = String::new();
        for attack in &attacks {
            let note = if attack.applied { "# This rule is in force already, until the attack ends.\n" } else { "" };
            toml += &format!("\n# {}\n{note}{}", attack.summary, attack.suggestion().toml());
        }
        toml += match (attacks.is_empty(), protect) {
            (true, _) => "# Nothing that passes now looks like an attack.",
            (false, None) => "\n# Without [protect] there is no baseline. Make sure that real clients do not match.",
            (false, Some(_)) => "",
        };
        let rules = attacks.iter().map(AttackReport::suggestion).collect();
        output.report(&Suggestions { rules, toml }, |all| all.toml.trim_end().into())
    }
}
