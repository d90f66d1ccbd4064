//! The daemon's side of the state that it shares with the program. Only this module knows where each rule's state lies,
//! and it reads that through the types of [`limiter_ebpf::abi::state`].

pub mod account;
pub mod connections;
pub mod growth;
pub mod layout;
pub mod migrate;
pub mod sizes;
mod sweep;
pub mod totals;
pub mod units;
