//! `limiter completions`, and the manual pages. Both are made from the definition of the command line.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, CommandFactory};
use clap_complete::Shell;

use super::{Arguments, output};

#[derive(Debug, Args)]
pub struct Completions {
    shell: Shell,
}

impl Completions {
    pub fn run(self) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Arguments::command(), "limiter", &mut script);
        output::write(&String::from_utf8(script)?)
    }
}

#[derive(Debug, Args)]
pub struct Manual {
    folder: PathBuf,
}

impl Manual {
    pub fn run(self) -> Result<()> {
        clap_mangen::generate_to(Arguments::command(), &self.folder)
            .with_context(|| format!("cannot write to {}", self.folder.display()))
    }
}
