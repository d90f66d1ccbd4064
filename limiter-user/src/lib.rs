//! The user side of `limiter`. Each line imports only from the lines below it, and `cargo xtask test` checks that.
//!
//! | Module | Holds |
//! |---|---|
//! | [`cli`] | A file for each verb. |
//! | [`daemon`] | The event loop, the four phases of a change, and a struct for each component. |
//! | [`linux`] | BPF, netlink and the files of an instance. |
//! | [`sim`] | The packet path on the host. |
//! | [`api`] | Requests, the status and the metrics. |
//! | [`lists`], [`bans`], [`breakers`], [`fleet`], [`protect`] | The logic of one feature each. |
//! | [`compile`] | A policy to the tables that the packet path reads. |
//! | [`specialise`] | The packet path's code to a program for one policy. |
//! | [`state`] | The layout of the state that is shared with the program. |
//! | [`config`] | Text to a validated policy. |
//! | [`files`] | Reading and replacing files, and the journal. |
//! | [`types`] | Ranges, rates, errors, and text for people. |

pub mod api;
pub mod bans;
pub mod breakers;
pub mod cli;
pub mod compile;
pub mod config;
pub mod daemon;
pub mod files;
pub mod fleet;
pub mod linux;
pub mod lists;
pub mod protect;
pub mod sim;
pub mod specialise;
pub mod state;
#[cfg(test)]
mod testing;
pub mod types;
