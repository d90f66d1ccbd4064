//! The part of a policy that is read-only data of the program.
//!
//! The verifier knows these values, so it removes the code of every feature that is off and follows no loop further
//! than the policy needs. A policy with other settings needs a new program.

use bytemuck::{Pod, Zeroable};

use super::{bans::BanIndex, features::Features, policy::TrieId};
use crate::{collections::trie::Trie, net::tunnel::Peers};

/// The most interfaces that one instance attaches to.
pub const MAX_INTERFACES: usize = 64;

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Settings {
    /// The length of a tick of the coarse clock, in nanoseconds.
    pub tick: u64,

    /// The large list of allows, blocks and named lists, which has an array of its own.
    pub bulk_list: Trie,
    /// Each of the [`TrieId`] tries is no deeper than this. Zero leaves it out.
    pub depths: [u32; TrieId::COUNT],
    pub bans: BanIndex,

    pub features: Features,
    /// The most rules that one packet matches.
    pub most_rules: u32,
    /// The most switches on a packet's way, the most lookups in a group, and the most depth of a lookup's trie.
    pub most_switches: u32,
    pub most_group_lookups: u32,
    pub lookup_depth: u64,
    /// The most services that one packet matches.
    pub most_services: u32,
    /// The most cells in a sliding window.
    pub longest_ring: u32,

    /// If this is nonzero, both clocks read [`super::state::GlobalState::time`]. It is for tests of the loaded program.
    pub manual_clock: u64,

    /// The interfaces whose frames start at the IP header.
    pub bare_interfaces: Interfaces,

    /// The interfaces whose packets are all judged at the traffic-control hook, and those on which XDP leaves to it the
    /// packets that may be delayed.
    pub tc_interfaces: Interfaces,
    pub delaying_interfaces: Interfaces,
    pub tunnel_peers: Peers,
}

/// Some interfaces, by index.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Interfaces {
    count: u64,
    indexes: [u32; MAX_INTERFACES],
}

impl Interfaces {
    pub fn new(indexes: &[u32]) -> Self {
        let mut all = Self { count: indexes.len().min(MAX_INTERFACES) as u64, ..Self::zeroed() };
        all.indexes.iter_mut().zip(indexes).for_each(|(to, &index)| *to = index);
        all
    }

    #[inline(always)]
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.indexes.iter().copied().take(self.count as usize)
    }

    #[inline(always)]
    pub fn contains(&self, index: u32) -> bool {
        self.iter().any(|own| own == index)
    }
}

impl Settings {
    // SAFETY: `Settings` is plain data.
    pub const EMPTY: Self = unsafe { core::mem::zeroed() };

    /// Gives the interfaces on which the pipeline runs at the traffic-control hook.
    pub fn hooked(&self) -> impl Iterator<Item = u32> {
        self.tc_interfaces.iter().chain(self.delaying_interfaces.iter())
    }
}
