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

pub mod abi;
pub mod algorithms;
pub mod base;
pub mod collections;
pub mod env;
pub mod net;
pub mod pipeline;
pub mod stages;

pub use env::Env;
