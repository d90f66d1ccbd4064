use std::{ops::Range, time::Duration};

use limiter::compile::Target;

use super::rig::{Rig, from, ms, rules};
use crate::SPOOFED;
use limiter_tests::cpus;

/// Who sends, how many packets a second, and during which milliseconds. A sender with no source spoofs each.
struct Sender(Option<u32>, u64, Range<u64>);

/// What passes of each sender's packets from `counted` milliseconds on. The clock ticks as a kernel's does.
fn run(keys: &str, senders: &[Sender], counted: u64) -> Vec<u64> {
    run_on(&mut ticking(&[keys]), senders, counted)
}

fn ticking(all: &[&str]) -> Rig {
    Rig::with(&rules(all), Target { tick: ms(4), ..Target::default() })
}

fn run_on(rig: &mut Rig, senders: &[Sender], counted: u64) -> Vec<u64> {
    let mut random = fastrand::Rng::with_seed(3);
    let mut arrivals = Vec::new();
    for (index, Sender(_, rate, during)) in senders.iter().enumerate() {
        let gap = 1_000_000_000 / rate;
        let times = (during.start * 1_000_000..during.end * 1_000_000).step_by(gap as usize);
        arrivals.extend(times.map(|time| (time + random.u64(..gap), index)));
    }
    arrivals.sort_unstable();
    let mut passed = vec![0; senders.len()];
    for (spoofed, (time, index)) in (1000..).zip(arrivals) {
        let passes = rig.at(Duration::from_nanos(time)).passes(&from(senders[index].0.unwrap_or(spoofed)));
        passed[index] += u64::from(passes && time >= counted * 1_000_000);
    }
    passed
}

fn near(actual: u64, expected: u64, percent: u64) -> bool {
    actual.abs_diff(expected) * 100 <= expected * percent
}

fn one_heavy_and_ten_light() -> Vec<Sender> {
    (0..=10).map(|n| Sender(Some(n), if n == 0 { 9000 } else { 100 }, 0..4000)).collect()
}

#[test]
fn fair_shedding_cuts_the_heaviest_source() {
    let passed = run("rate = '2000/s'; per = 'total'", &one_heavy_and_ten_light(), 1000);
    assert!(near(passed[0], 3000, 2) && passed[1..].iter().all(|&light| light == 300), "{passed:?}");
}

#[test]
fn random_shedding_gives_every_packet_the_same_chance() {
    let passed = run("rate = '2000/s'; per = 'total'; shed = 'random'", &one_heavy_and_ten_light(), 1000);
    assert!(near(passed.iter().sum(), 6000, 2) && near(passed[1..].iter().sum(), 600, 20), "{passed:?}");
}

#[test]
fn heavy_sources_get_about_equal_shares_however_hard_they_push() {
    let senders = [(1, 6000), (2, 3000), (3, 1000), (4, 50)].map(|(n, rate)| Sender(Some(n), rate, 0..4000));
    let passed = run("rate = '1000/s'; per = 'total'", &senders, 1000);
    assert!(passed[..3].iter().all(|&heavy| near(heavy, 950, 15)) && passed[3] == 150, "{passed:?}");
}

#[test]
fn a_regular_client_keeps_its_packets_through_a_flood_of_spoofed_sources() {
    for (keys, total) in
        [("", 5000), ("burst = 100", 4100), ("algorithm = 'fixed-window'", 0), ("algorithm = 'sliding-window'", 0)]
    {
        let flood = Sender(None, u64::from(SPOOFED) / 4, 5000..9000);
        let senders = [Sender(Some(1), 20, 0..9000), Sender(Some(2), 300, 0..9000), flood];
        // A window that a flood has used up is shut until it moves on. From then on it is shared like a bucket.
        let (counted, seconds) = if total == 0 { (7000, 2) } else { (5000, 4) };
        let passed = run(&format!("rate = '1000/s'; per = 'total'; {keys}"), &senders, counted);
        assert!(passed[0] >= 19 * seconds, "{keys}: {passed:?}");
        assert!(total == 0 || passed[1] >= 285 * seconds && near(passed.iter().sum(), total, 2), "{keys}: {passed:?}");
    }
}

#[test]
fn a_flood_that_reuses_its_sources_does_not_outrank_a_regular_client() {
    let mut senders = vec![Sender(Some(0), 20, 0..9000)];
    senders.extend((1..=1000).map(|n| Sender(Some(n), 5, 5000..9000)));
    assert!(run("rate = '1000/s'; per = 'total'", &senders, 5000)[0] >= 76);
}

#[test]
fn a_flooder_that_was_once_polite_does_not_shut_newcomers_out() {
    let senders = [Sender(Some(1), 20, 0..5000), Sender(Some(1), 5000, 5000..9000), Sender(None, 100, 7000..9000)];
    let passed = run("rate = '1000/s'; per = 'total'", &senders, 7000);
    assert!(passed[2] >= 190, "{passed:?}");
}

#[test]
fn with_no_overload_nothing_is_shed_and_newcomers_get_the_whole_limit() {
    let senders = [Sender(None, 5000, 0..1000), Sender(None, 980, 2000..5000)];
    assert!(run("rate = '1000/s'; per = 'total'", &senders, 2000)[1] >= 2940);
    let mut rig = Rig::new(&["rate = '100/s'; per = 'total'"]);
    assert_eq!((0..150).filter(|&n| rig.passes(&from(n))).count(), 100);
}

#[test]
fn a_total_that_is_leased_to_cpus_is_still_exact() {
    let mut rig = Rig::new(&["rate = '10M/s'; burst = 5000; per = 'total'"]);
    // What is lent to one CPU is of no use on another.
    cpus::pin(cpus::choose(1).unwrap()[0]).unwrap();
    assert_eq!(rig.burst(&from(1), 6000), 5000);
}

#[test]
fn behind_other_rules_a_total_sheds_alike_and_each_refusal_counts_under_the_narrowest() {
    let mut rig =
        ticking(&["rate = '50/s'; burst = 10", "rate = '1M/s'; per = 'subnet'", "rate = '1000/s'; per = 'total'"]);
    let senders = [Sender(Some(1), 20, 0..7000), Sender(Some(2), 2000, 0..7000), Sender(None, 10_000, 3000..7000)];
    let passed = run_on(&mut rig, &senders, 5000);
    assert!(passed[0] >= 38 && passed[1] <= 101 && near(passed.iter().sum(), 2000, 3), "{passed:?}");

    // A flooder meets the total only while its own bucket has room, and no spoofed source is over its own limit.
    let [own, subnet, total] = ["a", "b", "c"].map(|name| rig.rule(name));
    assert!((5600..=14_000).contains(&own.limited.packets) && subnet.limited.packets == 0, "{own:?}");
    assert_eq!(own.limited.packets + total.limited.packets + total.passed.packets, 140 + 14_000 + 40_000);
    assert!(own.passed == total.passed && subnet.passed == total.passed);
}
