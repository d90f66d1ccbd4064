//! The memory that holds every rule's state.

use super::table::{EvictionScore, SlotHandle, Table};
use crate::base::word::{CacheLine, Word};

/// An index out of range gives `None`.
pub trait Arena: Sized {
    fn line(&self, index: u32) -> Option<&CacheLine>;

    #[inline(always)]
    fn word(&self, index: u32) -> Option<&Word> {
        Some(&self.line(index / CacheLine::WORDS)?.0[(index % CacheLine::WORDS) as usize])
    }

    /// Two words, counted in twos.
    #[inline(always)]
    fn pair(&self, index: u32) -> Option<&[Word; 2]> {
        self.line(index / (CacheLine::WORDS / 2))?.0.as_chunks().0.get((index % (CacheLine::WORDS / 2)) as usize)
    }

    /// The XDP program makes this a function of its own, so that the paths around it stay in registers.
    #[inline(always)]
    fn insert_or_evict(&self, table: &Table, key: u64, score: &EvictionScore) -> SlotHandle {
        table.insert_or_evict(self, key, score).map_or(SlotHandle::VOID, |slot| slot.handle())
    }
}

impl Arena for &[CacheLine] {
    fn line(&self, index: u32) -> Option<&CacheLine> {
        self.get(index as usize)
    }
}
