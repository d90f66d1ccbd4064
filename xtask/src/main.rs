//! `cargo xtask`: builds, tests, demonstrates and measures limiter. Each task installs what it needs.

mod ebpf;
mod folders;
mod packages;
mod process;
mod toolchain;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// Builds, tests, demonstrates and measures limiter
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install everything that the other tasks need
    Setup,
    /// Rebuild the committed BPF object
    BuildEbpf {
        /// Change nothing, and fail if the object does not match the source
        #[arg(long)]
        check: bool,
    },
}

impl Task {
    fn run(self) -> Result<()> {
        match self {
            Self::Setup => {
                packages::install(&[packages::NETWORK, packages::TRAFFIC, packages::VM])?;
                toolchain::Toolchain::install().map(drop)
            }
            Self::BuildEbpf { check: true } => ebpf::Builder::new()?.check(),
            Self::BuildEbpf { check: false } => ebpf::Builder::new()?.update(),
        }
    }
}

fn main() -> ExitCode {
    match Task::parse().run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            error.chain().skip(1).for_each(|cause| eprintln!("cause: {cause}"));
            ExitCode::FAILURE
        }
    }
}
