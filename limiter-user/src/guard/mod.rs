//! What the daemon decides about sources, services and load. These are state machines: they are told the time, and touch no map, file
//! or socket.

pub mod bans;
pub mod breaker;
pub mod degrade;
pub mod entries;
pub mod sources;
