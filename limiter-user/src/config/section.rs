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

pub struct Section<'a> {
    table: &'a dyn TableLike,
    span: Option<Range<usize>>,
    kind: &'static str,
}

impl<'a> Section<'a> {
    /// Refuses any key that is not in `known`.
    pub fn new(
        table: &'a dyn TableLike,
        span: Option<Range<usize>>,
        kind: &'static str,
        known: &[&str],
    ) -> Result<Self, Problem> {
        if let Some((key, _)) = table.iter().find(|(key, _)| !known.contains(key)) {
            let hint = if kind != "file" && key::OF_FILE.contains(&key) {
                "it belongs at the top of the file, above the first line in square brackets".to_owned()
            } else if kind == "file" && key::OF_RULE.contains(&key) {
                "it belongs under a [[rule]] line".to_owned()
            } else {
                format!("did you mean `{}`?", nearest(key, known.iter().copied()).unwrap_or_default())
            };
            let span = table.key(key).and_then(|key| key.span());
            return Err(Problem::new(span, format!("unknown key {} in this {kind}; {hint}", quoted(key))));
        }
        Ok(Self { table, span, kind })
    }

    pub fn span(&self) -> Option<Range<usize>> {
        self.span.clone()
    }

    pub fn has(&self, key: &str) -> bool {
        self.table.contains_key(key)
    }

    /// Gives a problem with `key`, or with the section if it lacks that key.
    pub fn problem(&self, key: &str, message: impl AsRef<str>) -> Problem {
        let span = self.table.get(key).and_then(Item::span).or_else(|| self.span());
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
                other => Err(format!("expected text or a number, found {}", other.type_name())),
            };
            text.and_then(|text| parse(&text)).map_err(|why| Problem::new(value.span(), format!("{key}: {why}")))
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
        let lists = self.each(key, |text| words(text).iter().map(|word| parse(word)).collect::<Parsed<Vec<T>>>())?;
        Ok(lists.into_iter().flatten().collect())
    }

    /// Gives the tables under `key`, in any of TOML's ways to write them.
    pub fn sections(&self, key: &str, kind: &'static str, known: &[&str]) -> Result<Vec<Self>, Problem> {
        let inline = |value: &'a Value| match value.as_inline_table() {
            Some(table) => Self::new(table, value.span(), kind, known),
            None => Err(self.problem(key, format!("expected a table with the keys {}", known.join(", ")))),
        };
        match self.table.get(key) {
            None | Some(Item::None) => Ok(Vec::new()),
            Some(Item::ArrayOfTables(tables)) => {
                tables.iter().map(|table| Self::new(table, table.span(), kind, known)).collect()
            }
            Some(Item::Table(table)) => Ok(vec![Self::new(table, table.span().or(self.span()), kind, known)?]),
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
