//! The hash table that holds each key's state, the sets that hold flows, and the trie that holds ranges of addresses.

pub mod expiring;
pub mod hash;
pub mod set;
pub mod table;
pub mod trie;
