//! Draws a [`View`]. At 80 by 24 there is room for ten sources beside a few rules and bans.

use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    style::{Color, Style, Stylize},
    text::{Line, Span, Text},
    widgets::{Cell, RenderDirection, Row, Sparkline, Table, TableState},
};

use super::{
    breakdown::By,
    view::{BAN_COLUMNS, Pane, SOURCE_COLUMNS, View, time_left},
};
use crate::{
    api::status::InterfaceMode,
    breakers::breaker::BreakerState,
    types::text::{grouped, printable, short},
};

const KEYS: [(&str, &str); 8] = [
    ("↑↓", "select"),
    ("tab", "table"),
    ("s", "sort"),
    ("v", "view"),
    ("b", "block 10m"),
    ("B", "block"),
    ("u", "unblock"),
    ("q", "quit"),
];

pub fn draw(frame: &mut Frame, view: &View) {
    let (breakers, height) = (breakers(view), frame.area().height);
    let attack = attack(view);
    let [title, attack_area, graphs, breakers_area, tables, footer] = Layout::vertical([
        Constraint::Length(1),
        Constraint::Length(attack.len() as u16),
        Constraint::Length((height / 6).min(8)),
        Constraint::Length(breakers.is_some().into()),
        Constraint::Fill(1),
        Constraint::Length(1),
    ])
    .areas(frame.area());
    frame.render_widget(heading(view), title);
    frame.render_widget(Text::from(attack), attack_area);
    let halves: [Rect; 2] = Layout::horizontal([Constraint::Fill(1); 2]).spacing(2).areas(graphs);
    halves.into_iter().enumerate().for_each(|(side, area)| graph(frame, view, side, area));
    frame.render_widget(breakers, breakers_area);

    // Rules and bans share what ten sources leave, unless one of them is in focus.
    let [sources, rules, bans] = [Pane::Sources, Pane::Rules, Pane::Bans].map(|pane| view.rows(pane));
    let spare = tables.height.saturating_sub(if view.focus == Pane::Sources { 11 } else { 4 }).max(4);
    let [rule_lines, ban_lines] = [&rules, &bans].map(|rows| rows.len() as u16 + 1);
    let ban_lines = ban_lines.min(spare.saturating_sub(rule_lines).max(spare / 2));
    let heights =
        [Constraint::Length(rule_lines.min(spare - ban_lines)), Constraint::Fill(1), Constraint::Length(ban_lines)];
    let areas: [Rect; 3] = Layout::vertical(heights).areas(tables);
    for ((pane, rows), area) in
        [(Pane::Rules, rules), (Pane::Sources, sources), (Pane::Bans, bans)].into_iter().zip(areas)
    {
        table(frame, view, pane, rows, area);
    }
    frame.render_widget(foot(view), footer);
}

fn heading(view: &View) -> Line<'_> {
    let mut line = Line::from(format!("limiter {}", view.instance).bold());
    if let Some(lost) = &view.lost {
        line.push_span(format!("  NOT LIVE: {lost}").red().bold());
        return line;
    }
    for interface in &view.snapshot.status.interfaces {
        let span = Span::from(printable(&format!("  {} {}", interface.name, interface.mode)));
        line.push_span(if interface.mode == InterfaceMode::Detached { span.red().bold() } else { span });
    }
    if view.snapshot.sources.iter().any(|source| source.estimated) {
        line.push_span("  ~ estimated".dim());
    }
    if view.snapshot.unlisted_per_second > 0 {
        line.push_span(format!("  ~{}/s from unlisted sources", short(view.snapshot.unlisted_per_second)).dim());
    }
    line
}

fn attack(view: &View) -> Vec<Line<'_>> {
    let Some(attack) = view.attack() else { return Vec::new() };
    let others = Some(view.snapshot.status.attacks.len() - 1).filter(|&others| others > 0);
    let title = format!("ATTACK{} ", others.map(|others| format!(" (+{others})")).unwrap_or_default());
    let figures = attack.summary.strip_prefix(&attack.kind).unwrap_or_default().trim_start_matches(", ");
    let mut second = Line::from(printable(figures));
    second.extend(["  a".cyan().bold(), " stop for 10m".into()].into_iter().filter(|_| !attack.applied));
    vec![Line::from(printable(&(title + &attack.kind))).red().bold(), second]
}

