//! `limiter why`.

use std::net::IpAddr;

use anyhow::{Context, Result};
use clap::Args;

use super::{
    client::Client,
    flags::{Misuse, PacketFlags},
    output::Output,
};
use crate::{
    api::{
        protocol::Request,
        why::{Answer, Question},
    },
    config::RuleAction,
    types::{addresses::AddressRange, text::grouped},
};

#[derive(Debug, Args)]
#[command(after_help = "Asking uses up nothing.\n\nExample:\n  limiter why 198.51.100.7 udp/53 --source-port 123")]
pub struct Why {
    /// The source; of a prefix, its first address
    #[arg(value_name = "ADDR", value_parser = address, required_unless_present = "from", conflicts_with = "from")]
    source: Option<IpAddr>,
    /// The same as ADDR
    #[arg(long, value_name = "ADDR", value_parser = address)]
    from: Option<IpAddr>,
    /// Protocol and destination port, like udp/53 [default: each kind that a rule names]
    #[arg(value_name = "TRAFFIC")]
    traffic: Vec<String>,
    /// The destination [default: an address of the interface]
    #[arg(long, value_name = "ADDR", value_parser = address)]
    to: Option<IpAddr>,
    /// The same as TRAFFIC
    #[arg(long = "match", value_name = "TRAFFIC")]
    matched: Vec<String>,
    /// Ask about a packet of an open connection, in place of its first
    #[arg(long)]
    established: bool,
    #[command(flatten)]
    packet: PacketFlags,
}

fn address(text: &str) -> Result<IpAddr, String> {
    text.parse::<AddressRange>().map(|range| range.first.ip(range.family))
}

impl Why {
    pub fn run(self, client: Client, output: Output) -> Result<()> {
        let Self { source, from, traffic, matched, to, established, packet: PacketFlags(conditions) } = self;
        let source = source.or(from).context("no source is given")?;
        let traffic = Some([traffic, matched].concat().join(" ")).filter(|text| !text.is_empty());
        let question = Question { source, traffic, destination: to, conditions, established };
        question.packet().map_err(Misuse::new)?;
        output.report(&client.call(&Request::Why(question))?, render)
    }
}

fn render(answer: &Answer) -> String {
    let mut lines = Vec::new();
    for fate in &answer.packets {
        let (verdict, source) = (fate.verdict, answer.source);
        lines.push(format!("{verdict}  {} from {source} to {}: {}", fate.traffic, fate.destination, fate.because));
        lines.extend(fate.rules.iter().map(|rule| {
            let (left, of) = (grouped(rule.left), grouped(rule.of));
            let observes = if rule.action == RuleAction::Observe { ", only observed" } else { "" };
            if rule.of == 0 {
                return format!("      rule {}: admits nothing ({}{observes})", rule.name, rule.limit);
            }
            format!("      rule {}: {left} of {of} {} left ({}{observes})", rule.name, rule.unit, rule.limit)
        }));
    }
    if answer.untried > 0 {
        lines.push(format!("{} more kinds of traffic have rules; name one, like udp/53", answer.untried));
    }
    lines.join("\n")
}
