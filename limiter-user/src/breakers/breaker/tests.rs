use std::time::Duration;

use crate::{
    breakers::breaker::{
        Breaker,
        BreakerState::{self, Closed, HalfOpen, Open},
        Calls, Signal,
    },
    config::BreakerTerms,
};
use limiter_ebpf::base::time::Nanos;

fn at(second: u64) -> Nanos {
    Nanos(second * Nanos::SECOND)
}

fn calls(letters: &str) -> Calls {
    let count = |letter| letters.matches(letter).count() as u64;
    Calls { ok: count('S'), failed: count('F'), slow: count('L') }
}

/// The state after these calls, one at a time: `S` succeeds, `F` fails and `L` is late.
fn told(breaker: &mut Breaker, signal: Signal, letters: &str, second: u64) -> BreakerState {
    breaker.advance(at(second));
    letters.chars().for_each(|letter| _ = breaker.record(signal, calls(&letter.to_string()), at(second)));
    breaker.state()
}

fn after(breaker: &mut Breaker, letters: &str, second: u64) -> BreakerState {
    told(breaker, Signal::Reports, letters, second)
}

#[test]
fn it_opens_at_its_share_and_judges_its_probes_by_the_same() {
    let mut breaker = Breaker::new(BreakerTerms { probes: 4, ..BreakerTerms::default() });
    let steps = [("SSSFF", 0), ("F", 0), ("SSSS", 4), ("FFS", 5), ("F", 5), ("", 14), ("FSS", 15), ("S", 15)];
    let states = steps.map(|(letters, second)| after(&mut breaker, letters, second));
    assert_eq!(states, [Closed, Open, Open, HalfOpen, Open, Open, HalfOpen, Closed]);
}

#[test]
fn a_batch_is_judged_whole() {
    for (letters, state) in [("SSFSFSFF", Open), ("SSFSSFSF", Closed), ("SSSFF", Open)] {
        let mut breaker = Breaker::new(BreakerTerms { failures: 0.4, min_calls: 1, ..BreakerTerms::default() });
        breaker.record(Signal::Reports, calls(letters), at(0));
        assert_eq!(breaker.state(), state, "{letters}");
    }
}

#[test]
fn slow_calls_count_as_failures() {
    let mut breaker = Breaker::new(BreakerTerms { failures: 0.8, min_calls: 10, ..BreakerTerms::default() });
    assert_eq!([after(&mut breaker, "LLLLLLLSSSLLLL", 0), after(&mut breaker, "L", 0)], [Closed, Open]);
}

#[test]
fn calls_leave_the_window() {
    let mut breaker = Breaker::new(BreakerTerms::default());
    assert_eq!(
        [("FFFF", 0), ("FFFF", 10), ("F", 19)].map(|(letters, second)| after(&mut breaker, letters, second)),
        [Closed, Closed, Open]
    );
}

#[test]
fn each_failed_trial_doubles_the_time_open_until_it_closes() {
    let mut breaker = Breaker::new(BreakerTerms { max_open: Duration::from_secs(30), ..BreakerTerms::default() });
    let mut now = 0;
    let lengths = ["FFFFF", "FFF", "FFF", "FFF", "FFF", "SSSFFFFF"].map(|letters| {
        after(&mut breaker, letters, now);
        let until = breaker.until().unwrap().0 / Nanos::SECOND;
        until - std::mem::replace(&mut now, until)
    });
    assert_eq!(lengths, [5, 10, 20, 30, 30, 5]);
}

#[test]
fn handshakes_neither_hide_a_failing_check_nor_clear_it() {
    let mut breaker = Breaker::new(BreakerTerms::default());
    told(&mut breaker, Signal::Handshakes, &"S".repeat(1000), 0);
    assert_eq!(told(&mut breaker, Signal::Checks, "FFFFF", 0), Open);
    assert_eq!(told(&mut breaker, Signal::Handshakes, "SSSSSS", 5), HalfOpen);
    assert_eq!(told(&mut breaker, Signal::Checks, "SSS", 5), Closed);
    assert_eq!(
        [("FFFFF", 6), ("SSS", 11)].map(|(letters, second)| told(&mut breaker, Signal::Handshakes, letters, second)),
        [Open, Closed]
    );
}

#[test]
fn a_command_holds_whatever_the_outcomes_until_its_time_is_over() {
    let mut breaker = Breaker::new(BreakerTerms::default());
    breaker.command(Some(Closed), Some(at(5)));
    assert_eq!([after(&mut breaker, "FFFFFF", 4), after(&mut breaker, "FFFFF", 5)], [Closed, Open]);
    assert!(!breaker.command(None, None), "`auto` leaves an automatic state alone");
    breaker.command(Some(Open), None);
    assert_eq!(after(&mut breaker, "SSSSS", 1000), Open);
    breaker.command(None, None);
    assert_eq!(breaker.state(), Closed);
}
