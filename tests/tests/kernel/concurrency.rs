//! Two CPUs at once on one allowance.

use std::{
    sync::{
        Barrier,
        atomic::{AtomicBool, AtomicU32, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use aya::{TestRun, TestRunOptions, programs::Xdp};
use limiter::compile::Target;
use limiter_tests::cpus;

use crate::cases::rig::{Rig, from, ms, rules};

/// Both CPUs run `work` at once.
fn on_two_cpus(rig: &Rig, work: impl Fn(&Xdp, u32) + Sync) {
    let (program, start) = (&rig.engine.entry, Barrier::new(2));
    thread::scope(|scope| {
        for cpu in 0..2 {
            let (work, start) = (&work, &start);
            scope.spawn(move || {
                cpus::pin(cpus::choose(2).unwrap()[cpu as usize]).unwrap();
                start.wait();
                work(program, cpu);
            });
        }
    });
}

/// Whether the last copy passed.
fn send(program: &Xdp, frame: &[u8], repeat: u32) -> bool {
    const PASS: u32 = 2;
    program.test_run(TestRunOptions { data_in: Some(frame), repeat, ..TestRunOptions::new() }).unwrap().return_value
        == PASS
}

fn two_cpus(keys: &[&str]) -> Rig {
    Rig::with(&rules(keys), Target { cpus: 2, ..Target::default() })
}

#[test]
fn one_source_on_two_cpus_gets_one_allowance_and_every_packet_is_counted() {
    let mut rig = two_cpus(&[]);
    let algorithms = ["", "algorithm = 'sliding-window'", "algorithm = 'fixed-window'", "per = 'total'"];
    for (name, keys) in algorithms.into_iter().enumerate() {
        rig.change(&format!("[rule]\nname = {name}\nrate = '200k/s'\n{keys}"));
        for round in 1..=2 {
            on_two_cpus(rig.at(ms(2000 * round)), |program, _| _ = send(program, &from(1).bytes(), 150_000));
            let rule = rig.rule(&name.to_string());
            let slack = if keys.contains("total") { 8 } else { 0 };
            assert!((200_000 * round - slack..=200_000 * round).contains(&rule.passed.packets), "{keys}: {rule:?}");
            assert_eq!(rule.passed.packets + rule.limited.packets, 300_000 * round);
        }
    }
}

#[test]
fn two_cpus_that_meet_a_source_at_once_give_it_at_most_one_packet_more() {
    let rig = two_cpus(&["rate = '2/min'"]);
    let (frames, step): (Vec<_>, _) = ((0..3000).map(|n| from(n).bytes()).collect(), Barrier::new(2));
    let passed: Vec<_> = frames.iter().map(|_| AtomicU32::new(0)).collect();
    on_two_cpus(&rig, |program, _| {
        for (number, (frame, passed)) in frames.iter().zip(&passed).enumerate() {
            if number % 20 == 0 {
                step.wait();
            }
            passed.fetch_add((0..3).filter(|_| send(program, frame, 1)).count() as u32, Ordering::Relaxed);
        }
    });
    for (number, passed) in passed.into_iter().map(AtomicU32::into_inner).enumerate() {
        assert!((2..=3).contains(&passed), "source {number} got {passed}");
    }
}

#[test]
fn a_refusal_on_one_cpu_takes_nothing_from_the_other() {
    let rig = two_cpus(&["rate = '100k/min'; per = 'total'", "rate = '10/min'; from = '100.64.0.0'"]);
    on_two_cpus(&rig, |program, cpu| _ = send(program, &from(cpu).bytes(), 99_990));
    assert_eq!((rig.rule("a").passed.packets, rig.rule("a").limited.packets), (100_000, 0));
}

#[test]
fn on_the_real_clocks_two_cpus_get_no_more_than_the_burst_and_the_rate() {
    let tick = limiter::linux::bpf::Clocks::tick();
    for (keys, slack) in [("clock = 'fine'", Duration::ZERO), ("", 2 * tick), ("per = 'total'", 2 * tick)] {
        let mut rig = two_cpus(&[]);
        rig.target = Target { tick, manual_clock: false, ..rig.target };
        rig.change(&rules(&[&format!("rate = '5000/s'; burst = 2000; {keys}")]));
        let (frame, started) = (from(1).bytes(), Instant::now());
        on_two_cpus(&rig, |program, _| {
            while started.elapsed() < ms(600) {
                send(program, &frame, 5000);
            }
        });
        let (most, passed) =
            (2001.0 + 5000.0 * (started.elapsed() + slack).as_secs_f64(), rig.rule("a").passed.packets);
        assert!(passed > 2000 && passed as f64 <= most, "{keys}: {passed} passed, of at most {most}");
    }
}

#[test]
fn a_full_total_holds_to_within_two_percent_on_two_cpus() {
    for shed in ["fair", "random"] {
        let mut rig = two_cpus(&[&format!("rate = '10k/s'; burst = 1000; per = 'total'; shed = '{shed}'")]);
        let frames: Vec<_> = (0..64).map(|n| from(n).bytes()).collect();
        let mut settled = 0;
        // A tick at a time, with three times the rate on offer. The first half second fills the limit.
        for tick in 0..375 {
            if tick == 125 {
                settled = rig.rule("a").passed.packets;
            }
            on_two_cpus(rig.at(ms(4 * tick)), |program, cpu| {
                frames.iter().skip(cpu as usize).take(60).for_each(|frame| _ = send(program, frame, 1));
            });
        }
        let passed = rig.rule("a").passed.packets - settled;
        assert!(passed.abs_diff(10_000) <= 200, "{shed}: {passed} passed in a second");
    }
}

#[test]
fn nothing_is_spent_twice_while_tables_are_copied_under_traffic() {
    for keys in ["", "algorithm = 'sliding-window'"] {
        let text =
            |turn: u32| format!("memory = '{}MiB'\n", 4 << (turn % 2)) + &rules(&[&format!("rate = '3/day'; {keys}")]);
        let mut rig = Rig::with(&text(0), Target { cpus: 2, ..Target::default() });
        let (entry, is_done) = (rig.engine.open_entry(), AtomicBool::new(false));
        let sources = thread::scope(|scope| {
            // Each source sends for a few milliseconds, so that some run out at every moment of a change.
            let traffic = scope.spawn(|| {
                let mut sources = 0;
                while !is_done.load(Ordering::Relaxed) && sources < 2000 {
                    let frames: Vec<_> = (sources..sources + 2).map(|n| from(n).bytes()).collect();
                    for _ in 0..5 {
                        frames.iter().for_each(|frame| _ = send(&entry, frame, 1));
                        thread::sleep(Duration::from_micros(500));
                    }
                    sources += 2;
                }
                sources
            });
            (1..=8).for_each(|turn| rig.change(&text(turn)));
            is_done.store(true, Ordering::Relaxed);
            traffic.join().unwrap()
        });
        assert_eq!(rig.rule("a").passed.packets, 3 * u64::from(sources), "{keys}");
    }
}