fn graph(frame: &mut Frame, view: &View, side: usize, area: Rect) {
    let status = &view.snapshot.status;
    let (name, rate, colour) =
        [("passed", status.passed_per_second, Color::Green), ("dropped", status.dropped_per_second, Color::Red)][side];
    let [label, bars] = Layout::vertical([Constraint::Length(1), Constraint::Fill(1)]).areas(area);
    let history: Vec<_> = view.history.iter().take(bars.width.into()).map(|rates| rates[side]).collect();
    let peak = history.iter().copied().max().unwrap_or(0);
    let now = format!("{name} {}/s", short(rate.packets)).fg(colour).bold();
    let more = format!(" {}bit/s", short(rate.bytes * 8));
    frame.render_widget(Line::from(format!("max {}", short(peak)).dim()).right_aligned(), label);
    frame.render_widget(Line::from_iter([now, more.into()]), label);
    frame.render_widget(Sparkline::default().data(history).direction(RenderDirection::RightToLeft).fg(colour), bars);
}

/// Those that are not closed come first, so that a narrow screen shows them.
fn breakers(view: &View) -> Option<Line<'_>> {
    let status = &view.snapshot.status;
    let mut all: Vec<_> = status.services.iter().chain(&status.dependencies).collect();
    all.sort_by_key(|breaker| breaker.state == BreakerState::Closed && !breaker.shed);
    let spans = all.iter().flat_map(|breaker| {
        let left = breaker.expires_in.map(|left| format!(" {}", time_left(left))).unwrap_or_default();
        let state = Span::from(if breaker.shed { "shed".into() } else { breaker.state.to_string() + &left });
        let state =
            if breaker.state == BreakerState::Closed && !breaker.shed { state.green() } else { state.red().bold() };
        [printable(&format!("  {} ", breaker.name)).into(), state]
    });
    (!all.is_empty()).then(|| Line::from_iter(["BREAKERS".bold()].into_iter().chain(spans)))
}

fn table(frame: &mut Frame, view: &View, pane: Pane, rows: Vec<Vec<String>>, area: Rect) {
    let status = &view.snapshot.status;
    let field_columns = view.by.columns();
    let (columns, total): (&[&str], _) = match pane {
        Pane::Sources if view.by != By::Source => (&field_columns, 0),
        Pane::Rules => (&["RULE", "MATCH", "LIMIT", "PASSED/s", "LIMITED/s", "LIMITED"], rows.len()),
        Pane::Sources => (&SOURCE_COLUMNS, 0),
        Pane::Bans => (&BAN_COLUMNS, status.lists.bans + status.lists.blocks),
    };
    let mut header: Vec<_> = columns.iter().map(|&name| name.to_owned()).collect();
    if total > rows.len().min(area.height.saturating_sub(1).into()) {
        header[0] += &format!(" ({})", grouped(total as u64));
    } else if pane == Pane::Sources && view.by == By::Source && view.by_drops {
        header[0] += " by drops";
    }
    // Three columns of text, as wide as their cells if they can be, and then the numbers.
    let wanted = |column: usize| rows.iter().chain([&header]).map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths = (0..columns.len()).map(|column| match column {
        0 => Constraint::Length(wanted(0).clamp(15, 24) as u16),
        1 => Constraint::Length(wanted(1).clamp(9, (area.width as usize / 6).max(9)) as u16),
        2 => Constraint::Fill(1),
        _ => Constraint::Length(wanted(column).max(7) as u16),
    });
    let widths: Vec<_> = widths.collect();
    let focused = view.focus == pane;
    let mut state = TableState::new().with_selected(view.selection(pane, &rows).filter(|_| focused));
    let row = |cells: Vec<String>| {
        Row::new(cells.into_iter().enumerate().map(|(column, text)| {
            let dropping = column == 4 && text.starts_with(['~', '1', '2', '3', '4', '5', '6', '7', '8', '9']);
            let line = if column < 3 { Line::from(text) } else { Line::from(text).right_aligned() };
            Cell::from(line).style(if dropping { Style::new().red() } else { Style::new() })
        }))
    };
    let band = Style::new().black().bg(if focused { Color::Cyan } else { Color::Gray });
    let table = Table::new(rows.into_iter().map(row), widths).header(row(header).style(band));
    frame.render_stateful_widget(table.row_highlight_style(Style::reset().reversed()), area, &mut state);
}

fn foot(view: &View) -> Line<'_> {
    match view.notice() {
        Some(notice) => Line::from(notice.text.as_str()).fg(if notice.bad { Color::Red } else { Color::Yellow }).bold(),
        None => KEYS.into_iter().flat_map(|(key, what)| [key.cyan().bold(), format!(" {what}  ").into()]).collect(),
    }
}
