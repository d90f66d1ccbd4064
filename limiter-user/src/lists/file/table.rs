//! Rows under a header.

use std::borrow::Cow;

use super::{
    Fault, Reading,
    cell::{find_address, is_address_like},
    lines,
    row::{self, Cell, Cells, Column},
};
use crate::types::text::{quoted, some};

const DELIMITERS: [u8; 4] = *b",;\t|";

/// abuse.ch puts a space after each comma, which would make the next quote part of its cell.
fn tightened(text: &str) -> Cow<'_, str> {
    let is_spaced = lines::split(text).next().is_some_and(|line| line.starts_with('"') && line.contains("\", \""));
    if is_spaced { text.replace("\", \"", "\",\"").into() } else { text.into() }
}

fn reader(delimiter: u8, text: &str) -> csv::Reader<&[u8]> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes())
}

fn first_record(delimiter: u8, text: &str) -> Option<csv::StringRecord> {
    reader(delimiter, &tightened(text)).into_records().next()?.ok()
}

pub struct ColumnNames {
    delimiter: u8,
    names: csv::StringRecord,
    columns: Vec<Column>,
}

impl ColumnNames {
    /// Takes `line` as the header of `rest`, if it names a column of addresses or stands above one with a name of its
    /// own. One that `is_comment` must have as many cells as the row below it.
    pub fn of(line: &str, is_comment: bool, rest: &str, chosen: Option<&str>) -> Option<Self> {
        let next = lines::split(rest)
            .map(lines::trim)
            .find(|line| !line.starts_with('#') && line.contains(char::is_alphanumeric));
        let candidates = DELIMITERS.iter().filter_map(|&delimiter| {
            let names = first_record(delimiter, line)?;
            Some(Self { delimiter, columns: names.iter().map(|name| Column::of(name, chosen)).collect(), names })
        });
        let header = candidates.rev().max_by_key(|header| header.names.len())?;
        let below = next
            .and_then(|next| first_record(header.delimiter, next))
            .filter(|cells| cells.len() == header.names.len() && cells.len() > 1);
        let is_word = |name: &str| name.trim().starts_with(char::is_alphabetic) && !name.contains(['.', ':']);
        let stands_above = |cells: &csv::StringRecord| {
            cells.iter().zip(&header.names).any(|(cell, name)| is_address_like(cell.trim()) && is_word(name))
        };
        let fits =
            header.names_address() && (!is_comment || below.is_some()) || below.as_ref().is_some_and(stands_above);
        fits.then_some(header)
    }

    pub fn names_address(&self) -> bool {
        self.columns.iter().any(|column| column.is_address())
    }

    /// Adds the rows of `text`, which follows line `above`.
    pub fn read(&self, text: &str, above: usize, reading: &mut Reading) -> Result<(), Fault> {
        let (columns, text) = (&self.columns, &*tightened(text));
        if let Some(chosen) = reading.selection.column.as_ref().filter(|_| !self.names_address()) {
            let names: Vec<_> = self.names.iter().map(|name| quoted(name.trim())).collect();
            return Err((above.max(1), format!("it has no column {}, but {}", quoted(chosen), some(&names, 20))));
        }
        let line_end = if text.contains('\n') { '\n' } else { '\r' };
        let (mut reader, mut record) = (reader(self.delimiter, text), csv::StringRecord::new());
        let (mut number, mut counted, mut usual_place) = (above + 1, 0, None);
        while reader.read_record(&mut record).map_err(|error| (number, error.to_string()))? {
            // The reader's own count is off where lines are blank or end in CRLF.
            let start = record.position().map_or(counted, |position| position.byte() as usize);
            let start = text.len() - text[start..].trim_start_matches(['\r', '\n']).len();
            number += text[counted..start].matches(line_end).count();
            counted = start;

            // An unclosed quote takes the rows after it into one cell.
            let swallows =
                |cell: &str| cell.split_once(['\n', '\r']).is_some_and(|(_, more)| find_address(more).is_some());
            if record.iter().any(swallows) {
                return Err((number, "a quote is not closed, so the rows after it would be lost".into()));
            }
            let cells = || record.iter().map(lines::trim);
            // Files that were joined repeat their header.
            let is_header = cells().eq(self.names.iter().map(lines::trim));
            if is_header || cells().all(str::is_empty) || lines::trim(&record[0]).starts_with('#') {
                continue;
            }
            let unnamed = if reading.selection.column.is_some() { Column::Ignored } else { Column::Other };
            let named = self.names.iter().zip(columns.iter().copied()).chain(std::iter::repeat(("", unnamed)));
            let padded = cells().chain(std::iter::repeat("")).take(record.len().max(columns.len()));
            let cells: Cells<_> = named.zip(padded).map(|((name, column), text)| Cell { name, column, text }).collect();
            let mentions = |cell: &Cell| cell.column == Column::Remark && find_address(cell.text).is_some();
            if cells[columns.len()..].iter().any(|cell| !cell.text.is_empty()) && cells.iter().any(mentions) {
                return Err((number, "it has more cells than the header, and looks like two rows".into()));
            }
            if row::is_no_block(&cells) || !row::is_selected(cells.iter(), reading.selection) {
                continue;
            }
            let place = row::add(number, &cells, reading).map_err(|why| (number, why))?;
            // Else a row that lacks its own address could give that of whoever reported it.
            if cells[place].column == Column::Other
                && (*usual_place.get_or_insert(place) != place || columns.contains(&Column::Address))
            {
                return Err((number, format!("{} is not in the column of addresses", cells[place].text)));
            }
        }
        Ok(())
    }
}
