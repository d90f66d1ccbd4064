//! The allows, blocks and bans in force, as `list` and `top` show them.

use std::time::{Duration, SystemTime};

use limiter_ebpf::base::time::Nanos;

use super::{ClockMap, Lists, Origins};
use crate::{
    api::protocol::{Cursor, Row, RowPage},
    bans::Bans,
    compile::lists::FOR_EVER,
    fleet::replica::DenyTarget,
    lists::{entries::Kind, file::Item},
    types::addresses::AddressRange,
};

/// A file with more entries than this is one row of `list`, unless all are asked for.
const LISTED_IN_FULL: usize = 1000;
const PAGE_ROWS: usize = 8192;

fn row(kind: &str, address: Option<AddressRange>, origin: String, reason: Option<&str>) -> Row {
    let reason = reason.filter(|reason| !reason.is_empty()).map(Into::into);
    Row {
        kind: kind.into(),
        address,
        entries: 1,
        origin,
        owner: None,
        reason,
        expires_in: None,
        expires_at: None,
        spoofable: None,
    }
}

fn ending(row: Row, until: Nanos, clock_map: ClockMap) -> Row {
    if until == FOR_EVER {
        return row;
    }
    let wall =
        humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_millis(clock_map.wall(until).0));
    Row { expires_in: Some(until.since(clock_map.now).as_secs_f64()), expires_at: Some(wall.to_string()), ..row }
}

/// The lists at one moment, with what else their rows show.
pub struct Rows<'a, O> {
    pub lists: &'a Lists,
    /// The sources that rules which only observe would have banned.
    pub dry_run: &'a Bans,
    pub origins: &'a O,
    pub now: Nanos,
}

impl<O: Origins> Rows<'_, O> {
    pub fn list(&self, all: bool, mut from: Cursor) -> RowPage {
        let (clock_map, mut rows) = (ClockMap::new(self.now), Vec::<Row>::new());
        let page = |mut rows: Vec<Row>, next| {
            // A file keeps the entries whose timeouts have run out.
            rows.retain(|row| row.expires_in != Some(0.0));
            RowPage { rows, next, reloads: self.lists.reloads }
        };
        while let Some(section) = self.section(all, from, clock_map) {
            let start = rows.len();
            for row in section {
                // The owners of one range stay on one page.
                if let Some(last) =
                    rows.last().filter(|last| rows.len() >= start + PAGE_ROWS && last.address != row.address)
                {
                    let next = Some(Cursor { after: last.address, offset: from.offset + rows.len() - start, ..from });
                    return page(rows, next);
                }
                rows.push(row);
            }
            from = Cursor { section: from.section + 1, ..Cursor::default() };
            if rows.len() >= PAGE_ROWS {
                return page(rows, Some(from));
            }
        }
        page(rows, None)
    }

    /// Gives the rest of the section that a cursor is in.
    fn section(&self, all: bool, from: Cursor, clock_map: ClockMap) -> Option<Box<dyn Iterator<Item = Row> + '_>> {
        Some(match from.section {
            0 => Box::new(self.ban_rows("ban", &self.lists.bans, from.after, clock_map)),
            1 => Box::new(self.ban_rows("would-ban", self.dry_run, from.after, clock_map)),
            2 => Box::new(self.command_rows(Kind::Allow, from.after, clock_map)),
            3 => Box::new(self.command_rows(Kind::Block, from.after, clock_map)),
            4 => {
                let inline = self.lists.configured.inline.iter().skip(from.offset);
                Box::new(inline.map(|&(kind, range)| row(kind.name(), Some(range), "configuration".into(), None)))
            }
            section => {
                let (kind, list) = self.lists.configured.files.get(section - 5)?;
                let (kind, path, deadline) = (kind.name(), list.path.display(), list.deadline(clock_map.now));
                if list.len() > LISTED_IN_FULL && !all {
                    return Some(Box::new(
                        [Row { entries: list.len(), ..row(kind, None, path.to_string(), None) }].into_iter(),
                    ));
                }
                Box::new(list.entries_from(from.offset).map(move |item @ Item { range, line, remark, .. }| {
                    ending(row(kind, Some(range), list.place(line, ":"), Some(remark)), deadline(&item), clock_map)
                }))
            }
        })
    }

    /// Gives up to `most` of the bans, and as many of the blocks that commands made.
    pub fn denied(&self, most: usize) -> Vec<Row> {
        let clock_map = ClockMap::new(self.now);
        let bans = self.ban_rows("ban", &self.lists.bans, None, clock_map).take(most);
        bans.chain(self.command_rows(Kind::Block, None, clock_map).take(most)).collect()
    }

    fn ban_rows<'a>(
        &'a self,
        kind: &'a str,
        bans: &'a Bans,
        after: Option<AddressRange>,
        clock_map: ClockMap,
    ) -> impl Iterator<Item = Row> {
        bans.records_after(after).filter(move |(_, record)| record.until > clock_map.now).map(move |(range, record)| {
            let origin = format!("rule {}{}", record.rule, self.origins.elsewhere(DenyTarget::Ban(range), None));
            let row = row(kind, Some(range), origin, Some(record.kind()));
            ending(Row { spoofable: Some(record.is_spoofable), ..row }, record.until, clock_map)
        })
    }

    fn command_rows(&self, kind: Kind, after: Option<AddressRange>, clock_map: ClockMap) -> impl Iterator<Item = Row> {
        self.lists.entries.after(kind, after, clock_map.now).map(move |(range, terms)| {
            let host = if kind == Kind::Block {
                self.origins.elsewhere(DenyTarget::Block(range), Some(&terms.owner))
            } else {
                String::new()
            };
            let row = row(kind.name(), Some(range), format!("command{host}"), terms.reason.as_deref());
            ending(Row { owner: terms.owner.name.clone(), ..row }, terms.until, clock_map)
        })
    }
}
