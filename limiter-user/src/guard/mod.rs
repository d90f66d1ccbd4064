//! What the daemon decides about sources. These are state machines: they are told the time, and touch no map, file
//! or socket.

pub mod bans;
pub mod entries;
pub mod sources;
