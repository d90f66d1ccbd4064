//! Circuit breakers and degradation, as state machines that are told the time.

pub mod breaker;
pub mod degrade;
