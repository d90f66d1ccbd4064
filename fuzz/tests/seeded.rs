//! Each target on its seeds, on mutations of them, and on the inputs that once broke it.

use std::panic;

use limiter_fuzz::{Target, capture, config, control, fleet, list, mutation::mutant, packet, tunnel};

fn run(target: &Target, mutants: usize, regressions: &[&[u8]]) {
    let check = |input: &[u8]| {
        panic::catch_unwind(|| (target.check)(input)).unwrap_or_else(|_| panic!("b\"{}\"", input.escape_ascii()))
    };
    let (seeds, mut random) = ((target.seeds)(), fastrand::Rng::with_seed(9));
    assert!(seeds.iter().filter(|seed| !check(seed)).count() * 4 < seeds.len(), "the seeds are refused");
    regressions.iter().for_each(|input| _ = check(input));
    let accepted = (0..mutants).filter(|_| check(&mutant(&mut random, &seeds))).count();
    assert!((mutants / 50..mutants * 49 / 50).contains(&accepted), "{accepted} of {mutants} were accepted");
}

#[test]
fn no_frame_gets_round_a_limit_or_draws_a_bad_reset() {
    run(&packet::TARGET, 200_000, &[]);
}

#[test]
fn a_configuration_is_refused_safely_or_prints_and_loads_again() {
    let rule = "[[rule]]\nname = 'a'\nrate = '1/s'\nscope = 'fleet'";
    run(&config::TARGET, 3000, &[rule.as_bytes(), format!("block = '10.0.0.1'\n{rule}").as_bytes()]);
}

#[test]
fn a_list_is_refused_by_its_line_or_blocks_just_what_it_names() {
    run(&list::TARGET, 3000, &[]);
}

#[test]
fn a_capture_is_refused_or_each_packet_is_counted_once() {
    run(&capture::TARGET, 1000, &[]);
}

#[test]
fn a_request_is_refused_or_changes_only_what_it_names() {
    run(&control::TARGET, 1500, &[br#"{"set":{"name":"dns","keys":[["name",["other"]]],"duration":null}}"#]);
}

#[test]
fn an_inner_packet_is_read_as_it_would_be_by_itself() {
    run(&tunnel::TARGET, 20_000, &[]);
}

#[test]
fn whatever_a_store_holds_each_report_is_answered_and_records_merge_in_any_order() {
    run(&fleet::TARGET, 5000, &[]);
}
