//! Tables and tries.

pub mod arena;
pub mod quick;
pub mod table;
pub mod trie;
