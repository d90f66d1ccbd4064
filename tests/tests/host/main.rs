//! The first tier: the packet path built for the host, and what drives it. None of it needs root.

mod adversary;
#[path = "../cases/mod.rs"]
mod cases;
mod delay;
mod engine;
mod fleet;
mod migration;
mod mutations;
mod parser;
mod protect;
mod replay;
mod search;
mod sweep;

use engine::Engine;

/// How many sources a flood spoofs, and how many policies meet the model.
const SPOOFED: u32 = 1_000_000;
const SEEDS: u64 = 400;

/// The largest cases are cut down by this factor.
fn shrunk() -> u32 {
    1
}
