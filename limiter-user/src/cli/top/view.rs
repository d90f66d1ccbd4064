//! What `top` shows, as rows of text, and what its keys do.

use std::{
    cmp::Reverse,
    collections::VecDeque,
    time::{Duration, Instant},
};

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::{News, Snapshot, breakdown::By, sources::SourceRow};
use crate::{
    api::protocol::{Addition, Request, Row},
    cli::status::limit,
    linux::host::protected::ssh_clients,
    lists::entries::Kind,
    protect::AttackReport,
    types::{
        addresses::AddressRange,
        error::Hinted,
        text::{printable, seconds, short},
    },
};

pub const SOURCE_COLUMNS: [&str; 6] = ["SOURCE", "TRAFFIC", "DROPPED BY", "PASSED/s", "DROPPED/s", "DROPPED"];
pub const BAN_COLUMNS: [&str; 4] = ["BAN OR BLOCK", "KIND", "WHY", "LEFT"];
/// A block or a rule that was a mistake undoes itself.
const TRIAL: Duration = Duration::from_secs(600);
const NOTICE: Duration = Duration::from_secs(8);
/// Wider than any terminal's half.
const HISTORY: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pane {
    Sources,
    Rules,
    Bans,
}

pub enum KeyCommand {
    Quit,
    Send(Request),
}

pub struct Notice {
    pub text: String,
    pub bad: bool,
    at: Instant,
}

pub struct View {
    pub instance: String,
    pub snapshot: Snapshot,
    /// Packets a second that passed and were dropped, the latest first.
    pub history: VecDeque<[u64; 2]>,
    /// This is why the snapshot is old.
    pub lost: Option<String>,
    pub focus: Pane,
    /// What the table of sources shows.
    pub by: By,
    pub by_drops: bool,
    /// The first cell of the selected row of each pane. Rows move, and a key must act on the one that was chosen.
    selected: [Option<String>; 3],
    notice: Option<Notice>,
}

impl View {
    pub fn new(instance: String, first: Snapshot, by: By) -> Self {
        let (snapshot, history, selected) = Default::default();
        let mut view = Self {
            instance,
            snapshot,
            history,
            lost: None,
            focus: Pane::Sources,
            by,
            by_drops: false,
            selected,
            notice: None,
        };
        view.hear(News::Snapshot(first.into()));
        view
    }

    pub fn hear(&mut self, news: News) {
        match news {
            News::Snapshot(snapshot) => {
                (self.snapshot, self.lost) = (*snapshot, None);
                let status = &self.snapshot.status;
                self.history.push_front([status.passed_per_second.packets, status.dropped_per_second.packets]);
                self.history.truncate(HISTORY);
                self.sort();
            }
            News::Lost(error) => self.lost = Some(first_line(&error)),
            News::Outcome(Ok(done)) => self.tell([vec![done.message], done.warnings].concat().join("; "), false),
            News::Outcome(Err(error)) => self.tell(first_line(&error), true),
        }
    }

    fn sort(&mut self) {
        let Snapshot { status, sources, bans, .. } = &mut self.snapshot;
        status.rules.sort_by_key(|rule| Reverse((rule.limited_per_second.packets, rule.passed_per_second.packets)));
        sources.sort_by_key(|row| match self.by_drops {
            true => Reverse((row.dropped_per_second, row.dropped)),
            false => Reverse((row.passed_per_second + row.dropped_per_second, row.passed + row.dropped)),
        });
        bans.sort_by_key(|row| Reverse(row.expires_in.map(|left| left as u64)));
        for pane in [Pane::Sources, Pane::Rules, Pane::Bans] {
            if self.selected[pane as usize].is_none() {
                self.selected[pane as usize] = self.rows(pane).first().map(|row| row[0].clone());
            }
        }
    }

    fn tell(&mut self, text: String, bad: bool) {
        self.notice = Some(Notice { text: printable(&text), bad, at: Instant::now() });
    }

    pub fn notice(&self) -> Option<&Notice> {
        self.notice.as_ref().filter(|notice| notice.at.elapsed() < NOTICE)
    }

    pub fn rows(&self, pane: Pane) -> Vec<Vec<String>> {
        let Snapshot { status, sources, by, bans, .. } = &self.snapshot;
        let rows: Vec<Vec<String>> = match pane {
            Pane::Sources if self.by != By::Source => {
                by.get(&self.by).into_iter().flatten().map(|row| row.cells().into()).collect()
            }
            Pane::Sources => sources.iter().map(|source| source_cells(source, bans).into()).collect(),
            Pane::Rules => Vec::from_iter(status.rules.iter().map(|rule| {
                let numbers =
                    [rule.passed_per_second, rule.limited_per_second, rule.limited].map(|count| short(count.packets));
                [[rule.name.clone(), rule.scope.clone(), limit(rule)], numbers].concat()
            })),
            Pane::Bans => bans.iter().map(|row| ban_cells(row).into()).collect(),
        };
        rows.into_iter().map(|row| row.iter().map(|cell| printable(cell)).collect()).collect()
    }

