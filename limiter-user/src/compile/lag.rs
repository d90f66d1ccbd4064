//! What packets do to a table after it has been copied.
//!
//! The old policy goes on admitting until the switch. Each key's debt is compared with what was copied, and what it
//! has gained is added to its debt in the new table, which packets may be using by then.

use limiter_ebpf::{
    clock::{Clock, Moment, Nanos},
    meter::Meter,
    table::{FLAGS, Gauge, Table},
    word::{Line, Word},
};

/// A slot's key and state.
pub(super) type Pair = [u64; 2];

/// The copied tables of one change.
#[derive(Debug, Default)]
pub struct Lag(pub(super) Vec<Copied>);

#[derive(Debug)]
pub(super) struct Copied {
    pub old: Table,
    /// The old table's slots, as far as the new one knows of them.
    pub known: Vec<Pair>,
    pub new: Meter,
    pub clock: Clock,
}

pub(super) fn slots<'a>(table: &Table, arena: &'a [Line]) -> impl Iterator<Item = &'a [Word; 2]> + use<'a> {
    arena[table.first as usize..][..table.sets as usize].iter().flat_map(|line| line.0.as_chunks().0)
}

pub(super) fn gauge(meter: &Meter, now: Nanos) -> Gauge {
    if meter.window.cell == 0 { meter.bucket.gauge(now) } else { meter.window.gauge(now) }
}

impl Lag {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Charges the tables in `to` with what those in `from` have admitted since the copy, or since the last call.
    pub fn make_up(&mut self, from: &[Line], to: &[Line], now: impl Fn() -> Moment) {
        for Copied { old, known, new, clock } in &mut self.0 {
            for (slot, known) in slots(old, from).zip(known) {
                let present = slot.each_ref().map(Word::get);
                if present != *known {
                    charge(new, to, std::mem::replace(known, present), present, now().on(*clock));
                }
            }
        }
    }
}

fn charge(meter: &Meter, arena: &[Line], [old_key, before]: Pair, [key, after]: Pair, now: Nanos) -> Option<()> {
    let gauge = gauge(meter, now);
    let owed = |state| gauge.rank(0, state);
    let gained = owed(after).saturating_sub(if (old_key ^ key) & !FLAGS == 0 { owed(before) } else { 0 });
    if gained == 0 {
        return None;
    }
    let Meter { table, bucket, window } = meter;
    let state = table.find(&arena, key & !FLAGS, || gauge)?.state;
    let present = state.get();
    // The bit above a window's count says that the slot's ring is its own, which is not so of a free slot.
    let afresh = after.wrapping_sub(owed(after) - gained) & !gauge.debt.wrapping_add(1);
    if owed(present) != 0 || !state.replace(present, afresh) {
        // A bucket may owe more than it holds, and so pays back what a source had twice. Past its horizon, though, a
        // debt would read as none.
        let most = if window.cell == 0 { bucket.capacity.midpoint(bucket.horizon) } else { window.limit };
        state.add(gained.min(most.saturating_sub(owed(state.get()))));
    }
    Some(())
}
