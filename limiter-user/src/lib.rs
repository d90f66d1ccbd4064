//! The user side of `limiter`.
//!
//! [`config`] turns text into a validated policy, and [`compile`] turns that into the tables that the packet path
//! reads. [`kernel`] loads them into XDP, and [`simulator`] runs them on the host. [`guard`] decides on bans, [`store`]
//! keeps them, [`fleet`] shares them and the limits with other hosts, [`daemon`]
//! wires all that together, and [`cli`] talks to it.

pub mod cli;
pub mod compile;
pub mod config;
pub mod daemon;
pub mod files;
pub mod fleet;
pub mod guard;
pub mod heavy;
pub mod host;
pub mod input;
pub mod instance;
pub mod kernel;
pub mod metrics;
pub mod protocol;
pub mod replay;
pub mod simulator;
pub mod status;
pub mod store;
pub mod text;
pub mod totals;
pub mod why;
