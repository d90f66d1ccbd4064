//! Who is banned, for how long, and who is on probation.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    sync::Arc,
    time::Duration,
};

use limiter_ebpf::{abi::bans::MAX_BANS, base::time::Nanos};

use crate::{config::BanTerms, types::addresses::AddressRange};

/// The most sources that are remembered once their bans have ended.
const MAX_ON_PROBATION: usize = MAX_BANS as usize;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BanRecord {
    pub rule: Arc<str>,
    pub length: Duration,
    pub until: Nanos,
    /// The time at which a repeat no longer doubles the ban.
    pub forgotten: Nanos,
    /// Anyone could have sent the packets that earned it, so it spares what the address can prove.
    pub is_spoofable: bool,
}

impl BanRecord {
    /// Says for people which kind it is.
    pub fn kind(&self) -> &'static str {
        if self.is_spoofable { "for spoofable packets" } else { "for proven connections" }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BanOutcome {
    /// If the table was full, the ban on this other range has ended to make room.
    Banned(BanRecord, Option<AddressRange>),
    /// The report was on its way when the ban began.
    AlreadyBanned,
}

#[derive(Debug, Default)]
pub struct Bans {
    records: BTreeMap<AddressRange, BanRecord>,
    /// Each record is in one of these, under the time at which it leaves it. Spoofable bans are apart, and second.
    active: [BTreeSet<(Nanos, AddressRange)>; 2],
    on_probation: BTreeSet<(Nanos, AddressRange)>,
    /// The number of bans in force with each prefix length, by kind of source.
    lengths: [BTreeMap<u8, usize>; 3],
}

impl Bans {
    /// A repeat doubles the last ban. Each spell of good behaviour, twice as long as that ban or as `within`, halves
    /// it again. A spoofable ban gives way to one for proven connections.
    pub fn ban(
        &mut self,
        range: AddressRange,
        rule: &Arc<str>,
        terms: &BanTerms,
        is_spoofable: bool,
        now: Nanos,
    ) -> BanOutcome {
        let spell = |length: Duration| 2 * length.max(terms.within);
        let length = match self.records.get(&range) {
            Some(last) if last.until > now && last.is_spoofable && !is_spoofable => last.length.max(terms.first),
            Some(last) if last.until > now => return BanOutcome::AlreadyBanned,
            Some(last) => {
                let spells = now.since(last.until).div_duration_f64(spell(last.length)) as i32;
                (2 * last.length).mul_f64(0.5f64.powi(spells)).clamp(terms.first, terms.max)
            }
            None => terms.first,
        };
        self.unban(&range);
        let displaced = (self.active() >= MAX_BANS as usize).then(|| self.end_weakest(now)).flatten();
        let until = now.after(length);
        let spells = 1 + length.div_duration_f64(terms.first).log2().ceil() as u32;
        let record = BanRecord {
            rule: rule.clone(),
            length,
            until,
            forgotten: until.after(spell(length) * spells),
            is_spoofable,
        };
        self.restore(range, record.clone());
        BanOutcome::Banned(record, displaced)
    }

    /// Ends the spoofable ban that would end first, or else the other that would. Its source goes on probation, so one
    /// that is still flooding earns a longer ban and outlasts those that are not.
    fn end_weakest(&mut self, now: Nanos) -> Option<AddressRange> {
        let &(until, range) = self.active.iter().rev().find_map(BTreeSet::first)?;
        self.stop_serving(until, range);
        let record = self.records.get_mut(&range)?;
        record.until = until.min(now);
        self.on_probation.insert((record.forgotten, range));
        Some(range)
    }

    /// Takes a record as it was stored. It counts as serving until the next [`Self::release`].
    pub fn restore(&mut self, range: AddressRange, record: BanRecord) {
        self.unban(&range);
        self.active[usize::from(record.is_spoofable)].insert((record.until, range));
        self.records.insert(range, record);
        *self.lengths[range.source_kind().index()].entry(range.length().unwrap_or(0)).or_default() += 1;
    }

    /// Ends a ban, and wipes its record.
    pub fn unban(&mut self, range: &AddressRange) {
        if let Some(record) = self.records.remove(range) {
            self.on_probation.remove(&(record.forgotten, *range));
            self.stop_serving(record.until, *range);
        }
    }

    fn stop_serving(&mut self, until: Nanos, range: AddressRange) {
        if self.active.iter_mut().any(|active| active.remove(&(until, range))) {
            let lengths = &mut self.lengths[range.source_kind().index()];
            lengths.entry(range.length().unwrap_or(0)).and_modify(|count| *count -= 1);
            lengths.retain(|_, count| *count > 0);
        }
    }

    /// Puts one source whose ban has run out on probation, and names it.
    pub fn release(&mut self, now: Nanos) -> Option<AddressRange> {
        while let Some(&(forgotten, range)) = self.on_probation.first()
            && (forgotten <= now || self.on_probation.len() > MAX_ON_PROBATION)
        {
            self.unban(&range);
        }
        let &(until, range) =
            self.active.iter().filter_map(BTreeSet::first).min().filter(|(until, _)| *until <= now)?;
        self.stop_serving(until, range);
        self.on_probation.insert((self.records[&range].forgotten, range));
        Some(range)
    }

    pub fn get(&self, range: &AddressRange) -> Option<&BanRecord> {
        self.records.get(range)
    }

    pub fn active(&self) -> usize {
        self.active.iter().map(BTreeSet::len).sum()
    }

    pub fn lengths(&self) -> [BTreeSet<u8>; 3] {
        self.lengths.each_ref().map(|lengths| lengths.keys().copied().collect())
    }

    /// Gives the bans in force, and the expired ones that a repeat would double.
    pub fn records(&self) -> impl Iterator<Item = (AddressRange, &BanRecord)> {
        self.records.iter().map(|(&range, record)| (range, record))
    }

    /// Gives those that come after a range.
    pub fn records_after(&self, range: Option<AddressRange>) -> impl Iterator<Item = (AddressRange, &BanRecord)> {
        let start = range.map_or(Bound::Unbounded, Bound::Excluded);
        self.records.range((start, Bound::Unbounded)).map(|(&range, record)| (range, record))
    }

    /// Gives the records that share an address with `range`.
    pub fn overlapping(&self, range: AddressRange) -> Vec<(AddressRange, &BanRecord)> {
        let start = AddressRange { last: range.first, ..range };
        let inside = self.records.range(start..).take_while(|(other, _)| other.overlaps(&range));
        let around = (0..=128).map(|length| AddressRange::prefix(range.family, range.first, length));
        let around =
            around.filter(|other| other.first < range.first).filter_map(|other| self.records.get_key_value(&other));
        around.chain(inside).map(|(&range, record)| (range, record)).collect()
    }
}

#[cfg(test)]
mod tests;
