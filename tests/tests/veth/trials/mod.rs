//! Long trials under real traffic. Each has a quick size, which a variable raises, and `LIMITER_SEED` varies them all.

pub mod footprint;
mod kills;
mod load;
mod policy;
mod reloads;
mod soak;

use std::env;

use anyhow::{Context, Result};
use fastrand::Rng;

fn parameter(variable: &str, quick: u64) -> Result<u64> {
    env::var(variable).map_or(Ok(quick), |text| text.parse().with_context(|| format!("{variable} takes a number")))
}

fn random() -> Result<Rng> {
    let seed = parameter("LIMITER_SEED", 1)?;
    println!("LIMITER_SEED={seed}");
    Ok(Rng::with_seed(seed))
}
