//! Cases that both the host build and the loaded program must pass. The clock is set, so nothing sleeps.
//!
//! The `host` and `kernel` test binaries each include this module, and supply the `Engine` under it.

mod buckets;
mod challenges;
mod changes;
mod conditions;
mod drops;
mod errors;
mod fairness;
mod flows;
mod fragments;
#[path = "../../../limiter-user/src/testing.rs"]
mod inputs;
mod keys;
mod lists;
mod matching;
mod model;
mod named;
mod pressure;
pub mod random;
mod resets;
pub mod rig;
mod shapes;
mod shedding;
mod tables;
mod tunnels;
mod warmup;
mod windows;
