//! Keeps idle state from growing old enough to wrap round, and so look like a debt.
//!
//! The quickest of the clocks in a state word, that of a bucket with a very fast and odd rate, wraps in three days.

use limiter_ebpf::{
    algorithms::source_stats::SourceStats,
    base::{time::Moment, word::CacheLine},
    collections::set::{EvictionScore, Slot},
};

use super::layout::Layout;

impl Layout {
    /// Sets each state that owes nothing to the present, at which it still owes nothing.
    pub fn sweep(&self, memory: &[CacheLine], now: impl Fn() -> Moment) {
        for place in self.rules.values() {
            let [limit, source_stats, strikes, _, overflow] = place.tables();
            let Some([meter, counter]) = place.meters() else {
                continue;
            };
            // The daemon's reading of the coarse clock can be a tick ahead of the program's.
            let now = now().before(Self::MARGIN);
            let tables = [
                (limit, meter.score(now)),
                (overflow, meter.score(now)),
                (source_stats, SourceStats::score(now.on(meter.clock))),
                (strikes, counter.score(now)),
            ];
            for (table, score) in tables {
                let used = table.slots(memory).filter(|slot| slot.key.get() | slot.state.get() != 0 || table.sets == 1);
                used.for_each(|Slot { state, .. }| {
                    let old = state.get();
                    _ = is_past(old, &score) && state.compare_exchange(old, score.now);
                });
            }
        }
    }

    const MARGIN: std::time::Duration = std::time::Duration::from_millis(100);
}

/// Less than half a wrap behind, which a state is as long as sweeps keep coming.
fn is_past(state: u64, score: &EvictionScore) -> bool {
    state.wrapping_sub(score.now).cast_signed() < 0
}
