//! Turns deadlines into the times that are stored, and back.

use std::time::SystemTime;

use limiter_ebpf::base::time::Nanos;

use crate::{
    bans::BanRecord,
    compile::lists::FOR_EVER,
    lists::{
        entries::{Kind, Terms},
        stored::{Change, WallTime},
    },
    types::addresses::AddressRange,
};

/// The wall clock and the kernel's coarse clock at one moment. Deadlines run on the second, which nobody can set.
#[derive(Clone, Copy, Debug)]
pub struct ClockMap {
    pub wall: WallTime,
    pub now: Nanos,
}

impl ClockMap {
    pub fn new(now: Nanos) -> Self {
        let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { wall: WallTime(wall.as_millis() as u64), now }
    }

    pub fn wall(self, time: Nanos) -> WallTime {
        WallTime(self.wall.0.saturating_add_signed((time.0 as i64 - self.now.0 as i64) / Nanos::MILLISECOND as i64))
    }

    pub fn coarse(self, time: WallTime) -> Nanos {
        // Half a century either way is as good as any longer time, and cannot overflow.
        let ahead = (i128::from(time.0) - i128::from(self.wall.0)).clamp(-1 << 41, 1 << 41) as i64;
        Nanos(self.now.0.saturating_add_signed(ahead * Nanos::MILLISECOND as i64))
    }

    pub fn addition(self, kind: Kind, ranges: Vec<AddressRange>, terms: &Terms) -> Change {
        let until = (terms.until != FOR_EVER).then(|| self.wall(terms.until));
        Change::Add {
            kind,
            ranges,
            until,
            reason: terms.reason.clone(),
            forced: terms.forced,
            owner: terms.owner.clone(),
        }
    }

    pub fn ban(self, range: AddressRange, record: &BanRecord) -> Change {
        let (until, forgotten) = (self.wall(record.until), self.wall(record.forgotten));
        Change::Ban {
            range,
            rule: record.rule.to_string(),
            length_ms: record.length.as_millis() as u64,
            until,
            forgotten,
            spoofable: record.is_spoofable,
        }
    }
}
