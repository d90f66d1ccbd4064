//! JSON: an object to a line, or a whole document with its addresses at any depth.
//!
//! An object that has an address among its own values is a row. Any other is searched. If that finds addresses under
//! different keys, which may mean different things, the list must choose one.

use std::borrow::Cow;

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;
use serde_json::value::RawValue;

use super::{
    Fault, Reading,
    cell::{self, family_stem},
    row::{self, Cell, Cells, Column},
};
use crate::types::text::quoted;

/// Each level reads its text again. No feed has more than five.
const MAX_DEPTH: usize = 12;

/// Says whether a line starts a JSON value, and not a heading or an IPv6 address in brackets.
pub fn starts(line: &str) -> bool {
    let is_array = |rest: &str| rest.trim_start().chars().next().is_none_or(|first| "\"{[]".contains(first));
    line.starts_with('{') || line == "null" || line.strip_prefix('[').is_some_and(is_array)
}

pub enum Outcome {
    /// The value had this many bytes.
    Read(usize),
    CutShort(Fault),
}

/// Reads the value that `text` starts with, on line `number`.
pub fn read(text: &str, number: usize, reading: &mut Reading) -> Result<Outcome, Fault> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    let value = match values.next().transpose() {
        Ok(value) => value.map_or("null", RawValue::get),
        Err(error) => {
            let line = number + error.line().saturating_sub(1);
            return match error.is_eof() {
                true => Ok(Outcome::CutShort((line, "the JSON ends too soon, and looks cut short".into()))),
                false => Err((line, format!("it is not valid JSON, at column {}", error.column()))),
            };
        }
    };
    let mut search = Search { text, counted: 0, number, reading, path: Vec::new(), holder: None };
    match search.value(value, &[], false)? {
        Found::Nothing if value != "null" && search.reading.selection.column.is_none() => {
            Err((number, "it has no address".into()))
        }
        _ => Ok(Outcome::Read(values.byte_offset())),
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Found {
    Nothing,
    /// It is an empty list, or a row that is left out on purpose.
    NoEntries,
    Entries,
}

struct Search<'a, 'r, 's> {
    text: &'a str,
    /// The offset up to which lines have been counted, and the line there.
    counted: usize,
    number: usize,
    reading: &'r mut Reading<'s>,
    /// The keys that lead to the value at hand, and those that led to the first entry.
    path: Vec<String>,
    holder: Option<Vec<String>>,
}

fn is_container(value: &str) -> bool {
    value.starts_with(['{', '['])
}

/// Gives a string without its quotes, nothing for null, and anything else as it is written.
fn text_of(value: &str) -> Cow<'_, str> {
    match value {
        "null" => "".into(),
        _ if !value.starts_with('"') => value.into(),
        _ if !value.contains('\\') => value[1..value.len() - 1].trim().into(),
        _ => serde_json::from_str(value).map_or(value.into(), |text: String| text.trim().to_owned().into()),
    }
}

impl<'a> Search<'a, '_, '_> {
    /// Gives the line of a value, which is part of the text and comes after those before it.
    fn line(&mut self, value: &str) -> usize {
        let offset =
            value.as_ptr().addr().saturating_sub(self.text.as_ptr().addr()).clamp(self.counted, self.text.len());
        self.number += self.text.as_bytes()[self.counted..offset].iter().filter(|&&byte| byte == b'\n').count();
        self.counted = offset;
        self.number
    }

    /// `around` has the plain values of the objects that it lies in. `is_chosen` says that one of their keys is the
    /// list's `column`.
    fn value(&mut self, value: &'a str, around: &[Cell], is_chosen: bool) -> Result<Found, Fault> {
        if !is_container(value) {
            return Ok(Found::Nothing);
        }
        let line = self.line(value);
        if self.path.len() > MAX_DEPTH {
            return Err((line, format!("it is nested more than {MAX_DEPTH} deep")));
        }
        let invalid = |_| (line, "it is not valid JSON".to_owned());
        if value.starts_with('[') {
            self.array(serde_json::from_str(value).map_err(invalid)?, around, is_chosen)
        } else {
            self.object(serde_json::from_str(value).map_err(invalid)?, line, around, is_chosen)
        }
    }

