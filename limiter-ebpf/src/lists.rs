//! Allows and blocks.

use crate::{Machine, packet::Packet, trie::Trie};

/// What the lists say of an address: a trie's value, with a bit for each kind of entry that holds for ever. Above the
/// bits is the word, if any, at which a deadline on the coarse clock follows for each kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Listing(pub u32);

impl Listing {
    pub const KINDS: u32 = 3;
    pub const ALLOW: u32 = 0;
    /// A block that spares the protected addresses.
    pub const BLOCK: u32 = 1;
    pub const FORCED_BLOCK: u32 = 2;

    #[inline(always)]
    pub fn of(machine: &impl Machine, packet: &Packet) -> Self {
        let settings = machine.settings();
        let bulk = Self::find(machine, &settings.bulk_list, packet, |index| machine.list(index));
        Self(bulk | Self::find(machine, &settings.recent_list, packet, |index| machine.policy(index)))
    }

    #[inline(always)]
    fn find(machine: &impl Machine, trie: &Trie, packet: &Packet, word: impl Fn(u32) -> u64) -> u32 {
        if trie.is_empty() {
            return 0;
        }
        let mut value = trie.find(packet.family, packet.source, &word);
        let deadlines = value >> Self::KINDS;
        if deadlines != 0 {
            let now = machine.coarse_now().0;
            for kind in 0..Self::KINDS {
                value |= crate::word::below(now, word(deadlines + kind)) as u32 & 1 << kind;
            }
        }
        value
    }

    #[inline(always)]
    pub fn has(self, kind: u32) -> bool {
        self.0 & 1 << kind != 0
    }
}

/// Whether the source is this host, or one of its gateways or resolvers.
#[inline(always)]
pub fn is_protected(machine: &impl Machine, packet: &Packet) -> bool {
    let trie = &machine.settings().protected;
    !trie.is_empty() && trie.find(packet.family, packet.source, |index| machine.policy(index)) != 0
}
