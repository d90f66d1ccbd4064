//! Changes a rule in a configuration's text, and leaves the rest as it was written.

use serde::{Deserialize, Serialize};
use toml_edit::{Array, ArrayOfTables, DocumentMut, InlineTable, Item, RawString, Table, Value};

use crate::text::bare;

/// A rule's keys as the command line gave them. A key with one empty value is to be removed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keys(pub Vec<(String, Vec<String>)>);

impl Keys {
    /// The rule `name`: these keys laid over `old`.
    pub fn over(&self, name: &str, old: Option<&Table>) -> Table {
        let mut rule = old.cloned().unwrap_or_else(|| Table::from_iter([("name", name)]));
        // A new algorithm takes the place of the old one's settings, where it has no use for them.
        if let Some(algorithm) = self.0.iter().find(|(key, _)| key == "algorithm").and_then(|(_, all)| all.first()) {
            let is = |word| algorithm.to_lowercase().contains(word);
            rule.retain(|key, _| !(key == "burst" && is("window") || key == "cells" && !is("sliding")));
        }
        for (key, values) in &self.0 {
            match values.as_slice() {
                [text] if text.is_empty() => drop(rule.remove(key)),
                [text] if key == "ban" => assign(&mut rule, key, inline_table(text)),
                [text] => assign(&mut rule, key, scalar(text)),
                list => assign(&mut rule, key, list.iter().map(|text| scalar(text)).collect::<Array>().into()),
            }
        }
        rule
    }
}

fn scalar(text: &str) -> Value {
    text.parse::<i64>().map_or_else(|_| text.into(), Value::from)
}

/// Reads `after=5000,for=1min`, and the same in TOML's braces and quotes.
fn inline_table(text: &str) -> Value {
    let clean = |text: &str| text.trim_matches(|c: char| c.is_whitespace() || "{}\"'".contains(c)).to_owned();
    let pair = |pair: &str| pair.split_once('=').map(|(key, value)| (clean(key), scalar(&clean(value))));
    text.split(',').map(pair).collect::<Option<InlineTable>>().map_or_else(|| text.into(), Value::from)
}

/// Sets a key, and keeps the comments before and after it.
pub fn assign(table: &mut Table, key: &str, mut value: Value) {
    value.decor_mut().clear();
    match table.get_mut(key) {
        Some(Item::Value(old)) => {
            *value.decor_mut() = old.decor().clone();
            *old = value;
        }
        _ => drop(table.insert(key, value.into())),
    }
}

/// The document's rules, brought into the `[[rule]]` form.
fn rules(document: &mut DocumentMut) -> &mut ArrayOfTables {
    let item = document.entry("rule").or_insert(Item::None);
    let tables =
        std::mem::take(item).into_array_of_tables().unwrap_or_else(|single| single.into_table().into_iter().collect());
    *item = Item::ArrayOfTables(tables);
    item.as_array_of_tables_mut().expect("it was just made one")
}

fn position(rules: &ArrayOfTables, name: &str) -> Option<usize> {
    rules.iter().position(|rule| match rule.get("name").and_then(Item::as_value) {
        Some(Value::String(text)) => bare(text.value()) == name,
        Some(Value::Integer(number)) => number.value().to_string() == name,
        _ => false,
    })
}

pub fn rule(document: &mut DocumentMut, name: &str) -> Option<Table> {
    let rules = rules(document);
    rules.get(position(rules, name)?).cloned()
}

/// Makes the change from `old` to `new` in the rule `name`. Keys on which they agree stay as the document has them,
/// so an edit that waits in a file for the next reload is not lost.
pub fn change(document: &mut DocumentMut, name: &str, old: Option<&Table>, new: Option<&Table>) {
    let rules = rules(document);
    let (place, new) = match (position(rules, name), new) {
        (None, None) => return,
        (Some(place), None) => return remove(document, place),
        (Some(place), Some(new)) => (Some(place), new),
        (None, Some(new)) => (None, new),
    };
    let old = old.filter(|_| place.is_some());
    if place.is_none() {
        rules.push(Table::new());
    }
    let rule = rules.get_mut(place.unwrap_or(rules.len() - 1)).expect("it was found or added");
    let text = |table: &Table, key: &str| table.get(key).map(Item::to_string);
    rule.retain(|key, _| new.contains_key(key) || old.is_some_and(|old| !old.contains_key(key)));
    for (key, item) in new.iter().filter(|(key, _)| old.and_then(|old| text(old, key)) != text(new, key)) {
        if let Ok(value) = item.clone().into_value() {
            assign(rule, key, value);
        }
    }
}

/// The comment right above a rule goes with it. Any that a blank line sets apart stays.
fn remove(document: &mut DocumentMut, place: usize) {
    let text = |raw: Option<&RawString>| raw.and_then(RawString::as_str).unwrap_or("").to_owned();
    let rules = rules(document);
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
