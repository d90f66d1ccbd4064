//! `limiter block`, `unblock`, `allow`, `disallow` and `list`.

use std::{io, path::Path, time::Duration};

use anyhow::{Result, ensure};
use clap::Args;

use super::{
    client::Client,
    flags::{Misuse, duration},
    output::{self, Output, TextTable},
};
use crate::{
    api::protocol::{Addition, Cursor, Request, Row, RowPage},
    config::{AddressOrList, DEFAULT_MAX_COVERAGE, ListSelection, section::words},
    linux::host::protected::ssh_clients,
    lists::{
        entries::Kind,
        file::{Item, List},
    },
    types::{
        addresses::AddressRange,
        text::{grouped, printable, printable_json, seconds},
    },
};

#[derive(Debug, Args)]
pub struct Addresses {
    /// Addresses, prefixes, ranges or @LIST; `-` reads a list from standard input
    #[arg(value_name = "ADDR", required = true)]
    addresses: Vec<String>,
}

/// Entries, those that bring a timeout of their own, and named lists.
type EntryArgs = (Vec<AddressRange>, Vec<(AddressRange, Duration)>, Vec<String>);

impl Addresses {
    /// `max_coverage` is for a list on standard input, which is likely to be a download.
    fn entries(self, max_coverage: f64) -> Result<EntryArgs> {
        let (mut ranges, mut timed, mut lists) = EntryArgs::default();
        for argument in self.addresses {
            if argument == "-" {
                let list = List::read_from(Path::new("standard input"), io::stdin(), &ListSelection::default())?;
                list.check_coverage(max_coverage, "if it is meant, give it as an argument")?;
                for Item { range, timeout, .. } in list.entries() {
                    timeout.map_or_else(|| ranges.push(range), |timeout| timed.push((range, timeout)));
                }
            } else {
                for word in words(&argument) {
                    match word.parse().map_err(Misuse::new)? {
                        AddressOrList::Range(range) => ranges.push(range),
                        AddressOrList::List(name) => lists.push(name),
                    }
                }
            }
        }
        ensure!(ranges.len() + timed.len() + lists.len() > 0, "no address was given");
        Ok((ranges, timed, lists))
    }

    pub fn removal(self, kind: Kind, owner: Option<String>) -> Result<Request> {
        let (mut ranges, timed, lists) = self.entries(1.0)?;
        ranges.extend(timed.into_iter().map(|(range, _)| range));
        Ok(Request::RemoveEntries { kind, ranges, lists, owner })
    }
}

#[derive(Debug, Args)]
pub struct Unblock {
    #[command(flatten)]
    addresses: Addresses,
    /// Remove only this owner's block [default: every owner's, and any ban]
    #[arg(long, value_name = "NAME")]
    owner: Option<String>,
}

impl Unblock {
    pub fn request(self) -> Result<Request> {
        self.addresses.removal(Kind::Block, self.owner)
    }
}

#[derive(Debug, Args)]
pub struct Allow {
    #[command(flatten)]
    addresses: Addresses,
    /// End it after this long [default: never]
    #[arg(long = "for", value_name = "DURATION", value_parser = duration)]
    duration: Option<Duration>,
    /// A remark for `list`
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

impl Allow {
    pub fn request(self, kind: Kind, force: bool, owner: Option<String>) -> Result<Request> {
        let Self { addresses, duration, reason } = self;
        let (ranges, timed, lists) = addresses.entries(if force { 1.0 } else { DEFAULT_MAX_COVERAGE })?;
        Ok(Request::AddEntries(Addition {
            kind,
            ranges,
            lists,
            timed,
            duration,
            owner,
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
    /// Whose block this is. Each owner's block of an address stands by itself
    #[arg(long, value_name = "NAME")]
    owner: Option<String>,
    /// Even if it covers this host, something that it needs such as a gateway, or your SSH client
    #[arg(long)]
    force: bool,
}

impl Block {
    pub fn request(self) -> Result<Request> {
        self.entry.request(Kind::Block, self.force, self.owner)
    }
}

#[derive(Debug, Args)]
pub struct ListArgs {
    /// Show every entry of the large files too
    #[arg(long)]
    all: bool,
}

impl ListArgs {
    pub fn run(self, client: Client, output: Output) -> Result<()> {
        let (mut table, mut printed) = (TextTable::new(5), 0);
        let (mut next, mut reloads) = (Some(Cursor::default()), None);
        while let Some(from) = next {
            let page: RowPage = client.call(&Request::List { all: self.all, from })?;
            ensure!(
                *reloads.get_or_insert(page.reloads) == page.reloads,
                "the lists were reloaded meanwhile; list them again"
            );
            let mut text = String::new();
            if output.json {
                for row in &page.rows {
                    text.push(if printed == 0 && text.is_empty() { '[' } else { ',' });
                    text += &printable_json(serde_json::to_string(row)?);
                }
            } else if !page.rows.is_empty() {
                let header = (printed == 0).then(|| ["KIND", "ADDRESS", "LEFT", "FROM", "REASON"].map(String::from));
                text = printable(&table.lines(header.into_iter().chain(page.rows.iter().map(cells))));
            }
            output::write(&text)?;
            (next, printed) = (page.next, printed + page.rows.len());
        }
        output::write(match (output.json, printed) {
            (true, 0) => "[]\n",
            (true, _) => "]\n",
            (false, 0) => "nothing is allowed, blocked or banned\n",
            (false, _) => "",
        })
    }
}

fn cells(row: &Row) -> [String; 5] {
    let address = row.address.map_or_else(|| format!("{} entries", grouped(row.entries as u64)), String::from);
    let left = row.expires_in.map_or("-".into(), |left| seconds(Duration::from_secs_f64(left)));
    let origin = row.owner.iter().fold(row.origin.clone(), |origin, owner| format!("{origin}, owner {owner}"));
    [row.kind.clone(), address, left, origin, row.reason.clone().unwrap_or_default()]
}
