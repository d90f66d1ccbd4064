//! The allows, blocks and bans in force, as `list` and `top` show them.

use std::time::{Duration, SystemTime};

use limiter_ebpf::clock::Nanos;

use super::{Daemon, ledger::Calendar};
use crate::{
    compile::lists::FOR_EVER,
    config::AddressRange,
    fleet::replica::Target,
    guard::{bans::Bans, entries::Kind},
    protocol::Row,
};

/// A file with more entries than this is one row of `list`, unless all are asked for.
const LISTED_IN_FULL: usize = 1000;

fn row(kind: &str, address: Option<AddressRange>, origin: String, reason: Option<&str>) -> Row {
    let reason = reason.filter(|reason| !reason.is_empty()).map(Into::into);
    Row { kind: kind.into(), address, entries: 1, origin, reason, expires_in: None, expires_at: None }
}

fn ending(row: Row, until: Nanos, calendar: Calendar) -> Row {
    if until == FOR_EVER {
        return row;
    }
    let wall =
        humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_millis(calendar.wall(until).0));
    Row { expires_in: Some(until.since(calendar.now).as_secs_f64()), expires_at: Some(wall.to_string()), ..row }
}

impl Daemon {
    pub(super) fn list(&self, all: bool) -> Vec<Row> {
        let calendar = Calendar::new(self.now());
        let bans = [("ban", &self.ledger.bans), ("would-ban", &self.court.dry_run)];
        let mut rows: Vec<_> = bans.into_iter().flat_map(|(kind, bans)| self.ban_rows(kind, bans, calendar)).collect();
        rows.extend(Kind::BOTH.into_iter().flat_map(|kind| self.command_rows(kind, calendar)));
        let inline = self.sources.inline.iter();
        rows.extend(inline.map(|&(kind, range)| row(kind.name(), Some(range), "configuration".into(), None)));
        for (kind, list) in &self.sources.files {
            let (kind, path) = (kind.name(), list.path.display());
            if list.len() > LISTED_IN_FULL && !all {
                rows.push(Row { entries: list.len(), ..row(kind, None, path.to_string(), None) });
            } else {
                let entry = |(range, line, remark)| row(kind, Some(range), format!("{path}:{line}"), Some(remark));
                rows.extend(list.entries().map(entry));
            }
        }
        rows
    }

    /// Up to `most` of the bans, and as many of the blocks that commands made.
    pub(super) fn sanctions(&self, most: usize) -> Vec<Row> {
        let calendar = Calendar::new(self.now());
        let bans = self.ban_rows("ban", &self.ledger.bans, calendar).take(most);
        bans.chain(self.command_rows(Kind::Block, calendar).take(most)).collect()
    }

    fn ban_rows<'a>(&'a self, kind: &'a str, bans: &'a Bans, calendar: Calendar) -> impl Iterator<Item = Row> {
        bans.records().filter(move |(_, record)| record.until > calendar.now).map(move |(range, record)| {
            let origin = format!("rule {}{}", record.rule, self.elsewhere(Target::Ban(range)));
            ending(row(kind, Some(range), origin, None), record.until, calendar)
        })
    }

    fn command_rows(&self, kind: Kind, calendar: Calendar) -> impl Iterator<Item = Row> {
        self.ledger.entries.iter(kind, calendar.now).map(move |(range, terms)| {
            let host = if kind == Kind::Block { self.elsewhere(Target::Block(range)) } else { String::new() };
            let row = row(kind.name(), Some(range), format!("command{host}"), terms.reason.as_deref());
            ending(row, terms.until, calendar)
        })
    }

    fn elsewhere(&self, target: Target) -> String {
        self.author(target).map(|host| format!(" on {host}")).unwrap_or_default()
    }
}
