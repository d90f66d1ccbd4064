//! The allowlist and the blocklist: their files, their entries, and the addresses that they spare.

pub mod configured;
pub mod entries;
pub mod file;
pub mod protected;
pub mod stored;
