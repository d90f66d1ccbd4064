//! The fields of a packet that conditions test, and sets of their values.

use std::ops::RangeInclusive;

use indexmap::IndexSet;
use limiter_ebpf::{
    abi::classifier::Field,
    net::{address::Family, packet::FlowState},
};
use rangemap::RangeInclusiveSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::types::addresses::AddressRange;

/// What one lookup goes by. Only the payload has an offset and a mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub field: Field,
    pub offset: u16,
    pub mask: u64,
}

impl From<Field> for Key {
    fn from(field: Field) -> Self {
        Self { field, offset: 0, mask: 0 }
    }
}

/// The values of a key for each family, aligned to the top as a trie has them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Values(pub [RangeInclusiveSet<u128>; 2]);

impl Values {
    pub fn numbers(ranges: impl IntoIterator<Item = RangeInclusive<u32>>) -> Self {
        let aligned = |range: RangeInclusive<u32>| {
            u128::from(*range.start()) << 96..=u128::from(*range.end()) << 96 | u128::MAX >> 32
        };
        Self([ranges.into_iter().map(aligned).collect(), RangeInclusiveSet::new()])
    }

    pub fn states(states: impl IntoIterator<Item = FlowState>) -> Self {
        Self::numbers(states.into_iter().map(|FlowState(number)| number.into()..=number.into()))
    }

    pub fn words(first: u64, last: u64) -> Self {
        let aligned = u128::from(first) << 64..=u128::from(last) << 64 | u128::MAX >> 64;
        Self([RangeInclusiveSet::new(), [aligned].into_iter().collect()])
    }

    pub fn addresses(ranges: &[AddressRange]) -> Self {
        let of = |family| ranges.iter().filter(move |range| range.family == family);
        Self(Family::BOTH.map(|family| of(family).map(|range| range.first.bits()..=range.last.bits()).collect()))
    }

    /// Gives every value that a field can have.
    pub fn all(field: Field) -> Self {
        Self::numbers([0..=match field {
            Field::Source | Field::Destination => return Self([(); 2].map(|()| [0..=u128::MAX].into_iter().collect())),
            Field::Payload => return Self::words(0, u64::MAX),
            Field::Fragment => 1,
            Field::State => FlowState::UNKNOWN.0.into(),
            Field::Ttl | Field::TcpFlags => u8::MAX.into(),
            Field::IcmpType => Field::NO_ICMP_TYPE,
            Field::SourcePort => u16::MAX.into(),
            Field::SourceLists | Field::DestinationLists | Field::Length | Field::PayloadLength => u32::MAX,
        }])
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(RangeInclusiveSet::is_empty)
    }

    fn ranges(&self) -> impl Iterator<Item = (usize, &RangeInclusive<u128>)> {
        self.0.iter().enumerate().flat_map(|(family, ranges)| ranges.iter().map(move |range| (family, range)))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.ranges().any(|(family, range)| other.0[family].overlaps(range))
    }

    pub fn is_within(&self, other: &Self) -> bool {
        let covers = |family: usize, range: &RangeInclusive<u128>| {
            other.0[family].get(range.start()).is_some_and(|wider| wider.end() >= range.end())
        };
        self.ranges().all(|(family, range)| covers(family, range))
    }

    /// Gives it without any of these.
    pub fn without<'a>(mut self, others: impl IntoIterator<Item = &'a Self>) -> Self {
        others.into_iter().flat_map(Self::ranges).for_each(|(family, range)| self.0[family].remove(range.clone()));
        self
    }
}

/// The number of a set of [`Values`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SetId(u32);

/// Keeps each set once, since a rule with no port brings the same sets to every run of selectors.
#[derive(Default)]
pub struct Sets {
    all: IndexSet<Values, FxBuildHasher>,
    differences: FxHashMap<(SetId, Vec<SetId>), SetId>,
}

impl Sets {
    pub fn id(&mut self, values: Values) -> SetId {
        SetId(self.all.insert_full(values).0 as u32)
    }

    pub fn without(&mut self, set: SetId, others: Vec<SetId>) -> SetId {
        let key = (set, others);
        if let Some(&known) = self.differences.get(&key) {
            return known;
        }
        let difference = self.id(self[set].clone().without(key.1.iter().map(|&other| &self[other])));
        *self.differences.entry(key).or_insert(difference)
    }
}

impl std::ops::Index<SetId> for Sets {
    type Output = Values;

    fn index(&self, SetId(index): SetId) -> &Values {
        &self.all[index as usize]
    }
}
