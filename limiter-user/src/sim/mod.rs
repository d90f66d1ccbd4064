//! The packet path on the host, for `replay`, `why` and the tests.

pub mod example;
pub mod heavy;
pub mod replay;
pub mod simulator;
pub mod why;
