//! The arrays that the program reads by address, with no lookup.
//!
//! A lookup takes 14 instructions even when the verifier inlines it, and the compiler spills registers around it as
//! around any call. So the arrays that every packet reads are maps with one long value, like a program's global data.
//! The object has a placeholder wherever it needs the address or the length of one, which the daemon relocates.

use super::{rule::CompiledRule, specialisation::Specialisation, state::GlobalState};
use crate::{
    algorithms::{fragments::Fragments, tracker::Tracker},
    base::word::CacheLine,
};

/// The kernel adds no more than this to a pointer.
pub const MAX_BYTES: u64 = (1 << 29) - 64;

/// Every placeholder has this in its upper half.
const PLACEHOLDER: u64 = 0x1ee7_f1a7 << 32;
/// The placeholders for some [`super::settings::Settings`], which so cost no load.
pub const TICK: u64 = PLACEHOLDER | 0xffff;
pub const MANUAL_CLOCK: u64 = PLACEHOLDER | 0xfffe;
/// With some features in its lower half, this is the placeholder for whether the policy has any of them.
pub const HAS_FEATURES: u64 = 0x1ee7_fea7 << 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DirectMap {
    pub name: &'static str,
    /// The placeholders for its address, and for the number of its elements.
    pub address: u64,
    pub length: u64,
    pub element_size: usize,
}

impl DirectMap {
    const fn new<T>(name: &'static str, number: u64) -> Self {
        let address = PLACEHOLDER | number << 1;
        Self { name, address, length: address | 1, element_size: size_of::<T>() }
    }
}

pub const POLICY: DirectMap = DirectMap::new::<u64>("POLICY", 0);
pub const RULES: DirectMap = DirectMap::new::<CompiledRule>("RULES", 1);
/// The state is read in lines, in pairs and in words.
pub const STATE: DirectMap = DirectMap::new::<CacheLine>("STATE", 2);
pub const STATE_PAIRS: DirectMap = DirectMap::new::<[u64; 2]>(STATE.name, 3);
pub const STATE_WORDS: DirectMap = DirectMap::new::<u64>(STATE.name, 4);
pub const SHARED: DirectMap = DirectMap::new::<GlobalState>("SHARED", 5);
pub const BAN_FILTER: DirectMap = DirectMap::new::<u64>("BAN_FILTER", 6);
pub const FLOWS: DirectMap = DirectMap::new::<Tracker>("FLOWS", 7);
pub const FRAGMENTS: DirectMap = DirectMap::new::<Fragments>("FRAGMENTS", 8);
/// The state of the policy before. It is the same map, unless a change has needed a new one.
pub const PREVIOUS: DirectMap = DirectMap::new::<CacheLine>("PREVIOUS", 9);
/// This one is never made. See [`super::specialisation`].
pub const SPECIALISATION: DirectMap = DirectMap::new::<Specialisation>("SPECIALISATION", 10);
pub const ALL: [DirectMap; 10] =
    [POLICY, RULES, STATE, STATE_PAIRS, STATE_WORDS, SHARED, BAN_FILTER, FLOWS, FRAGMENTS, PREVIOUS];
