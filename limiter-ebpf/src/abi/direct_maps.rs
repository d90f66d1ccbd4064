//! Arrays that the program reads by address, with no lookup.
//!
//! A lookup takes 14 instructions even when the verifier inlines it, and the compiler spills registers around it as
//! around any call. So the arrays that every packet reads are maps with one long value, like a program's global data.
//! The object holds a mark wherever it needs the address or the size of one, and the daemon fills those in.

/// The kernel adds no more than this to a pointer.
pub const MAX_BYTES: u64 = (1 << 29) - 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flat {
    pub name: &'static str,
    /// What the object has for its address, and for the number of its elements.
    pub address_mark: u64,
    pub length_mark: u64,
    pub element_size: usize,
}

impl Flat {
    const fn new<T>(name: &'static str, number: u64) -> Self {
        let address_mark = 0x1ee7_f1a7 << 32 | number << 1;
        Self { name, address_mark, length_mark: address_mark | 1, element_size: size_of::<T>() }
    }
}

pub const POLICY: Flat = Flat::new::<u64>("POLICY", 0);
pub const RULES: Flat = Flat::new::<crate::stages::limits::limit::Rule>("RULES", 1);
pub const ARENA: Flat = Flat::new::<crate::base::word::CacheLine>("ARENA", 2);
pub const ARENA_WORDS: Flat = Flat::new::<u64>("ARENA", 3);
pub const ARENA_PAIRS: Flat = Flat::new::<[u64; 2]>("ARENA", 6);
pub const SHARED: Flat = Flat::new::<crate::env::Shared>("SHARED", 4);
pub const BAN_FILTER: Flat = Flat::new::<u64>("BAN_FILTER", 5);
pub const ALL: [Flat; 7] = [POLICY, RULES, ARENA, ARENA_WORDS, ARENA_PAIRS, SHARED, BAN_FILTER];
