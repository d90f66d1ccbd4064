//! The allowlist, the blocklist and named lists: their files and feeds, their entries, and the addresses that they
//! spare.

pub mod configured;
pub mod entries;
pub mod feed;
pub mod file;
pub mod named;
pub mod protected;
pub mod stored;
