//! The algorithms.

pub mod bulkhead;
pub mod fair_share;
pub mod gcra;
pub mod meter;
pub mod share;
pub mod warmup;
pub mod window;
