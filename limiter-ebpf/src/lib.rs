//! The packet path of `limiter`. The XDP program and the host both run this source.
//!
//! Start at [`pipeline`]. Each module imports only from those below it:
//!
//! | Module | Holds |
//! |---|---|
//! | [`pipeline`] | The order of the stages. |
//! | [`stages`] | One step of a packet's path each. None imports another. |
//! | [`mod@env`] | Memory, clocks, events and sockets, as traits. |
//! | [`abi`] | The values of the maps, which the daemon writes and reads. |
//! | [`algorithms`] | The limits themselves, given the time and their state. |
//! | [`collections`] | The hash table and the trie. |
//! | [`net`] | Frames, packets and addresses. |
//! | [`base`] | Atomic words, time, and the workarounds for the verifier. |
//!
//! Three rules of the BPF target shape the code. Nothing may panic, so there is no unchecked index or division. Every
//! loop has a bound that the verifier can see. A call costs as much as a whole token bucket, so everything is inlined
//! except the [`env::Subprograms`].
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
