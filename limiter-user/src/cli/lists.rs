//! `limiter block`, `unblock`, `allow`, `disallow` and `list`.

use std::{io, path::Path, time::Duration};

use anyhow::{Result, ensure};
use clap::Args;

use super::{
    client::Client,
    flags::{Misuse, lasting},
    output::{Output, table},
};
use crate::{
    config::{AddressRange, list::List, section::words},
    guard::entries::Kind,
    host::protected::ssh_clients,
    protocol::{Addition, Request, Row},
    text::{grouped, seconds},
};

#[derive(Debug, Args)]
pub struct Addresses {
    /// Addresses, prefixes or ranges; `-` reads a list from standard input
    #[arg(value_name = "ADDR", required = true)]
    addresses: Vec<String>,
}

impl Addresses {
    fn ranges(self) -> Result<Vec<AddressRange>> {
        let mut ranges = Vec::new();
        for argument in self.addresses {
            if argument == "-" {
                ranges.extend(List::read_from(Path::new("standard input"), io::stdin())?.ranges());
            } else {
                for word in words(&argument) {
                    ranges.push(word.parse().map_err(Misuse)?);
                }
            }
        }
        ensure!(!ranges.is_empty(), "no address was given");
        Ok(ranges)
    }

    pub fn removal(self, kind: Kind) -> Result<Request> {
        Ok(Request::Remove { kind, ranges: self.ranges()? })
    }
}

#[derive(Debug, Args)]
pub struct Allow {
    #[command(flatten)]
    addresses: Addresses,
    /// End it after this long [default: never]
    #[arg(long = "for", value_name = "DURATION", value_parser = lasting)]
    lasting: Option<Duration>,
    /// A remark for `list`
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

impl Allow {
    pub fn request(self, kind: Kind, force: bool) -> Result<Request> {
        let Self { addresses, lasting, reason } = self;
        Ok(Request::Add(Addition {
            kind,
            ranges: addresses.ranges()?,
            lasting,
            reason,
            force,
            ssh_clients: ssh_clients(),
        }))
    }
}

#[derive(Debug, Args)]
pub struct Block {
    #[command(flatten)]
    entry: Allow,
    /// Even if it covers this host, a gateway, a resolver or your SSH client
    #[arg(long)]
    force: bool,
}

impl Block {
    pub fn request(self) -> Result<Request> {
        self.entry.request(Kind::Block, self.force)
    }
}

#[derive(Debug, Args)]
pub struct Show {
    /// Show every entry of the large files too
    #[arg(long)]
    all: bool,
}

impl Show {
    pub fn run(self, client: Client, output: Output) -> Result<()> {
        output.report(&client.call::<Vec<Row>>(&Request::List { all: self.all })?, |rows| {
            if rows.is_empty() {
                return "nothing is allowed, blocked or banned".into();
            }
            let cells = rows.iter().map(|row| {
                let address =
                    row.address.map_or_else(|| format!("{} entries", grouped(row.entries as u64)), String::from);
                let left = row.expires_in.map_or("-".into(), |left| seconds(Duration::from_secs_f64(left)));
                [row.kind.clone(), address, left, row.origin.clone(), row.reason.clone().unwrap_or_default()]
            });
            table(["KIND", "ADDRESS", "LEFT", "FROM", "REASON"], 5, cells)
        })
    }
}
