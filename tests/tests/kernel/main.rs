//! The second tier: the loaded program, under test runs. It needs root, and no network.

mod agreement;
mod buffers;
#[path = "../cases/mod.rs"]
mod cases;
mod concurrency;
mod counters;
mod engine;
mod specialised;

use engine::Engine;

/// Fewer than on the host, since these tests also run under emulation.
const SPOOFED: u32 = 20_000;
const SEEDS: u64 = 12;

/// The largest cases are cut down by this factor, unless `LIMITER_FULL_SIZE` is set.
fn shrunk() -> u32 {
    if std::env::var_os("LIMITER_FULL_SIZE").is_some() { 1 } else { 25 }
}
