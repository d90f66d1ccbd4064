//! What every other layer uses: atomic words, time, hints, and the workarounds for the verifier.

pub mod hints;
pub mod time;
pub mod verifier;
pub mod word;