    /// Gives `None` if the row that was chosen has left the table.
    pub fn selection(&self, pane: Pane, rows: &[Vec<String>]) -> Option<usize> {
        rows.iter().position(|row| Some(&row[0]) == self.selected[pane as usize].as_ref())
    }

    pub fn press(&mut self, key: KeyEvent) -> Option<KeyCommand> {
        self.notice = None;
        match key.code {
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return Some(KeyCommand::Quit),
            // Ctrl-B is tmux's prefix, and must not block anyone.
            _ if key.modifiers.intersects(KeyModifiers::CONTROL | KeyModifiers::ALT) => {}
            KeyCode::Char('q') | KeyCode::Esc => return Some(KeyCommand::Quit),
            KeyCode::Down | KeyCode::Char('j') => self.step(1),
            KeyCode::Up | KeyCode::Char('k') => self.step(-1),
            KeyCode::PageDown => self.step(10),
            KeyCode::PageUp => self.step(-10),
            KeyCode::Home => self.step(isize::MIN),
            KeyCode::End => self.step(isize::MAX),
            KeyCode::Tab => self.focus = [Pane::Rules, Pane::Bans, Pane::Sources][self.focus as usize],
            KeyCode::Char('s') => {
                self.by_drops ^= true;
                self.sort();
            }
            KeyCode::Char('v') => {
                (self.by, self.selected[Pane::Sources as usize]) = (self.by.next(), None);
                self.sort();
            }
            KeyCode::Char('a') => return self.apply_suggestion(),
            KeyCode::Char('b') => return self.target().map(|range| block(range, Some(TRIAL))),
            KeyCode::Char('B') => return self.target().map(|range| block(range, None)),
            KeyCode::Char('u') => {
                return self.target().map(|range| {
                    KeyCommand::Send(Request::RemoveEntries {
                        kind: Kind::Block,
                        ranges: vec![range],
                        lists: Vec::new(),
                        owner: None,
                    })
                });
            }
            _ => {}
        }
        None
    }

    /// Gives the attack to show: the largest that is not being stopped, or else the largest.
    pub fn attack(&self) -> Option<&AttackReport> {
        self.snapshot
            .status
            .attacks
            .iter()
            .max_by_key(|attack| (attack.packets_per_second > 0, !attack.applied, attack.packets_per_second))
    }

    fn apply_suggestion(&mut self) -> Option<KeyCommand> {
        let Some(rule) = self.attack().filter(|attack| !attack.applied).map(AttackReport::suggestion) else {
            self.tell("there is no attack that needs a rule".into(), true);
            return None;
        };
        Some(KeyCommand::Send(Request::Set { name: rule.name().into(), keys: rule.keys(), duration: Some(TRIAL) }))
    }

    fn step(&mut self, by: isize) {
        let rows = self.rows(self.focus);
        let place = self.selection(self.focus, &rows).map_or(0, |place| place.saturating_add_signed(by));
        self.selected[self.focus as usize] = rows.get(place).or(rows.last()).map(|row| row[0].clone());
    }

    fn target(&mut self) -> Option<AddressRange> {
        let rows = self.rows(self.focus);
        let place = self.selection(self.focus, &rows).filter(|_| self.focus != Pane::Rules);
        let range = place.and_then(|place| rows[place][0].parse().ok());
        if range.is_none() {
            self.tell("no source is selected; choose one with the arrow keys".into(), true);
        }
        range
    }
}

fn block(range: AddressRange, duration: Option<Duration>) -> KeyCommand {
    let (reason, ssh_clients) = (Some("from top".into()), ssh_clients());
    KeyCommand::Send(Request::AddEntries(Addition {
        lists: Vec::new(),
        kind: Kind::Block,
        ranges: vec![range],
        timed: Vec::new(),
        duration,
        owner: Some("top".into()),
        reason,
        force: false,
        ssh_clients,
    }))
}

fn first_line(error: &anyhow::Error) -> String {
    printable(&Hinted::of(error).message)
}

/// Gives a time in its two largest units.
pub fn time_left(left: f64) -> String {
    seconds(Duration::from_secs_f64(left)).split(' ').take(2).collect::<Vec<_>>().join(" ")
}

fn left(row: &Row) -> String {
    row.expires_in.map_or("no end".into(), time_left)
}

pub fn ban_cells(row: &Row) -> [String; 4] {
    let why = row.reason.clone().unwrap_or_else(|| row.origin.clone());
    [row.address.map(String::from).unwrap_or_default(), row.kind.clone(), why, left(row)]
}

pub fn source_cells(source: &SourceRow, bans: &[Row]) -> [String; 6] {
    let number = |count| format!("{}{}", if source.estimated && count > 0 { "~" } else { "" }, short(count));
    let sanction = bans.iter().find(|row| row.address.is_some_and(|range| range.contains(&source.address)));
    let cause = sanction.map(|row| format!("{}, {}", row.kind, left(row))).or_else(|| source.dropped_by.clone());
    [
        source.address.to_string(),
        source.traffic.clone(),
        cause.unwrap_or_default(),
        number(source.passed_per_second),
        number(source.dropped_per_second),
        number(source.dropped),
    ]
}
