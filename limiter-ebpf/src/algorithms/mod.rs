//! The limits themselves. Each is given the time and its state, and knows nothing of rules or maps.

pub mod bulkhead;
pub mod fair_share;
pub mod fragments;
pub mod gcra;
pub mod sampling;
pub mod share;
pub mod source_stats;
pub mod tracker;
pub mod warmup;
pub mod window;
