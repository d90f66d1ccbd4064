//! `limiter why`.

use std::net::IpAddr;

use anyhow::Result;
use clap::Args;

use super::{client::Client, flags::Misuse, output::Output};
use crate::{
    api::{
        protocol::Request,
        why::{Answer, Question},
    },
    config::{RuleAction, Traffic},
    types::{addresses::AddressRange, text::grouped},
};

#[derive(Debug, Args)]
#[command(after_help = "Asking uses up nothing.\n\nExample:\n  limiter why 198.51.100.7 udp/53")]
pub struct Why {
    /// The source; of a prefix, its first address
    #[arg(value_name = "ADDR", value_parser = address)]
    source: IpAddr,
    /// Protocol and destination port, like udp/53 [default: each kind that a rule names]
    #[arg(value_name = "TRAFFIC")]
    traffic: Vec<String>,
    /// The destination [default: an address of the interface]
    #[arg(long, value_name = "ADDR", value_parser = address)]
    to: Option<IpAddr>,
    /// The packet's IP length
    #[arg(long, value_name = "BYTES", default_value_t = 100)]
    length: u16,
    /// Ask about a TCP packet of an open connection, in place of a SYN
    #[arg(long)]
    established: bool,
}

fn address(text: &str) -> Result<IpAddr, String> {
    text.parse::<AddressRange>().map(|range| range.first.ip(range.family))
}

impl Why {
    pub fn run(self, client: Client, output: Output) -> Result<()> {
        let Self { source, traffic, to, length, established } = self;
        let traffic = (!traffic.is_empty()).then(|| traffic.join(" "));
        traffic.as_deref().map(Traffic::parse).transpose().map_err(Misuse::new)?;
        let question = Question { source, traffic, destination: to, length, established };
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
            format!("      rule {}: {left} of {of} {} left ({}{observes})", rule.name, rule.unit, rule.limit)
        }));
    }
    if answer.untried > 0 {
        lines.push(format!("{} more kinds of traffic have rules; name one, like udp/53", answer.untried));
    }
    lines.join("\n")
}
