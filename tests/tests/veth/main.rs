//! The real binary, across a veth between two network namespaces. These tests need root.
//!
//! Most rules here allow 10 a day, so that nothing refills during a test and counts are exact on a
//! machine of any speed.

mod atomic;
mod changes;
mod clients;
mod devices;
mod errors;
mod files;
mod foreign;
mod harness;
mod lab;
mod lifecycle;
mod limits;
mod packets;
mod privilege;
mod smoke;
