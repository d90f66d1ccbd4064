//! The array of words that holds the classifier and the small tries.
//!
//! It has two banks. Packets read one while the daemon fills the other, and then one store to word 0 turns them all
//! to it. A packet reads that word once, and every index that it finds from there is within the same bank, so no
//! packet sees part of one policy and part of another.

use crate::{
    Env,
    collections::trie::{self, Entry},
    net::{
        address::Address,
        packet::{Packet, Selector},
    },
    stages::classify::Step,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bank {
    /// 0 or 1.
    pub number: u32,
    /// Its first word.
    pub start: u32,
}

impl Bank {
    pub const FIRST: Self = Self { number: 0, start: 1 };
}

/// The tries of a bank. Their roots, by family, follow the steps of the selectors.
#[derive(Clone, Copy, Debug)]
pub enum TrieId {
    /// The allows and blocks that are not in the bulk list.
    Recent,
    /// This host's own addresses, gateways and resolvers.
    Protected,
    /// The classes of address that rules tell apart.
    Sources,
    Destinations,
}

impl TrieId {
    pub const COUNT: usize = 4;

    #[inline(always)]
    pub fn roots(self) -> u32 {
        Selector::COUNT + 2 * self as u32
    }
}

/// The start of the bank that a packet is judged by.
#[derive(Clone, Copy, Debug)]
pub struct Policy(u32);

impl Policy {
    /// The words at the start of every bank.
    pub const HEADER: u32 = Selector::COUNT + 2 * TrieId::COUNT as u32;

    #[inline(always)]
    pub fn current(env: &impl Env) -> Option<Self> {
        env.bank().map(|start| Self(start as u32))
    }

    #[inline(always)]
    pub fn first_step(self, env: &impl Env, packet: &Packet) -> Option<Step> {
        env.policy(self.0.wrapping_add(packet.selector.0)).map(Step)
    }

    /// The value of `address` in one of the tries, or zero.
    #[inline(always)]
    pub fn find(self, env: &impl Env, trie: TrieId, packet: &Packet, address: &Address) -> Option<u32> {
        let depth = env.settings().depths[trie as usize];
        if depth == 0 {
            return Some(0);
        }
        let root = env.policy(self.0.wrapping_add(trie.roots() + packet.family.index() as u32))?;
        trie::find(Entry(root), depth, packet.family, address, |index| env.policy(index))
    }
}
