//! The part of a policy that is read-only data of the program.
//!
//! The verifier knows these values, so it removes the code of every feature that is off and follows no loop further
//! than the policy needs. A policy with other settings needs a new program.

use bytemuck::{Pod, Zeroable};

use super::policy::TrieId;
use crate::{collections::trie::Trie, stages::bans::BanIndex};

/// The most interfaces that one instance attaches to.
pub const MAX_INTERFACES: usize = 64;

#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Flag(u32);

impl Flag {
    #[inline(always)]
    pub fn on(self) -> bool {
        self.0 != 0
    }
}

impl From<bool> for Flag {
    fn from(on: bool) -> Self {
        Self(on.into())
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Settings {
    /// Nanoseconds in a tick of the coarse clock.
    pub tick: u64,

    /// The large list of allows and blocks, which has an array of its own.
    pub bulk_list: Trie,
    /// For each of the [`TrieId`] tries, at least its depth. Zero leaves it out.
    pub depths: [u32; TrieId::COUNT],
    pub bans: BanIndex,

    /// The most rules that one packet matches.
    pub depth: u32,
    /// The most services that one packet matches.
    pub services: u32,
    /// The most cells in a sliding window.
    pub cells: u32,

    /// Some packet meets more than one plain token bucket.
    pub chains: Flag,
    pub fine_clock: Flag,
    pub wide_keys: Flag,
    pub windows: Flag,
    pub shedding: Flag,
    pub fairness: Flag,
    pub leases: Flag,
    pub warmup: Flag,
    pub fleet: Flag,
    pub resets: Flag,
    pub strikes: Flag,
    pub bulkheads: Flag,
    /// Someone runs `top` or `capture`.
    pub sampling: Flag,
    /// Some dropped frames are described in the log.
    pub diagnostics: Flag,
    /// Both clocks read [`crate::env::Shared::time`], for tests of the loaded program.
    pub manual_clock: Flag,

    /// A packet meets one plain rule at most and nothing else, so a copy of its path that was compiled for that can run.
    pub lean: Flag,

    /// How many of `bare_interfaces` are filled.
    pub bare_count: u32,
    /// The indexes of the interfaces whose frames start at the IP header.
    pub bare_interfaces: [u32; MAX_INTERFACES],
}

impl Settings {
    /// What the lean copy of the path takes the settings to be.
    pub const LEAN: Self = {
        // SAFETY: `Settings` is plain data.
        unsafe { core::mem::zeroed() }
    };

    /// Whether that copy does all that these ask for. `plain_extras` says that a plain rule has a wide key or the
    /// fine clock.
    pub fn is_lean(&self, plain_extras: bool) -> bool {
        let screens = self.bulk_list.depth != 0 || self.depths != [0; TrieId::COUNT] || !self.bans.is_empty();
        let flags = [self.chains, self.resets, self.strikes, self.sampling, self.diagnostics];
        !screens && !plain_extras && self.services == 0 && !flags.into_iter().any(Flag::on)
    }
}
