//! `limiter check`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;

use crate::{
    api::protocol::Done,
    compile::{self, Target},
    config::{Config, DEFAULT_FILE, MAX_FILE_BYTES, Problem},
    files,
    linux::host,
    lists::{configured::ConfiguredLists, entries::Kind},
};

#[derive(Debug, Args)]
pub struct CheckArgs {
    #[arg(default_value = DEFAULT_FILE)]
    file: PathBuf,
}

impl CheckArgs {
    /// The interfaces are not looked for, since the file may be meant for another host.
    pub fn run(self) -> Result<Done> {
        let (config, sources) = load(&self.file)?;
        let warnings = if sources.len(Kind::Block) == 0 {
            Vec::new()
        } else {
            sources.lock_outs(&host::protected::discover(&config)?)
        };
        Ok(Done { message: format!("valid: {}", sources.summary(&config)), warnings })
    }
}

/// Gives a configuration that is known to compile, and its lists.
pub fn load(file: &Path) -> Result<(Config, ConfiguredLists)> {
    let text = files::read(file, MAX_FILE_BYTES)?;
    let located = |problem: Problem| problem.in_file(file.display(), &text);
    let config = Config::parse(&text).map_err(located)?;
    compile::alone(&config, &Target::default()).map_err(located)?;
    let sources = ConfiguredLists::read(&config, file.parent().unwrap_or(Path::new("")))?;
    Ok((config, sources))
}
