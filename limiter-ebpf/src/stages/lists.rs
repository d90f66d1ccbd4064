//! Allows and blocks.

use crate::{
    Env,
    abi::policy::{Policy, TrieId},
    base::word::below,
    net::packet::Packet,
};

/// What the lists say of an address: a trie's value, with a bit for each kind of entry that holds for ever. Above the
/// bits is the word, if any, at which a deadline on the coarse clock follows for each kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Listing(pub u32);

impl Listing {
    pub const KINDS: u32 = 4;
    pub const ALLOW: u32 = 0;
    /// A block that spares the protected addresses.
    pub const BLOCK: u32 = 1;
    pub const FORCED_BLOCK: u32 = 2;
    /// A block from a list file, which spares [`crate::stages::exemptions`] and "packet too big" too.
    pub const FILE_BLOCK: u32 = 3;

    #[inline(always)]
    pub fn of(env: &impl Env, policy: Policy, packet: &Packet) -> Option<Self> {
        let recent = policy.find(env, TrieId::Recent, packet, &packet.source)?;
        let mut kinds = Self::in_force(env, recent, |index| env.policy(index))?;
        let bulk = &env.settings().bulk_list;
        if bulk.depth != 0 {
            let word = |index| env.list(index);
            kinds |= Self::in_force(env, bulk.find(packet.family, &packet.source, word)?, word)?;
        }
        Some(Self(kinds))
    }

    #[inline(always)]
    fn in_force(env: &impl Env, mut value: u32, word: impl Fn(u32) -> Option<u64>) -> Option<u32> {
        let deadlines = value >> Self::KINDS;
        if deadlines != 0 {
            let now = env.coarse_now().0;
            for kind in 0..Self::KINDS {
                value |= below(now, word(deadlines + kind)?) as u32 & 1 << kind;
            }
        }
        Some(value)
    }

    #[inline(always)]
    pub fn has(self, kind: u32) -> bool {
        self.0 & 1 << kind != 0
    }
}
