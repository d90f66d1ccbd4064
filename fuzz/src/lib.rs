//! What must hold for any input. `cargo xtask fuzz` drives these targets with libFuzzer, and `tests/seeded.rs` with
//! seeded mutations.

pub mod capture;
pub mod config;
pub mod control;
pub mod fleet;
pub mod list;
pub mod mutation;
pub mod packet;
pub mod tunnel;

use limiter::types::text::is_disruptive;

pub struct Target {
    pub name: &'static str,
    /// Valid inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Panics if an invariant is broken, and says whether the input was accepted.
    pub check: fn(&[u8]) -> bool,
}

pub const TARGETS: [Target; 7] =
    [packet::TARGET, tunnel::TARGET, fleet::TARGET, config::TARGET, list::TARGET, capture::TARGET, control::TARGET];

/// As the program reads a file.
fn text(input: &[u8]) -> String {
    limiter::files::read_text(input, u32::MAX.into()).unwrap()
}

#[track_caller]
fn assert_one_safe_line(text: &str) {
    assert!(!text.contains(is_disruptive), "{text:?}");
}
