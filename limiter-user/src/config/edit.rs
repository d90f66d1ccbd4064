//! Changes a rule in a configuration's text, and leaves the rest as it was written.

use super::{key, limit::OF_AN_ALLOWANCE};
use serde::{Deserialize, Serialize};
use toml_edit::{Array, ArrayOfTables, DocumentMut, InlineTable, Item, RawString, Table, TableLike, Value};

use crate::types::{text::bare, units::Rate};

/// A rule's keys as the command line gave them. A key with one empty value is to be removed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keys(pub Vec<(String, Vec<String>)>);

impl Keys {
    /// Gives the rule `name`: these keys laid over `old`.
    pub fn over(&self, name: &str, old: Option<&Table>) -> Table {
        let mut rule = old.cloned().unwrap_or_else(|| Table::from_iter([("name", name)]));
        // A new algorithm takes the place of the old one's settings, where it has no use for them.
        if let Some(algorithm) = self.0.iter().find(|(key, _)| key == key::ALGORITHM).and_then(|(_, all)| all.first()) {
            let is = |word| algorithm.to_lowercase().contains(word);
            rule.retain(|key, _| !(key == key::BURST && is("window") || key == key::CELLS && !is("sliding")));
        }
        if self
            .0
            .iter()
            .any(|(key, all)| key == key::RATE && all.iter().any(|rate| Rate::parse_or_zero(rate) == Ok(Rate::ZERO)))
        {
            rule.retain(|key, _| !OF_AN_ALLOWANCE.contains(&key));
        }
        for (key, values) in &self.0 {
            match values.as_slice() {
                [text] if text.is_empty() => drop(rule.remove(key)),
                [text] if key == key::BAN => assign(&mut rule, key, inline_table(text, None)),
                all if key == key::UNLESS => {
                    assign(&mut rule, key, all.iter().flat_map(|text| exceptions(text)).collect::<Array>().into());
                }
                [text] => assign(&mut rule, key, scalar(key, text)),
                list => assign(&mut rule, key, list.iter().map(|text| scalar(key, text)).collect::<Array>().into()),
            }
        }
        rule
    }
}

/// Gives a value the type that a person would write it with.
fn scalar(key: &str, text: &str) -> Value {
    match key {
        key::PAYLOAD => text.into(),
        key::FRAGMENT | key::REPLIES => text.parse::<bool>().map_or_else(|_| text.into(), Value::from),
        _ => text.parse::<i64>().map_or_else(|_| text.into(), Value::from),
    }
}

/// Reads one value of `--unless`: a table, or a list of them in TOML.
fn exceptions(text: &str) -> Vec<Value> {
    match text.trim().parse::<Value>() {
        Ok(Value::Array(tables)) => tables.into_iter().collect(),
        _ => vec![inline_table(text, Some(key::MATCH))],
    }
}

/// Reads `after=5000,for=1min`, and the same in TOML's braces and quotes. A value may hold commas and spaces. What
/// comes before the first key is the value of `first`.
fn inline_table(text: &str, first: Option<&str>) -> Value {
    if let Ok(table @ Value::InlineTable(_)) = text.trim().parse() {
        return table;
    }
    let clean = |text: &str| text.trim_matches(|c: char| c.is_whitespace() || ",{}\"'".contains(c)).to_owned();
    let is_letter = |c: char| c.is_ascii_alphabetic() || "_-".contains(c);
    let (mut table, mut key, mut start) = (InlineTable::new(), first.map(String::from), 0);
    let equals = text.match_indices('=').map(|(at, _)| (at, text[..at].trim_end().trim_end_matches(is_letter).len()));
    for (at, name) in equals.filter(|&(at, name)| !text[name..at].trim().is_empty()).chain([(text.len(), text.len())]) {
        match (key, text.get(start..name).map(clean)) {
            (_, Some(value)) if start == 0 && value.is_empty() => {}
            (Some(key), Some(value)) if !table.contains_key(&key) => _ = table.insert(&key, scalar(&key, &value)),
            // The reader of the rule says what is expected.
            _ => return text.into(),
        }
        (key, start) = (Some(text[name..at].trim().replace('-', "_")), at + 1);
    }
    table.into()
}

/// Sets a key, and keeps the comments before and after it. A value that is the same keeps its spelling too.
pub fn assign(table: &mut dyn TableLike, key: &str, mut value: Value) {
    value.decor_mut().clear();
    match table.get_mut(key) {
        Some(Item::Value(old)) if is_same(old, &value) => {}
        Some(Item::Value(old)) => {
            *value.decor_mut() = old.decor().clone();
            *old = value;
        }
        _ => drop(table.insert(key, value.into())),
    }
}

fn is_same(one: &Value, other: &Value) -> bool {
    match (one, other) {
        (Value::Array(one), Value::Array(other)) => {
            one.len() == other.len() && one.iter().zip(other).all(|(a, b)| is_same(a, b))
        }
        (Value::InlineTable(one), Value::InlineTable(other)) => {
            one.len() == other.len() && one.iter().all(|(key, a)| other.get(key).is_some_and(|b| is_same(a, b)))
        }
        _ => word(one).is_some() && word(one) == word(other),
    }
}

fn word(value: &Value) -> Option<String> {
    let plain = || value.as_integer().map(|number| number.to_string()).or(value.as_bool().map(|flag| flag.to_string()));
    value.as_str().map(String::from).or_else(plain)
}

