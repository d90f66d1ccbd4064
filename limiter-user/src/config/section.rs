//! Reads the keys of a TOML table as people write them: a number where text is meant, one value for a list.

use super::key;
use std::{borrow::Cow, ops::Range, path::PathBuf};
use strum::VariantArray;

use toml_edit::{Item, TableLike, Value};

use super::Problem;
use crate::types::{
    Parsed,
    text::{bare, is_disruptive, nearest, quoted},
};

pub const EMPTY: &str = "an empty list could mean everything or nothing; fill it or remove it";

pub struct Section<'a> {
    table: &'a dyn TableLike,
    span: Option<Range<usize>>,
    kind: &'static str,
    /// This is where its file starts among the [`super::Texts`] of a configuration.
    base: usize,
}

impl<'a> Section<'a> {
    /// Gives the top of a file that starts at `base`.
    pub fn file(table: &'a dyn TableLike, base: usize, known: &[&str]) -> Result<Self, Problem> {
        Self { table, span: None, kind: "file", base }.checked(known)
    }

    fn child(
        &self,
        table: &'a dyn TableLike,
        span: Option<Range<usize>>,
        kind: &'static str,
        known: &[&str],
    ) -> Result<Self, Problem> {
        Self { table, span: self.shifted(span).or_else(|| self.span()), kind, base: self.base }.checked(known)
    }

    /// Refuses any key that is not in `known`.
    fn checked(self, known: &[&str]) -> Result<Self, Problem> {
        let Some((key, _)) = self.table.iter().find(|(key, _)| !known.contains(key)) else { return Ok(self) };
        let hint = match self.kind {
            "file" if key::OF_FILE.contains(&key) => "it belongs in the main file, and not in an included one".into(),
            "file" if key::OF_RULE.contains(&key) => "it belongs under a [[rule]] line".into(),
            _ if key::OF_FILE.contains(&key) => {
                "it belongs at the top of the file, above the first line in square brackets".into()
            }
            key::UNLESS if key::OF_RULE.contains(&key) => "it belongs to the rule itself".into(),
            _ => format!("did you mean `{}`?", nearest(key, known.iter().copied()).unwrap_or_default()),
        };
        let span = self.shifted(self.table.key(key).and_then(|key| key.span()));
        Err(Problem::new(span, format!("unknown key {} in this {}; {hint}", quoted(key), self.kind)))
    }

    fn shifted(&self, span: Option<Range<usize>>) -> Option<Range<usize>> {
        span.map(|span| self.base + span.start..self.base + span.end)
    }

    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    /// Says whether a key has a value that TOML has read as a number, and so perhaps not as it was written.
    pub fn has_number(&self, key: &str) -> bool {
        self.table.get(key).is_some_and(|item| item.is_integer() || item.is_float())
    }

    pub fn span(&self) -> Option<Range<usize>> {
        self.span.clone()
    }

    pub fn has(&self, key: &str) -> bool {
        self.table.contains_key(key)
    }

    /// Gives a problem with `key`, or with the section if it lacks that key.
    pub fn problem(&self, key: &str, message: impl AsRef<str>) -> Problem {
        let span = self.shifted(self.table.get(key).and_then(Item::span)).or_else(|| self.span());
        Problem::new(span, format!("{key}: {}", message.as_ref()))
    }

    pub fn get<T>(&self, key: &str, parse: impl Fn(&str) -> Parsed<T>) -> Result<Option<T>, Problem> {
        let mut values = self.each(key, parse)?;
        if self.has(key) && values.len() != 1 {
            return Err(self.problem(key, "expected one value"));
        }
        Ok(values.pop())
    }

    pub fn require<T>(&self, key: &str, example: &str, parse: impl Fn(&str) -> Parsed<T>) -> Result<T, Problem> {
        let missing = || Problem::new(self.span(), format!("a {} needs `{key}`, such as {example}", self.kind));
        self.get(key, parse)?.ok_or_else(missing)
    }

    /// Gives the values of a list, or the single value that stands for one.
    pub fn each<T>(&self, key: &str, parse: impl Fn(&str) -> Parsed<T>) -> Result<Vec<T>, Problem> {
        let one = |value: &Value| {
            let text = match value {
                Value::String(text) => Ok(Cow::from(text.value().trim())),
                Value::Integer(number) => Ok(number.value().to_string().into()),
                Value::Float(number) => Ok(number.value().to_string().into()),
                Value::Boolean(flag) => Ok(flag.value().to_string().into()),
                other => Err(format!("expected text or a number, found {}", other.type_name())),
            };
            text.and_then(|text| parse(&text))
                .map_err(|why| Problem::new(self.shifted(value.span()), format!("{key}: {why}")))
        };
        match self.table.get(key) {
            None => Ok(Vec::new()),
            Some(Item::Value(Value::Array(values))) => values.iter().map(one).collect(),
            Some(Item::Value(value)) => Ok(vec![one(value)?]),
            Some(_) => Err(self.problem(key, "expected a value, found a table")),
        }
    }

