//! Building for the host.

use std::{env, path::PathBuf, process::Command};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{architecture::Architecture, folders::workspace, process::Run};

/// The cargo that started this task, in the workspace.
pub fn cargo(arguments: &[&str]) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(arguments).current_dir(workspace());
    // `cargo run` set these for this task. A build script that reads them would run again at each change of caller.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|start| name.to_string_lossy().starts_with(start)) {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// With these and any test, the dependencies have the same features and flags every time, and so are built once.
pub const ALWAYS: [&str; 3] = ["--workspace", "--bin", "xtask"];

/// The programs that one build made.
pub struct Built(Vec<Value>);

impl Built {
    /// Binaries and tests, in the dev profile.
    pub fn dev(targets: &[&str]) -> Result<Self> {
        Self::dev_for(Architecture::HOST, targets)
    }

    pub fn dev_for(architecture: Architecture, targets: &[&str]) -> Result<Self> {
        Self::new(architecture.build()?.args(ALWAYS).args(["--test", "seeded"]).args(targets))
    }

    /// `limiter`, as users get it.
    pub fn release(architecture: Architecture) -> Result<Self> {
        Self::new(architecture.build()?.args(["--release", "--package", "limiter-user"]))
    }

    pub fn new(build: &mut Command) -> Result<Self> {
        let messages = build.arg("--message-format=json-render-diagnostics").read()?;
        Ok(Self(messages.lines().map(serde_json::from_str).collect::<Result<_, _>>()?))
    }

    pub fn program(&self, name: &str) -> Result<PathBuf> {
        let mut named = self.0.iter().filter(|message| message["target"]["name"] == name);
        let path = named.find_map(|message| message["executable"].as_str());
        path.map(PathBuf::from).with_context(|| format!("cargo built no program named {name}"))
    }
}
