//! When a feed is next fetched.

use std::time::Duration;

use limiter_ebpf::base::time::Nanos;

use crate::types::units::DAY;

/// After a failure the wait doubles, from the first of these to the feed's own interval, within the other two.
const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: [Duration; 2] = [Duration::from_secs(60), Duration::from_secs(3600)];
/// A feed is stale once it is this many intervals old.
const STALE: u32 = 3;

#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    pub refresh: Duration,
    pub due: Nanos,
    /// This is how old the contents were at some moment, and that moment.
    fetched: Option<(Duration, Nanos)>,
    failures: u32,
}

impl Schedule {
    /// `age` is that of the contents at hand, if there are any.
    pub fn new(refresh: Duration, age: Option<Duration>, now: Nanos) -> Self {
        let due = now.after(age.map_or(Duration::ZERO, |age| refresh.saturating_sub(age)));
        Self { refresh, due, fetched: age.map(|age| (age, now)), failures: 0 }
    }

    pub fn succeed(&mut self, now: Nanos) {
        *self = Self::new(self.refresh, Some(Duration::ZERO), now);
    }

    /// `asked` is how long the server wants to be left alone. `jitter`, from 0 to 1, keeps the hosts of a fleet apart.
    pub fn fail(&mut self, asked: Option<Duration>, jitter: f64, now: Nanos) {
        let doubled = FIRST_RETRY * (1 << self.failures.min(20));
        let wait = doubled.min(self.refresh.clamp(LONGEST_RETRY[0], LONGEST_RETRY[1])).mul_f64(1.0 - jitter / 4.0);
        (self.due, self.failures) =
            (now.after(wait.max(asked.unwrap_or_default().min(DAY))), self.failures.saturating_add(1));
    }

    pub fn age(&self, now: Nanos) -> Option<Duration> {
        self.fetched.map(|(age, then)| age + now.since(then))
    }

    pub fn is_stale(&self, now: Nanos) -> bool {
        self.age(now).is_none_or(|age| age > STALE * self.refresh)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn waits(refresh: Duration, failures: usize) -> Vec<u64> {
        let mut schedule = Schedule::new(refresh, None, Nanos(0));
        let wait = |_| {
            let now = schedule.due;
            schedule.fail(None, 0.0, now);
            schedule.due.since(now).as_secs()
        };
        (0..failures).map(wait).collect()
    }

    #[test]
    fn failures_back_off_to_the_interval_but_to_no_less_than_a_minute_and_no_more_than_an_hour() {
        assert_eq!(waits(Duration::from_secs(1), 7), [2, 4, 8, 16, 32, 60, 60]);
        assert_eq!(waits(Duration::from_secs(300), 10)[7..], [256, 300, 300]);
        assert_eq!(waits(24 * HOUR, 100).last(), Some(&3600));
    }

    #[test]
    fn a_server_is_left_alone_as_long_as_it_asks_and_a_success_ends_the_back_off() {
        let mut schedule = Schedule::new(HOUR, None, Nanos(0));
        schedule.fail(Some(2 * HOUR), 1.0, Nanos(0));
        assert_eq!(schedule.due.since(Nanos(0)), 2 * HOUR);
        schedule.succeed(Nanos(0));
        schedule.fail(None, 1.0, Nanos(0));
        assert_eq!(schedule.due.since(Nanos(0)), Duration::from_millis(1500));
    }

    #[test]
    fn a_copy_is_fetched_again_when_its_interval_is_over_and_is_stale_after_three() {
        let schedule = Schedule::new(HOUR, Some(HOUR / 4), Nanos(0));
        assert_eq!(schedule.due.since(Nanos(0)), HOUR / 4 * 3);
        assert_eq!([2, 3].map(|hours| schedule.is_stale(Nanos(0).after(hours * HOUR))), [false, true]);
    }
}
