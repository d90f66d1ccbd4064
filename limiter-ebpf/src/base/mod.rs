//! Words and time.

pub mod time;
pub mod word;
