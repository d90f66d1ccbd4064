//! The real binary at work, between namespaces.

mod avalanche;
mod flood;
mod protect;

use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use limiter_tests::interrupt;

/// Shows the limiter at work, between network namespaces
#[derive(Parser)]
#[command(bin_name = "cargo xtask demo")]
struct Options {
    #[arg(default_value = "protect")]
    scene: Scene,
}

#[derive(Clone, Copy, ValueEnum)]
enum Scene {
    /// A flood swamps a service, and `limiter protect` names it and stops it
    Protect,
    /// A polite client and a flooder meet a rate limit
    Flood,
    /// One of three services hangs, with and without a circuit breaker
    Avalanche,
}

fn main() -> ExitCode {
    interrupt::main(match Options::parse().scene {
        Scene::Protect => protect::show,
        Scene::Flood => flood::show,
        Scene::Avalanche => avalanche::show,
    })
}
