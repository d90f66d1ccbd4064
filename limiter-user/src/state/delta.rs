//! Debts that a new table does not know of yet.
//!
//! The old policy goes on admitting until the switch. Each key's debt is compared with what was copied, and what it
//! has gained is added to its debt in the new table, which packets may be using by then. Where the limit has changed
//! nothing can be copied, and so all of each debt arrives this way, in the new limit's units.

use limiter_ebpf::{
    abi::rule::Meter,
    base::{time::Moment, word::CacheLine},
    collections::set::{FLAGS, REFUSED},
};

use super::units::Timed;

/// A slot's key and state.
pub(super) type Pair = [u64; 2];

/// The copied tables of one change.
#[derive(Debug, Default)]
pub struct MigrationDelta(pub(super) Vec<Copied>);

#[derive(Debug)]
pub(super) struct Copied {
    pub old: Timed,
    /// The old table's slots, as far as the new one knows of them.
    pub known: Vec<Pair>,
    pub new: Timed,
}

impl MigrationDelta {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Charges the tables in `to` with what those in `from` have admitted since the copy, or since the last call.
    pub fn reconcile(&mut self, from: &[CacheLine], to: &[CacheLine], now: impl Fn() -> Moment) {
        for Copied { old, known, new } in &mut self.0 {
            for (slot, known) in old.meter.table.slots(from).zip(known) {
                let present = [slot.key.get(), slot.state.get()];
                if present != *known {
                    charge([old, new], to, std::mem::replace(known, present), present, now());
                }
            }
        }
    }
}

fn charge(
    [old, new]: [&Timed; 2],
    memory: &[CacheLine],
    [old_key, before]: Pair,
    [key, after]: Pair,
    now: Moment,
) -> Option<()> {
    let owed = |state| old.score(now).rank(0, state);
    let known = if before != 0 && (old_key ^ key) & !FLAGS == 0 { owed(before) } else { 0 };
    let gained = u128::from(owed(after).checked_sub(known).filter(|&gained| gained != 0)?);
    let Meter { table, bucket, window } = &new.meter;
    let most = match (new.meter.is_window(), old.reads_like(new)) {
        (true, _) => window.limit,
        // A bucket may owe more than it holds, and so pays back what a source had twice. Past its horizon, though, a
        // debt would read as none.
        (false, true) => bucket.capacity.midpoint(bucket.horizon),
        (false, false) => bucket.capacity,
    };
    let gained = (gained * u128::from(new.unit())).div_ceil(old.unit().into()).min(most.into()) as u64;

    let score = new.score(now);
    let slot = table.lookup_or_insert(memory, key & !FLAGS, score.now)?;
    let present = slot.state.get();
    let start = match (new.meter.is_window(), old.reads_like(new)) {
        (true, true) => after & window.step.wrapping_neg(),
        (true, false) => score.now.wrapping_add(window.lead()),
        (false, _) => score.now,
    };
    if score.rank(0, present) != 0 || !slot.state.compare_exchange(present, start.wrapping_add(gained)) {
        slot.state.add(gained.min(most.saturating_sub(score.rank(0, slot.state.get()))));
    }
    if key & REFUSED != 0 {
        slot.note_refusal();
    }
    Some(())
}
