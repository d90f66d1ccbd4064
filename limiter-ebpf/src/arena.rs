//! The memory that holds every rule's state.

use crate::{
    table::{Gauge, Spot, Table},
    word::{Line, Word},
};

/// An index out of range gives `None`.
pub trait Arena: Sized {
    fn line(&self, index: u32) -> Option<&Line>;

    #[inline(always)]
    fn word(&self, index: u32) -> Option<&Word> {
        Some(&self.line(index / Line::WORDS)?.0[(index % Line::WORDS) as usize])
    }

    /// Two words, counted in twos.
    #[inline(always)]
    fn pair(&self, index: u32) -> Option<&[Word; 2]> {
        self.line(index / (Line::WORDS / 2))?.0.as_chunks().0.get((index % (Line::WORDS / 2)) as usize)
    }

    /// The XDP program makes this a function of its own, so that the paths around it stay in registers.
    #[inline(always)]
    fn claim(&self, table: &Table, key: u64, gauge: &Gauge) -> Spot {
        table.claim(self, key, gauge).map_or(Spot::VOID, |slot| slot.spot())
    }
}

impl Arena for &[Line] {
    fn line(&self, index: u32) -> Option<&Line> {
        self.get(index as usize)
    }
}
