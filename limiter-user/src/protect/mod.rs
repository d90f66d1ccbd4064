//! Finds attacks in sampled traffic, and works out the rules that stop them. It is a pure function of samples, time and
//! a few facts about the host, so the daemon and `replay` run the same code.
//!
//! Each sample falls into one [`Group`](group::Group). Four times a second the [`Finder`] compares each group with its
//! [`baseline`]. For one that stays above it, [`diagnosis`] decides whether it is an attack, [`search`] looks for the
//! narrowest [`Signature`], and [`response`] makes a rule of that. An [`Attack`] counts what its signature matches, and ends when that has stopped for a while.

mod attack;
mod baseline;
mod diagnosis;
mod finder;
mod group;
mod host;
mod observation;
mod report;
mod response;
mod search;
mod signature;
mod window;

pub use self::{
    attack::{Attack, Purpose},
    finder::{Change, Finder, REMEMBERED, TICK},
    host::Host,
    observation::{BUDGET_BITS, HEADERS, Observation},
    report::AttackReport,
    response::RuleKeys,
    signature::Signature,
};
