//! `limiter top`. One thread follows the daemon and another draws, so the keys work while the daemon is busy.

mod breakdown;
mod screen;
mod sources;
mod view;

use std::{
    collections::BTreeMap,
    io::{IsTerminal, stdout},
    sync::mpsc::{self, Sender},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use clap::Args;
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event},
};
use serde::Serialize;

use self::{
    breakdown::{Breakdown, By, FieldRow},
    sources::{SourceRow, SourceTable},
    view::{KeyCommand, View},
};
use super::{
    client::{Client, Stream},
    flags::duration,
    interrupt,
    output::{Output, table},
    status,
};
use crate::{
    api::{
        protocol::{Done, Frames, Request, Row},
        status::Status,
    },
    linux::instance::Instance,
    types::{error::Hinted, text::short},
};

const TURN: Duration = Duration::from_secs(1);
/// The most bans that are listed, and the most blocks.
const MAX_DENIED: usize = 1000;

#[derive(Debug, Args)]
#[command(after_help = "Keys:\n  \
    up, down  select\n  tab       go to the next table\n  s         sort sources by packets or by drops\n  \
    v         break traffic down by the next field\n  \
    a         apply the rule against the attack shown, for 10 minutes\n  \
    b, B      block the selected source for 10 minutes, or until it is unblocked\n  \
    u         unblock it, or lift its ban\n  q         quit\n\n\
    Sources are counted while top runs. In a flood they are sampled, and ~ marks the estimates.")]
pub struct Top {
    /// With --json, or with no terminal: how long to watch for the one snapshot
    #[arg(long = "for", value_name = "DURATION", value_parser = duration, default_value = "2s")]
    duration: Duration,
    /// What to break traffic down by [default: source; without a terminal, each in turn]
    #[arg(long, value_name = "FIELD")]
    by: Option<By>,
}

#[derive(Default, Serialize)]
struct Snapshot {
    #[serde(flatten)]
    status: Status,
    sources: Vec<SourceRow>,
    /// Packets from sources too light to be listed, such as spoofed ones.
    unlisted_per_second: u64,
    by: BTreeMap<By, Vec<FieldRow>>,
    /// The bans, and the blocks that commands made.
    bans: Vec<Row>,
}

#[expect(clippy::large_enum_variant, reason = "a few are sent in a second")]
enum News {
    Snapshot(Box<Snapshot>),
    Lost(anyhow::Error),
    Outcome(Result<Done>),
}

struct Feed<'a> {
    client: Client<'a>,
    stream: Stream,
    sources: SourceTable,
    breakdown: Breakdown,
}

impl<'a> Feed<'a> {
    fn open(client: Client<'a>) -> Result<Self> {
        let stream = client.follow(&Request::Samples(Frames::None))?;
        Ok(Self { client, stream, sources: SourceTable::new(), breakdown: Breakdown::new() })
    }

    /// Watches for a while.
    fn next(&mut self, time: Duration) -> Result<Snapshot> {
        let began = Instant::now();
        while began.elapsed() < time {
            let (batch, records) = self.stream.batch()?;
            self.sources.add(&batch, &records, &mut self.breakdown);
        }
        let ((sources, unlisted_per_second), by) = (self.sources.turn(), self.breakdown.turn());
        let bans = self.client.call(&Request::Denied { most: MAX_DENIED })?;
        Ok(Snapshot { status: self.client.call(&Request::Status)?, sources, unlisted_per_second, by, bans })
    }
}

impl Top {
    pub fn run(self, client: Client, output: Output) -> Result<()> {
        if output.json || !stdout().is_terminal() {
            return output.report(&Feed::open(client)?.next(self.duration)?, |snapshot| render(snapshot, self.by));
        }
        let first = Snapshot { status: client.call(&Request::Status)?, ..Snapshot::default() };
        let mut terminal = ratatui::try_init()
            .map_err(|why| Hinted::new(format!("cannot use this terminal: {why}")).fix("limiter top --json"))?;
        let outcome =
            show(&mut terminal, client.0, View::new(client.0.to_string(), first, self.by.unwrap_or(By::Source)));
        _ = terminal.show_cursor();
        _ = ratatui::try_restore();
        // Its destructor would print to a terminal that may have gone.
        std::mem::forget(terminal);
        outcome
    }
}

fn show(terminal: &mut DefaultTerminal, instance: &Instance, mut view: View) -> Result<()> {
    let (sender, news) = mpsc::channel();
    in_background(instance, &sender, follow);
    let interrupted = interrupt::catch();
    let mut stale = true;
    while !interrupted() {
        for item in news.try_iter() {
            view.hear(item);
            stale = true;
        }
        if std::mem::take(&mut stale) {
            terminal.draw(|frame| screen::draw(frame, &view))?;
        }
        if event::poll(Duration::from_millis(50))? {
            stale = true;
            let Event::Key(key) = event::read()? else { continue };
            match view.press(key) {
                Some(KeyCommand::Quit) => break,
                Some(KeyCommand::Send(request)) => {
                    in_background(instance, &sender, move |client, news| {
                        _ = news.send(News::Outcome(client.call(&request)))
                    });
                }
                None => {}
            }
        }
    }
    Ok(())
}

fn in_background(instance: &Instance, news: &Sender<News>, work: impl FnOnce(Client, Sender<News>) + Send + 'static) {
    let (instance, news) = (instance.clone(), news.clone());
    thread::spawn(move || work(Client(&instance), news));
}

/// Sends a snapshot every turn, through restarts of the daemon, until nobody listens.
fn follow(client: Client, news: Sender<News>) {
    let mut feed = None;
    loop {
        let next = match &mut feed {
            Some(feed) => Feed::next(feed, TURN),
            None => Feed::open(client).and_then(|new| feed.insert(new).next(TURN / 3)),
        };
        let lost = next.is_err();
        if news.send(next.map_or_else(News::Lost, |snapshot| News::Snapshot(snapshot.into()))).is_err() {
            return;
        }
        if lost {
            feed = None;
            thread::sleep(TURN);
        }
    }
}

fn render(snapshot: &Snapshot, only: Option<By>) -> String {
    let is_shown = |by| only.is_none_or(|only| only == by);
    let mut parts = vec![status::render(&snapshot.status)];
    let unapplied = snapshot.status.attacks.iter().filter(|attack| !attack.applied);
    parts.extend(
        unapplied.map(|attack| format!("# against attack {}\n{}", attack.id, attack.suggestion().toml().trim_end())),
    );
    if is_shown(By::Source) {
        let rows = snapshot.sources.iter().map(|source| view::source_cells(source, &snapshot.bans));
        let unlisted = Some(snapshot.unlisted_per_second).filter(|&rate| rate > 0);
        let unlisted = unlisted.map(|rate| format!("\nand ~{}/s from sources too light to list", short(rate)));
        parts.push(table(view::SOURCE_COLUMNS, 3, rows) + &unlisted.unwrap_or_default());
    }
    let fields = snapshot.by.iter().filter(|&(&by, rows)| only == Some(by) || only.is_none() && !rows.is_empty());
    parts.extend(fields.map(|(by, rows)| table(by.columns(), 1, rows.iter().map(FieldRow::cells))));
    parts.extend(
        (!snapshot.bans.is_empty()).then(|| table(view::BAN_COLUMNS, 3, snapshot.bans.iter().map(view::ban_cells))),
    );
    parts.join("\n\n")
}