    fn array(&mut self, elements: Vec<&'a RawValue>, around: &[Cell], is_chosen: bool) -> Result<Found, Fault> {
        let is_wanted = is_chosen || self.reading.selection.column.is_none();
        let (mut found, mut stray) = (if elements.is_empty() { Found::NoEntries } else { Found::Nothing }, None);
        for element in elements.into_iter().map(RawValue::get) {
            let (line, text) = (self.line(element), text_of(element));
            let outcome = if element.starts_with('[') {
                // Two addresses in a row could be the ends of a range.
                let rows = "a list of lists has no names for its columns; give each entry as a string or an object";
                cell::find_address(element)
                    .filter(|_| is_wanted)
                    .map_or(Ok(Found::Nothing), |_| Err((line, rows.into())))?
            } else if is_container(element) {
                self.value(element, around, is_chosen)?
            } else if is_wanted && row::is_entry(&text) {
                self.row(line, &[Cell { name: "", column: Column::Address, text: &text }], around)?
            } else {
                Found::Nothing
            };
            stray = stray.or((outcome == Found::Nothing && is_wanted).then_some((line, element)));
            found = found.max(outcome);
        }
        match stray.filter(|_| found == Found::Entries) {
            Some((line, element)) => Err((line, format!("{} has no address, unlike the others", quoted(element)))),
            None => Ok(found),
        }
    }

    fn object(
        &mut self,
        mut fields: IndexMap<String, &'a RawValue, FxBuildHasher>,
        line: usize,
        around: &[Cell],
        is_chosen: bool,
    ) -> Result<Found, Fault> {
        if fields.contains_key("nftables") {
            return Err((line, "save the set without `-j`, as with `nft list set inet filter bad`".into()));
        }
        if fields.keys().any(|key| key.starts_with(|first: char| first.is_ascii_digit()) && cell::is_address_like(key))
        {
            return Err((line, "it has addresses as keys; give them as values, as `jq keys` does".into()));
        }
        // An alert of CrowdSec describes its events too, and its stream has the decisions that have ended.
        if let Some(decisions) = fields.get("decisions") {
            return Ok(self.value(decisions.get(), around, is_chosen)?.max(Found::NoEntries));
        }
        if fields.contains_key("new") && fields.shift_remove("deleted").is_some() && fields["new"].get() == "null" {
            return Ok(Found::NoEntries);
        }

        let chosen = self.reading.selection.column.as_deref().filter(|_| !is_chosen);
        let texts: Cells<_> = fields.values().map(|value| text_of(value.get())).collect();
        let cells = fields.keys().zip(&texts).map(|(name, text)| Cell { name, column: Column::of(name, chosen), text });
        let cells: Cells<_> = cells.collect();
        let plain =
            || cells.iter().zip(fields.values()).filter(|(_, value)| !is_container(value.get())).map(|(cell, _)| cell);
        let holds_entry =
            |cell: &Cell| (cell.column.is_address() || cell.column == Column::Other) && row::is_entry(cell.text);
        if row::is_no_block(&cells) {
            return Ok(Found::NoEntries);
        } else if plain().any(holds_entry) {
            return self.row(line, &cells, around);
        }

        let is_metadata = cells.iter().any(|cell| (cell.name, cell.text) == ("type", "metadata"));
        let (around, mut found) = (Vec::from_iter(around.iter().chain(plain()).copied()), Found::Nothing);
        for (key, value) in &fields {
            self.path.push(key.clone());
            let is_chosen = is_chosen || chosen.is_some_and(|chosen| key.eq_ignore_ascii_case(chosen));
            found = found.max(self.value(value.get(), &around, is_chosen)?);
            self.path.pop();
        }
        // A row whose address is damaged says so.
        match plain().find(|cell| cell.column.is_address() && found != Found::Entries && !cell.text.is_empty()) {
            Some(cell) => cell::parse(cell.text).map(|_| found).map_err(|why| (line, why)),
            None => Ok(if is_metadata { found.max(Found::NoEntries) } else { found }),
        }
    }

    fn row(&mut self, line: usize, cells: &[Cell], around: &[Cell]) -> Result<Found, Fault> {
        if !row::is_selected(cells.iter().chain(around), self.reading.selection) {
            return Ok(Found::NoEntries);
        }
        let holder = self.holder.get_or_insert_with(|| self.path.clone());
        let stem = |path: &[String]| family_stem(&path.concat().replace(|c: char| c.is_ascii_digit(), ""));
        if *holder != self.path && self.reading.selection.column.is_none() && stem(holder) != stem(&self.path) {
            let [first, second] = [&*holder, &self.path].map(|path| quoted(&path.join(".")));
            return Err((
                line,
                format!("it has addresses under {first} and {second}; choose a key with a list's `column`"),
            ));
        }
        row::add(line, cells, self.reading).map(|_| Found::Entries).map_err(|why| (line, why))
    }
}
