//! The kernel's choice of which packets to report.

use crate::{algorithms::sampling::Pace, base::time::Nanos};

/// The samples, and the sum of their weights, from one second at this rate.
fn sample(pace: &mut Pace, second: u64, rate: u64) -> (u64, u64) {
    let times = (0..rate).map(|n| Nanos(second * Nanos::SECOND + n * Nanos::SECOND / rate));
    let weights = times.filter_map(|now| pace.draw(now, 10));
    weights.fold((0, 0), |(samples, sum), weight| (samples + 1, sum + u64::from(weight)))
}

#[test]
fn light_traffic_is_reported_whole_and_a_flood_within_the_budget_and_without_bias() {
    let mut pace = Pace::default();
    assert_eq!(sample(&mut pace, 0, 3000), (3000, 3000));
    for (second, most) in [(1, 12_000), (2, 4200)] {
        let (samples, sum) = sample(&mut pace, second, 2_000_000);
        assert!(samples < most && sum.abs_diff(2_000_000) < 120_000, "{samples} samples stand for {sum}");
    }
    assert_eq!(sample(&mut pace, 4, 3000), (3000, 3000));
}
