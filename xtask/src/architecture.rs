//! The processors that limiter is packaged and tested for.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::{
    cargo::cargo,
    packages::{self, Tool},
    toolchain::Toolchain,
};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Architecture {
    Amd64,
    Arm64,
}

impl Architecture {
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };

    /// As Debian names it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    pub fn emulator(self) -> Tool {
        match self {
            Self::Amd64 => packages::tool("qemu-system-x86_64", "qemu-system-x86"),
            Self::Arm64 => packages::tool("qemu-system-aarch64", "qemu-system-arm"),
        }
    }

    /// `cargo build`. For another processor it builds the standard library too, as for BPF, so that no more of the
    /// toolchain has to be installed.
    pub fn build(self) -> Result<Command> {
        if self == Self::HOST {
            return Ok(cargo(&["build"]));
        }
        ensure!(self == Self::Arm64, "amd64 cannot be cross-built\n  fix: run this on x86-64");
        packages::install(&[packages::CROSS])?;
        let mut cargo = Toolchain::install()?.cargo_with_library_source();
        cargo.args(["build", "--target", "aarch64-unknown-linux-gnu", "-Zbuild-std"]);
        cargo.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc");
        Ok(cargo)
    }
}
