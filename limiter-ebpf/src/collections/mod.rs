//! The hash table that holds each key's state, and the trie that holds ranges of addresses.

pub mod hash;
pub mod set;
pub mod table;
pub mod trie;
