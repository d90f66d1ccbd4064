//! The files of a configuration: the main one, and those that it includes.

use std::{
    collections::HashSet,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use glob::{MatchOptions, Pattern};
use serde::{Deserialize, Serialize};
use toml_edit::Document;

use super::{
    MAX_FILE_BYTES, Problem, key,
    section::{Section, label},
};
use crate::files;

const MAX_INCLUDED: usize = 10_000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Text {
    pub path: PathBuf,
    pub text: String,
}

/// The main file comes first. A [`Problem`]'s span counts as if they were laid end to end, a byte apart.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Texts(pub Vec<Text>);

impl Texts {
    /// Makes a configuration that is in no file.
    pub fn of(text: &str) -> Self {
        Self(vec![Text { path: PathBuf::new(), text: text.into() }])
    }

    pub fn read(path: &Path) -> Result<Self> {
        let mut texts = Self(vec![Text { path: path.into(), text: files::read(path, MAX_FILE_BYTES)? }]);
        let (mut seen, mut bytes) = (HashSet::from([fs::canonicalize(path).ok()]), texts.0[0].text.len() as u64);
        for included in texts.included().map_err(|problem| texts.locate(&problem))? {
            if seen.insert(Some(fs::canonicalize(&included).unwrap_or_else(|_| included.clone()))) {
                let text = files::read(&included, MAX_FILE_BYTES)
                    .with_context(|| format!("{} includes a file that it cannot have", path.display()))?;
                bytes += text.len() as u64;
                ensure!(
                    bytes <= MAX_FILE_BYTES && texts.0.len() <= MAX_INCLUDED,
                    "{} can include {MAX_INCLUDED} files, of {} MiB together",
                    path.display(),
                    MAX_FILE_BYTES >> 20
                );
                texts.0.push(Text { path: included, text });
            }
        }
        Ok(texts)
    }

    /// Gives the files that `include` names. A pattern may match none, and never matches a hidden one by a wildcard.
    fn included(&self) -> Result<Vec<PathBuf>, Problem> {
        let main = &self.0[0].text;
        if !main.contains(key::INCLUDE) {
            return Ok(Vec::new());
        }
        let (document, folder) = (Document::parse(main.as_str())?, Pattern::escape(&self.folder().to_string_lossy()));
        let matching = |text: &str| {
            let pattern = label(4096)(text)?;
            if Pattern::escape(&pattern) == pattern {
                return Ok(vec![self.folder().join(pattern)]);
            }
            let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
            let paths = glob::glob_with(&Path::new(&folder).join(pattern).to_string_lossy(), options);
            let paths = paths.map_err(|error| error.msg)?.filter(|path| !path.as_ref().is_ok_and(|path| path.is_dir()));
            paths.take(MAX_INCLUDED + 1).map(|path| path.map_err(|error| error.to_string())).collect()
        };
        Ok(Section::file(document.as_table(), 0, key::OF_FILE)?.each(key::INCLUDE, matching)?.concat())
    }

    /// Gives what paths in the main file are relative to.
    pub fn folder(&self) -> &Path {
        self.0[0].path.parent().unwrap_or(Path::new(""))
    }

    /// Gives each file, with where it starts and with its folder as seen from the main one's.
    pub(super) fn placed(&self) -> impl Iterator<Item = (&Text, usize, &Path)> {
        self.0.iter().scan(0, |next, file| {
            let folder = file.path.parent().unwrap_or(Path::new(""));
            let base = std::mem::replace(next, *next + file.text.len() + 1);
            Some((file, base, folder.strip_prefix(self.folder()).unwrap_or(folder)))
        })
    }

    /// Gives the index of the file that a span's start lies in, and where that file starts.
    pub fn holding(&self, offset: usize) -> (usize, usize) {
        let starts = self.placed().map(|(_, base, _)| base).enumerate();
        starts.take_while(|&(_, base)| base <= offset).last().unwrap_or_default()
    }

    /// Gives a problem under the name of its file.
    pub fn locate(&self, problem: &Problem) -> anyhow::Error {
        let (index, base) = self.holding(problem.span.as_ref().map_or(0, |span| span.start));
        let span = problem.span.as_ref().map(|span| span.start - base..span.end - base);
        Problem { span, ..problem.clone() }.in_file(self.0[index].path.display(), &self.0[index].text)
    }
}
