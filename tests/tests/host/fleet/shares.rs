//! Limits that hold across hosts.

use super::model::Fleet;

const TOTAL: &str = "rate = '1000/s'; per = 'total'";
const EACH_SOURCE: &str = "rate = '1000/s'";

#[track_caller]
fn assert_near(rate: u64, expected: u64) {
    assert!(rate.abs_diff(expected) <= expected / 20, "{rate} a second, and not {expected}");
}

#[test]
fn within_three_seconds_of_a_shift_the_sum_is_the_limit() {
    let loads = [[5000, 5000, 5000], [5000, 0, 0], [0, 0, 1500], [200, 3000, 100], [600, 600, 0], [0, 9000, 0]];
    for rule in
        [TOTAL, EACH_SOURCE, "rate = '1000/s'; per = 'destination'", "rate = '60k/min'; per = 'total'; burst = 50"]
    {
        let mut fleet = Fleet::new(3, rule);
        fleet.load(&loads[0]).run(2);
        for load in loads {
            fleet.load(&load).run(3);
            assert_near(fleet.rate(3), 1000);
        }
    }
}

#[test]
fn every_algorithm_and_unit_is_shared() {
    for (keys, expected) in [
        ("rate = '1000/s'; algorithm = 'fixed-window'", 1000),
        ("rate = '1000/s'; algorithm = 'sliding-window'", 900),
        ("rate = '100/s'; algorithm = 'leaky-bucket'", 100),
        ("rate = '1000/s'; warmup = '1s'", 1000),
        ("rate = '1000/s'; shed = 'random'", 1000),
    ] {
        for per in ["total", "source"] {
            let mut fleet = Fleet::new(3, &format!("{keys}; per = '{per}'"));
            for load in [[4000, 4000, 4000], [0, 4000, 0]] {
                fleet.load(&load).run(4);
                let rate = fleet.rate(11);
                assert!(rate.abs_diff(expected) <= expected / 20, "{keys} per {per} under {load:?}: {rate}");
            }
        }
    }
    let length = crate::cases::rig::from(1).ip_len() as u64;
    let mut fleet = Fleet::new(3, "rate = '50kB/s'; per = 'total'");
    fleet.load(&[4000, 4000, 0]).run(3);
    assert_near(fleet.rate(3) * length, 50_000);
}

#[test]
fn a_host_with_light_traffic_loses_none_to_a_flood_on_another() {
    let mut fleet = Fleet::new(3, TOTAL);
    fleet.load(&[100, 250, 0]).run(2);
    assert_eq!(fleet.load(&[100, 250, 20_000]).run(10)[..2], [1000, 2500]);
}

#[test]
fn a_source_that_uses_one_host_has_its_whole_limit_there() {
    let mut fleet = Fleet::new(3, EACH_SOURCE);
    fleet.hosts[0].traffic = vec![(1, 990), (2, 10)];
    fleet.hosts[1].traffic = vec![(3, 990), (2, 10)];
    assert_eq!(fleet.run(10), [10_000, 10_000, 0]);
}

#[test]
fn a_source_that_stays_under_the_limit_on_each_of_twenty_hosts_is_still_held() {
    let mut fleet = Fleet::new(20, "rate = '100/s'");
    fleet.load(&[50; 20]).run(20);
    assert_near(fleet.rate(10), 100);
}

#[test]
fn a_source_earns_nothing_by_pausing_and_in_time_has_each_host_to_itself_again() {
    let mut fleet = Fleet::new(3, EACH_SOURCE);
    fleet.load(&[5000; 3]).run(3);
    let mut passed = 0;
    for _ in 0..5 {
        fleet.load(&[0; 3]).run(3);
        passed += fleet.load(&[5000; 3]).rate(1);
    }
    // At most a burst and a second of the rate, each time. Some tokens are lost as the shares move.
    assert!((8500..=10_000).contains(&passed), "{passed}");
    fleet.load(&[0; 3]).run(35);
    assert_eq!(fleet.load(&[990, 0, 0]).rate(1), 990);
}

