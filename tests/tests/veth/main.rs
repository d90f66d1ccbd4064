//! The real binary, across a veth between two network namespaces. These tests need root.
//!
//! Most rules here allow 10 a day, so that nothing refills during a test and counts are exact on a
//! machine of any speed.

mod atomic;
mod avalanche;
mod bans;
mod blocks;
mod bulkheads;
mod calls;
mod capture;
mod changes;
mod checks;
mod clients;
mod clocks;
mod control;
mod degradation;
mod dependencies;
mod devices;
mod disks;
mod doctor;
mod errors;
mod escapes;
mod events;
mod fail2ban;
mod feeds;
mod files;
mod fleet;
mod foreign;
mod harness;
mod hooks;
mod interfaces;
mod lab;
mod largest;
mod lifecycle;
mod limits;
mod lists;
mod lockouts;
mod metrics;
mod oversized;
mod package;
mod packets;
mod privilege;
mod rejects;
mod replay;
mod requests;
mod saving;
mod services;
mod smoke;
mod stacked;
mod store;
mod top;
mod totals;
mod trials;
mod versions;
mod why;
