//! What the daemon is asked and what it answers: requests, the status and the metrics.

pub mod metrics;
pub mod protocol;
pub mod status;
pub mod why;
