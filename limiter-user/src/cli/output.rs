//! Printing, as text or as JSON.

use std::{
    fmt,
    io::{self, Write},
};

use anyhow::Result;
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use crate::{
    api::protocol::Done,
    types::text::{message, printable, printable_json},
};

/// Whoever read the output has gone, as `head` does. That is no failure.
#[derive(Debug)]
pub struct Closed;

impl fmt::Display for Closed {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("the output was closed")
    }
}

impl std::error::Error for Closed {}

#[derive(Clone, Copy, Debug)]
pub struct Output {
    pub json: bool,
}

impl Output {
    pub fn report<T: Serialize>(self, value: &T, text: impl FnOnce(&T) -> String) -> Result<()> {
        write(&(if self.json { printable_json(serde_json::to_string(value)?) } else { printable(&text(value)) } + "\n"))
    }

    pub fn done(self, done: &Done) -> Result<()> {
        for warning in done.warnings.iter().filter(|_| !self.json) {
            _ = writeln!(io::stderr(), "warning: {}", message(warning));
        }
        self.report(done, |done| done.message.clone())
    }
}

pub fn write(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(Closed.into()),
        written => Ok(written?),
    }
}

/// Columns with no rules between them, which can be printed a part at a time. A column never narrows.
///
/// comfy-table takes more than a kilobyte for each row, and `list --all` can have millions.
pub struct TextTable<const N: usize> {
    widths: [usize; N],
    /// The columns from this one on are set to the right.
    numbers: usize,
}

impl<const N: usize> TextTable<N> {
    pub fn new(numbers: usize) -> Self {
        Self { widths: [0; N], numbers }
    }

    pub fn lines(&mut self, rows: impl IntoIterator<Item = [String; N]>) -> String {
        let rows: Vec<_> = rows.into_iter().collect();
        for (column, width) in self.widths.iter_mut().enumerate() {
            *width = rows.iter().map(|row| row[column].width()).fold(*width, usize::max);
        }
        let mut text = String::new();
        for row in rows {
            for (column, cell) in row.iter().enumerate() {
                let padding = " ".repeat(self.widths[column] - cell.width());
                text.extend(if column < self.numbers { [cell, &padding, "  "] } else { [&padding, cell, "  "] });
            }
            text.truncate(text.trim_end_matches(' ').len());
            text.push('\n');
        }
        text
    }
}

/// Gives a whole [`TextTable`], without its last line end.
pub fn table<const N: usize>(header: [&str; N], numbers: usize, rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut text = TextTable::new(numbers).lines(std::iter::once(header.map(String::from)).chain(rows));
    text.pop();
    text
}