fn rules(document: &mut DocumentMut) -> Vec<&mut dyn TableLike> {
    tables_of(document, key::RULE)
}

/// Gives the tables under `key`, in whichever of TOML's ways they are written.
pub fn tables_of<'a>(document: &'a mut DocumentMut, key: &str) -> Vec<&'a mut dyn TableLike> {
    match document.get_mut(key) {
        Some(Item::ArrayOfTables(tables)) => tables.iter_mut().map(|table| table as _).collect(),
        Some(Item::Value(Value::Array(values))) => {
            values.iter_mut().filter_map(|value| Some(value.as_inline_table_mut()? as _)).collect()
        }
        single => single.and_then(Item::as_table_like_mut).into_iter().collect(),
    }
}

/// Gives the rules, brought into the `[[rule]]` form.
fn tables(document: &mut DocumentMut) -> &mut ArrayOfTables {
    let item = document.entry("rule").or_insert(Item::None);
    let tables =
        std::mem::take(item).into_array_of_tables().unwrap_or_else(|single| single.into_table().into_iter().collect());
    *item = Item::ArrayOfTables(tables);
    item.as_array_of_tables_mut().expect("it was just made one")
}

fn position(document: &mut DocumentMut, name: &str) -> Option<usize> {
    let own_name = |rule: &&mut dyn TableLike| word(rule.get(key::NAME)?.as_value()?);
    rules(document).iter().position(|rule| own_name(rule).is_some_and(|own| bare(&own) == name))
}

pub fn rule(document: &mut DocumentMut, name: &str) -> Option<Table> {
    let place = position(document, name)?;
    Some(owned(rules(document)[place]))
}

/// Copies a table, with its `[[rule.unless]]` and the like brought inline.
pub fn owned(table: &dyn TableLike) -> Table {
    let inline = |(key, item): (&str, &Item)| Some((key.to_owned(), item.clone().into_value().ok()?));
    table.iter().filter_map(inline).collect()
}

/// Makes the change from `old` to `new` in the rule `name`. Keys on which they agree stay as the document has them,
/// so an edit that waits in a file for the next reload is not lost.
pub fn change(document: &mut DocumentMut, name: &str, old: Option<&Table>, new: Option<&Table>) {
    let place = position(document, name);
    let inline = document.get_mut("rule").and_then(Item::as_array_mut);
    let new = match (place, new, inline) {
        (None, None, _) => return,
        (Some(place), None, Some(inline)) => return drop(inline.remove(place)),
        (Some(place), None, None) => return remove(document, place),
        (Some(_), Some(new), _) => new,
        (None, Some(new), Some(inline)) => return inline.push(new.clone().into_inline_table()),
        (None, Some(new), None) => {
            tables(document).push(Table::new());
            new
        }
    };
    let (old, mut rules) = (old.filter(|_| place.is_some()), rules(document));
    let rule = rules.swap_remove(place.unwrap_or(rules.len() - 1));
    let goes = |key: &&str| !new.contains_key(key) && old.is_none_or(|old| old.contains_key(key));
    for key in rule.iter().map(|(key, _)| key).filter(goes).map(String::from).collect::<Vec<_>>() {
        rule.remove(&key);
    }
    let text = |table: &Table, key: &str| table.get(key).map(Item::to_string);
    for (key, item) in new.iter().filter(|(key, _)| old.and_then(|old| text(old, key)) != text(new, key)) {
        if let Ok(value) = item.clone().into_value() {
            assign(rule, key, value);
        }
    }
}

/// Gives `edited`, with the very bytes of `original` for the lines before and after the change. toml_edit writes bare
/// line feeds, and ends the last line.
pub fn with_line_ends_of(original: &str, edited: &str) -> String {
    let (old, new): (Vec<_>, Vec<_>) = (original.split_inclusive('\n').collect(), edited.lines().collect());
    let same = |(old, new): &(&&str, &&str)| old.lines().next() == Some(**new);
    let head = old.iter().zip(&new).take_while(same).count();
    let tail = old[head..].iter().rev().zip(new[head..].iter().rev()).take_while(same).count();
    let end =
        if old.get(head).filter(|it| it.ends_with('\n')).or(old.first()).is_some_and(|line| line.ends_with("\r\n")) {
            "\r\n"
        } else {
            "\n"
        };
    let mut text = old[..head].concat();
    for line in &new[head..new.len() - tail] {
        if !text.is_empty() && !text.ends_with('\n') {
            text += end;
        }
        text.extend([line, end]);
    }
    if tail == 0 && head < old.len() && !original.ends_with('\n') {
        text.truncate(text.strip_suffix(end).unwrap_or(&text).len());
    }
    text + &old[old.len() - tail..].concat()
}

/// The comment right above a rule goes with it. Any that a blank line sets apart stays.
fn remove(document: &mut DocumentMut, place: usize) {
    let text = |raw: Option<&RawString>| raw.and_then(RawString::as_str).unwrap_or("").to_owned();
    let rules = tables(document);
    let above = text(rules.remove(place).decor().prefix()).replace("\r\n", "\n");
    let Some((apart, _)) = above.rsplit_once("\n\n").filter(|(apart, _)| apart.contains('#')) else { return };
    match rules.get_mut(place) {
        Some(next) => {
            let prefix = format!("{apart}\n{}", text(next.decor().prefix()));
            next.decor_mut().set_prefix(prefix);
        }
        None => document.set_trailing(format!("{apart}\n{}", text(Some(document.trailing())))),
    }
}

#[cfg(test)]
mod tests;
