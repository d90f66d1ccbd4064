//! The real binary at work, between namespaces.

mod avalanche;
mod flood;

use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use limiter_tests::interrupt;

/// Shows the limiter at work, between network namespaces
#[derive(Parser)]
#[command(bin_name = "cargo xtask demo")]
struct Options {
    #[arg(default_value = "flood")]
    scene: Scene,
}

#[derive(Clone, Copy, ValueEnum)]
enum Scene {
    /// A polite client and a flooder meet a rate limit
    Flood,
    /// One of three services hangs, with and without a circuit breaker
    Avalanche,
}

fn main() -> ExitCode {
    interrupt::main(match Options::parse().scene {
        Scene::Flood => flood::show,
        Scene::Avalanche => avalanche::show,
    })
}
