//! `cargo xtask`: builds, tests, demonstrates and measures limiter. Each task installs what it needs.

mod architecture;
mod cargo;
mod ebpf;
mod folders;
mod fuzz;
mod launch;
mod layers;
mod package;
mod packages;
mod process;
mod stack;
mod test;
mod toolchain;
mod upgrade;
mod vm;

use std::{ffi::OsString, process::ExitCode};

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
    /// Show the limiter at work, between network namespaces
    Demo {
        /// `protect` (the default): a flood is found and stopped; `flood`: a flooder meets a rate limit; `avalanche`: one of three services hangs
        scene: Option<String>,
    },
    /// Build limiter and run it as root: `cargo xtask run -- eth0 --rate 1000/s`
    Run {
        /// What follows `limiter run`, or another verb and its arguments
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Run the lints and every test
    Test(vm::Kernel),
    /// Run the kernel and veth tests, and the package under systemd, on one of Debian's kernels in QEMU
    Vm {
        #[command(flatten)]
        kernel: vm::Kernel,
        #[command(flatten)]
        selection: vm::Selection,
    },
    /// Build the last release from the history, and have this limiter take over from it
    Upgrade,
    /// Feed the readers of outside input from a coverage-guided fuzzer
    Fuzz(fuzz::Fuzz),
    /// Measure the cost per packet beside a textbook limiter, and the daemon's speed and size
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Build a Debian package, and print its path
    Package(package::Package),
    /// Be the first process of the guest that `vm` boots
    #[command(hide = true)]
    Guest(vm::Selection),
}

impl Task {
    fn run(self) -> Result<()> {
        match self {
            Self::Setup => setup(),
            Self::BuildEbpf { check: true } => ebpf::Builder::new()?.check(),
            Self::BuildEbpf { check: false } => ebpf::Builder::new()?.update(),
            Self::Demo { scene } => launch::demo(scene.as_deref()),
            Self::Run { arguments } => launch::limiter(&arguments),
            Self::Test(kernel) => test::run(&kernel, setup),
            Self::Vm { kernel, selection } => vm::run(&kernel, &selection),
            Self::Upgrade => upgrade::run(),
            Self::Fuzz(fuzz) => fuzz.run(),
            Self::Bench { arguments } => launch::bench(&arguments),
            Self::Package(package) => package.build().map(|path| println!("{}", path.display())),
            Self::Guest(selection) => vm::guest::init(&selection),
        }
    }
}

fn setup() -> Result<()> {
    packages::install(&[
        packages::NETWORK,
        packages::TRAFFIC,
        packages::PYTHON,
        packages::DNS,
        packages::VIEW,
        packages::FLEET,
        packages::RIVALS,
        packages::DEBIAN,
    ])?;
    ["fail2ban", "nginx", "unbound"].into_iter().try_for_each(packages::unpack)?;
    packages::install_valkey()?;
    toolchain::install_linters()?;
    toolchain::Toolchain::install().map(drop)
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
