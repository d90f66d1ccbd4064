//! What is wrong with a configuration, and where.

use std::{fmt, ops::Range};

use crate::types::{error::Hinted, text::printable};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    pub message: String,
    /// The bytes of the text that it concerns.
    pub span: Option<Range<usize>>,
}

impl Problem {
    pub fn new(span: Option<Range<usize>>, message: impl Into<String>) -> Self {
        Self { message: message.into(), span }
    }

    /// Gives the same problem in a text that starts `base` bytes later.
    pub(super) fn shifted(self, base: usize) -> Self {
        Self { span: self.span.map(|span| base + span.start..base + span.end), ..self }
    }

    /// Gives the message under the file's name, line and column, with the line itself.
    pub fn in_file(&self, name: impl fmt::Display, text: &str) -> anyhow::Error {
        const CONTEXT: usize = 60;
        let Some(span) = &self.span else { return anyhow::anyhow!("{name}: {self}") };
        let (before, after) = text.split_at(text.floor_char_boundary(span.start));
        let number = before.matches('\n').count() + 1;
        let head: Vec<char> = before.rsplit('\n').next().unwrap_or("").chars().collect();
        let tail: String = after.lines().next().unwrap_or("").chars().take(CONTEXT).collect();
        let line = (String::from_iter(&head) + after.lines().next().unwrap_or("")).to_lowercase();
        // A password or a token may be in a URL, a comment or a key of its own.
        let tail = tail.split(" #").next().unwrap_or("");
        if ["pass", "token", "secret", "://"].iter().any(|sign| line.contains(sign)) || head.contains(&'#') {
            return anyhow::anyhow!("{name}: line {number}, column {}: {self}", head.len() + 1);
        }
        let shown = &head[head.len().saturating_sub(CONTEXT)..];
        let marks = tail.char_indices().take_while(|&(index, _)| index < span.len()).count().max(1);
        let excerpt = vec![printable(&(String::from_iter(shown) + tail)), " ".repeat(shown.len()) + &"^".repeat(marks)];
        Hinted { excerpt, ..Hinted::new(format!("{name}: line {number}, column {}: {self}", head.len() + 1)) }.into()
    }
}

impl From<toml_edit::TomlError> for Problem {
    fn from(error: toml_edit::TomlError) -> Self {
        Self::new(error.span(), error.message().trim_end().replace('\n', "; "))
    }
}
