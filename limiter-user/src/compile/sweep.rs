//! Keeps idle state from growing old enough to wrap round, and so look like a debt.
//!
//! The quickest of the clocks in a state word, that of a bucket with a very fast and odd rate, wraps in three days.

use limiter_ebpf::{clock::Moment, shed::Visitor, table::Gauge, word::Line};

use super::{Layout, lag::slots};

impl Layout {
    /// Sets each state that owes nothing to the present, at which it still owes nothing.
    pub fn sweep(&self, arena: &[Line], now: impl Fn() -> Moment) {
        for place in self.rules.values() {
            let [limit, visitors, strikes, _] = place.tables();
            let Some([meter, counter]) = place.units.as_ref().and_then(|units| units.meters([limit, strikes])) else {
                continue;
            };
            // The daemon's reading of the coarse clock can be a tick ahead of the program's.
            let now = now().before(Self::MARGIN);
            let tables = [
                (limit, meter.gauge(now)),
                (visitors, Visitor::gauge(now.on(meter.clock))),
                (strikes, counter.gauge(now)),
            ];
            for (table, gauge) in tables {
                let used = slots(&table, arena).filter(|[key, state]| key.get() | state.get() != 0 || table.sets == 1);
                used.for_each(|[_, state]| {
                    let old = state.get();
                    _ = is_past(old, &gauge) && state.replace(old, gauge.now);
                });
            }
        }
    }

    const MARGIN: std::time::Duration = std::time::Duration::from_millis(100);
}

/// Less than half a wrap behind, which a state is as long as sweeps keep coming.
fn is_past(state: u64, gauge: &Gauge) -> bool {
    state.wrapping_sub(gauge.now).cast_signed() < 0
}
