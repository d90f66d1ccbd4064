//! What every other layer uses: atomic words, time, and the workarounds for the verifier.

pub mod time;
pub mod verifier;
pub mod word;
