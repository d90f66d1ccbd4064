//! An error that says what to do about it.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What failed and why, and the ways to fix it. It crosses the control socket as it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub struct Hinted {
    /// This is one line, which can stand alone where there is no room for more.
    pub message: String,
    /// The lines that show where, such as those of a file.
    pub excerpt: Vec<String>,
    /// Each of these is enough.
    pub fixes: Vec<String>,
}

impl Hinted {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), excerpt: Vec::new(), fixes: Vec::new() }
    }

    #[must_use]
    pub fn fix(mut self, fix: impl Into<String>) -> Self {
        self.fixes.push(fix.into());
        self
    }

    /// Gives an error with all its contexts, and with the hints of its cause.
    pub fn of(error: &anyhow::Error) -> Self {
        let hints = error.chain().find_map(|cause| cause.downcast_ref::<Self>());
        let message = |cause: &(dyn std::error::Error + 'static)| {
            cause.downcast_ref::<Self>().map_or_else(|| cause.to_string(), |hinted| hinted.message.clone())
        };
        let message = error.chain().map(message).collect::<Vec<_>>().join(": ");
        Self { message, ..hints.cloned().unwrap_or(Self::new("")) }
    }
}

impl fmt::Display for Hinted {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.message)?;
        self.excerpt.iter().try_for_each(|line| write!(formatter, "\n  | {line}"))?;
        let labels = std::iter::once("fix").chain(std::iter::repeat(" or"));
        labels.zip(&self.fixes).try_for_each(|(label, fix)| write!(formatter, "\n  {label}: {fix}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hints_of_a_cause_outlast_its_contexts() {
        let error = anyhow::Error::from(Hinted::new("it is full").fix("empty it").fix("wait")).context("cannot save");
        let hinted = Hinted::of(&error);
        assert_eq!((hinted.message.as_str(), hinted.fixes.len()), ("cannot save: it is full", 2));
        assert_eq!(hinted.to_string(), "cannot save: it is full\n  fix: empty it\n   or: wait");
        assert_eq!(hinted.to_string(), format!("{error:#}"));
    }
}
