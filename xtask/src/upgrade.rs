//! Has this limiter take over from the last release, which is built from the history.

use std::{fs, process::Command};

use anyhow::{Context, Result};

use crate::{
    cargo::{Built, cargo},
    folders::{Cache, workspace},
    packages,
    process::{Run, step},
    test,
};

const RELEASE: &str = "2ff17e7";

pub fn run() -> Result<()> {
    packages::install(&[packages::NETWORK])?;
    let released = Cache::open()?.get_or_make(&format!("limiter-{RELEASE}"), |binary| {
        step("Building", &format!("limiter at {RELEASE}"));
        let (source, archive) = (binary.with_extension("source"), binary.with_extension("tar"));
        let mut git = Command::new("git");
        git.current_dir(workspace()).args(["archive", RELEASE, "--output"]).arg(&archive);
        git.run().context("cannot read the release from the history\n  fix: git fetch --unshallow")?;
        fs::create_dir(&source)?;
        Command::new("tar").arg("--extract").arg("--file").arg(&archive).arg("--directory").arg(&source).run()?;
        let mut build = cargo(&["build", "--locked", "--config", "profile.dev.opt-level = 0"]);
        fs::copy(Built::new(build.current_dir(&source))?.program("limiter")?, binary)?;
        Ok(())
    })?;
    test::tests(&["--test", "veth", "versions::the_last_release"])?.env("LIMITER_RELEASED", released).run()
}
