//! The first tier: the packet path built for the host, and the daemon's logic. None of it needs root.

mod bans;
mod breakers;
mod bulkheads;
#[path = "../cases/mod.rs"]
mod cases;
mod config;
mod degrade;
mod delta;
mod edits;
mod engine;
mod fleet;
mod list_shapes;
mod lists;
mod parser;
mod replay;
mod sampling;
mod store;
mod sweep;

use engine::Engine;

/// How many sources a flood spoofs, and how many policies meet the model.
const SPOOFED: u32 = 1_000_000;
const SEEDS: u64 = 400;