#[test]
fn a_burst_moves_with_the_traffic_and_is_never_had_twice() {
    for algorithm in ["token-bucket", "sliding-window", "fixed-window"] {
        let mut fleet = Fleet::new(3, &format!("rate = '3000/day'; per = 'total'; algorithm = '{algorithm}'"));
        let first: u64 = fleet.load(&[2000, 0, 0]).run(4).iter().sum();
        let turns = [[0, 1, 0], [0, 2000, 0], [0, 0, 0], [0, 0, 1], [0, 0, 2000], [2000, 0, 0], [2000, 2000, 2000]];
        let later: u64 = turns.iter().flat_map(|load| fleet.load(load).run(3)).sum();
        assert!(first >= 2700 && first + later <= 3005, "{algorithm}: {first}, and then {later}");
    }
}

#[test]
fn without_the_store_each_host_ends_with_an_even_part() {
    for rule in [TOTAL, EACH_SOURCE] {
        let mut fleet = Fleet::new(3, rule);
        fleet.load(&[5000, 100, 100]).run(5);
        fleet.load(&[5000; 3]).connect(&[false; 3]);
        (0..12).for_each(|second| assert!(fleet.rate(1) <= 1200, "{rule} after {second} s"));
        fleet.run(3).into_iter().for_each(|passed| assert_near(passed, 1000));
        fleet.connect(&[true; 3]).load(&[5000, 0, 0]).run(3);
        assert_near(fleet.rate(3), 1000);
    }
}

#[test]
fn a_dead_host_keeps_only_its_even_part_and_that_only_until_it_is_forgotten() {
    let mut fleet = Fleet::new(4, TOTAL);
    fleet.load(&[5000, 0, 0, 0]).run(4);
    fleet.hosts[0].has_daemon = false;
    fleet.load(&[0, 5000, 0, 0]).run(6);
    assert_near(fleet.rate(3), 750);
    // Its program goes on limiting, with no daemon to tell it that the lease has ended.
    fleet.load(&[5000, 5000, 0, 0]).run(2);
    assert_near(fleet.rate(3), 1000);

    let now = fleet.store_time();
    assert_eq!((fleet.state.forget(&["1".into()], now), fleet.state.forget(&["0".into()], now)), (0, 1));
    fleet.load(&[0, 5000, 0, 0]).run(3);
    assert_near(fleet.rate(3), 1000);
}

#[test]
fn a_silent_host_is_forgotten_after_an_hour() {
    let mut fleet = Fleet::new(2, TOTAL);
    fleet.connect(&[true, false]).run(3590);
    assert_eq!(fleet.state.members.len(), 2);
    fleet.run(20);
    assert_eq!(fleet.state.members.len(), 1);
}

#[test]
fn no_run_of_faults_makes_the_shares_add_up_to_more_than_the_whole() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut fleet = Fleet::new(random.usize(2..6), "rate = '100/s'; per = 'total'");
        for _ in 0..25 {
            let host = random.usize(..fleet.hosts.len());
            match random.u8(..8) {
                0 => fleet.lose_data(),
                1 => _ = fleet.connect(&[random.bool(); 6]),
                2 | 3 => fleet.hosts[host].reaches_store ^= true,
                4 => fleet.hosts[host].has_daemon ^= true,
                _ => _ = fleet.load(&[(); 6].map(|()| random.choice([0, 0, 20, 300]).unwrap())),
            }
            for _ in 0..random.u32(1..120) {
                fleet.run_millis(50);
                assert!(fleet.shares() <= 1.0001, "seed {seed}: {} in {:#?}", fleet.shares(), fleet.state);
            }
        }
        fleet.hosts.iter_mut().for_each(|host| host.has_daemon = true);
        fleet.connect(&[true; 6]).load(&[300, 0, 0, 0, 0, 0]).run(8);
        assert_near(fleet.rate(5), 100);
    }
}
