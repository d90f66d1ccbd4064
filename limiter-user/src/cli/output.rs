//! Printing, as text or as JSON.

use std::{
    fmt,
    io::{self, Write},
};

use anyhow::Result;
use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;

use crate::{
    protocol::Done,
    text::{message, printable, printable_json},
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

/// Columns with no rules between them. Those from `numbers` on are set to the right.
pub fn table<const N: usize>(header: [&str; N], numbers: usize, rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        column.set_cell_alignment(if index < numbers { CellAlignment::Left } else { CellAlignment::Right });
    }
    table.trim_fmt()
}