    /// Works like [`Self::each`], where one text may also hold several words with commas or spaces between them.
    pub fn words<T>(&self, key: &str, parse: impl Fn(&str) -> Parsed<T>) -> Result<Vec<T>, Problem> {
        Ok(self.each(key, several(parse))?.into_iter().flatten().collect())
    }

    /// Works like [`Self::each`], for a parser that finds several values in one text. A key that stands needs some.
    pub fn some<T>(&self, key: &str, parse: impl Fn(&str) -> Parsed<Vec<T>>) -> Result<Vec<T>, Problem> {
        let values: Vec<_> = self.each(key, parse)?.into_iter().flatten().collect();
        if values.is_empty() && self.has(key) {
            return Err(self.problem(key, EMPTY));
        }
        Ok(values)
    }

    /// Gives the tables under `key`, in any of TOML's ways to write them.
    pub fn sections(&self, key: &str, kind: &'static str, known: &[&str]) -> Result<Vec<Self>, Problem> {
        let inline = |value: &'a Value| match value.as_inline_table() {
            Some(table) => self.child(table, value.span(), kind, known),
            None => Err(self.problem(key, format!("expected a table with the keys {}", known.join(", ")))),
        };
        match self.table.get(key) {
            None | Some(Item::None) => Ok(Vec::new()),
            Some(Item::ArrayOfTables(tables)) => {
                tables.iter().map(|table| self.child(table, table.span(), kind, known)).collect()
            }
            Some(Item::Table(table)) => Ok(vec![self.child(table, table.span(), kind, known)?]),
            Some(Item::Value(Value::Array(values))) => values.iter().map(inline).collect(),
            Some(Item::Value(value)) => Ok(vec![inline(value)?]),
        }
    }

    pub fn section(&self, key: &'static str, known: &[&str]) -> Result<Option<Self>, Problem> {
        let mut sections = self.sections(key, key, known)?;
        if sections.len() > 1 {
            return Err(self.problem(key, "expected one table"));
        }
        Ok(sections.pop())
    }
}

/// Splits at commas and spaces, but not at the spaces around a dash or a slash.
pub fn words(text: &str) -> Vec<String> {
    let mut words: Vec<String> = Vec::new();
    for part in text.split([',', ' ', '\t', '\n', '\r']).filter(|part| !part.is_empty()) {
        match words.last_mut() {
            Some(last) if last.ends_with(['-', '/']) || part.starts_with(['-', '/']) => last.push_str(part),
            _ => words.push(part.into()),
        }
    }
    words
}

/// Reads one of a few words, whatever its case and whether it is written with `-`, `_` or a space.
pub fn keyword<T: Copy>(choices: &[(&str, T)]) -> impl Fn(&str) -> Parsed<T> {
    move |text| {
        let word = text.to_lowercase().replace(['_', ' '], "-");
        choices.iter().find(|(name, _)| *name == word).map(|&(_, choice)| choice).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
            format!("{} is none of {}", quoted(text), names.join(", "))
        })
    }
}

/// Reads a name or a remark that is safe to print.
pub fn label(max_length: usize) -> impl Fn(&str) -> Parsed<String> {
    move |text| {
        let text = &bare(text);
        if text.is_empty() || text.chars().count() > max_length {
            Err(format!("expected 1 to {max_length} characters"))
        } else if text.chars().any(is_disruptive) {
            Err(format!("{} holds a control character", quoted(text)))
        } else {
            Ok(text.into())
        }
    }
}

pub fn path(text: &str) -> Parsed<PathBuf> {
    label(4096)(text).map(|_| text.into())
}

/// Reads the name of one of an enum's variants.
pub fn variant<T: Copy + VariantArray + Into<&'static str>>(text: &str) -> Parsed<T> {
    keyword(&Vec::from_iter(T::VARIANTS.iter().map(|&variant| (variant.into(), variant))))(text)
}

pub fn boolean(text: &str) -> Parsed<bool> {
    keyword(&[("true", true), ("false", false), ("yes", true), ("no", false)])(text)
}

/// Makes a parser of several words from the parser of one.
pub fn several<T>(parse: impl Fn(&str) -> Parsed<T>) -> impl Fn(&str) -> Parsed<Vec<T>> {
    move |text| words(text).iter().map(|word| parse(word)).collect()
}
