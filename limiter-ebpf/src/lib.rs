//! The packet path of `limiter`.
//!
//! [`verdict::judge`] is one function of a frame and a [`Env`], which supplies the compiled policy, the state and
//! the time. The XDP program and the host both run this source, and the daemon writes the `repr(C)` types declared
//! here.
//!
//! Three rules of the BPF target shape the code. Nothing may panic, so there is no unchecked index or division. Every
//! loop has a bound that the verifier can see. A call costs as much as a whole token bucket, so everything is inlined
//! but the few functions that [`Env`] and [`frame::Frame`] name.
#![no_std]
#![cfg_attr(target_arch = "bpf", feature(asm_experimental_arch, core_intrinsics))]
#![cfg_attr(target_arch = "bpf", expect(internal_features, reason = "BPF has no stable compare-and-swap"))]

pub mod address;
pub mod arena;
pub mod bans;
pub mod bucket;
pub mod bulkhead;
pub mod chain;
pub mod classify;
pub mod clock;
pub mod counters;
pub mod dependency;
pub mod env;
pub mod flat;
pub mod fleet;
pub mod frame;
pub mod gate;
pub mod link_control;
pub mod lists;
pub mod meter;
pub mod packet;
pub mod parse;
pub mod policy;
pub mod quick;
pub mod reset;
pub mod rule;
pub mod sample;
pub mod service;
pub mod settings;
pub mod share;
pub mod shed;
pub mod table;
pub mod trie;
pub mod verdict;
pub mod warmup;
pub mod window;
pub mod word;

pub use env::Env;
