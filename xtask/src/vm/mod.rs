//! Runs tests on one of Debian's kernels, in QEMU.

mod apt;
pub mod guest;
mod kernel;
mod machine;
mod selection;
mod tiers;

use anyhow::Result;
pub use kernel::Kernel;
pub use selection::Selection;

use crate::{architecture::Architecture, packages, process::step};

pub fn run(kernel: &Kernel, selection: &Selection) -> Result<()> {
    let architecture = kernel.architecture;
    packages::install(&[packages::NETWORK, packages::DEBIAN, packages::VM, &[architecture.emulator()]])?;
    let files = kernel.fetch()?;
    let tiers = if selection.is_machine_alone() { Ok(()) } else { tiers::run(&files, architecture, selection) };
    if [architecture, Architecture::HOST] != [Architecture::Amd64; 2] {
        step("Leaving", "out the machine tier, which runs only on amd64");
        return tiers;
    }
    machine::run(&files, selection).and(tiers)
}
