//! Packets that meet the old policy after its tables have been copied.

use std::time::Duration;

use limiter::{
    compile::{self, Compiled, ListInput, Target, Words},
    config::Config,
    sim::simulator::{HostFrame, Simulator},
    state::{delta::MigrationDelta, layout::Layout},
};
use limiter_ebpf::{
    abi::policy::Bank,
    base::time::{Moment, Nanos},
};

use crate::cases::rig::{Rig, from, ms, rules};

/// Two policies with one rule, each over a state map of its own.
struct Switch {
    old: Simulator,
    new: Simulator,
    delta: MigrationDelta,
}

fn compiled(memory: &str, rule: &str, old: &Layout) -> Compiled {
    let config = Config::parse(&format!("memory = '{memory}'\n{}", rules(&[rule]))).unwrap();
    compile::compile(&config, &ListInput::default(), &Target::default(), old, Bank::FIRST).unwrap()
}

fn moment(time: Duration) -> Moment {
    let now = Nanos(Rig::clock(time).as_nanos() as u64);
    Moment { coarse: now, fine: now }
}

fn passed(simulator: &Simulator, time: Duration, source: u32, count: usize) -> usize {
    let passes = |_: &usize| {
        simulator.judge(Rig::clock(time), &mut HostFrame::ethernet(&mut from(source).bytes())).reason.passes()
    };
    (0..count).filter(passes).count()
}

impl Switch {
    /// Source 1 has sent `before` packets when the tables are copied.
    fn new(rule: &str, before: usize) -> Self {
        let old = Simulator::new(compiled("8MiB", rule, &Layout::default()), Words::default());
        assert_eq!(passed(&old, ms(0), 1, before), before);
        let new = Simulator::new(compiled("4MiB", rule, &old.compiled().layout), Words::default());
        let delta = new.compiled().migration(&old.compiled().layout).run(old.memory(), new.memory(), moment(ms(0)));
        Self { old, new, delta }
    }

    fn reconcile(&mut self, time: Duration) {
        self.delta.reconcile(self.old.memory(), self.new.memory(), || moment(time));
    }
}

#[test]
fn what_either_policy_admits_around_the_switch_is_counted_once() {
    for algorithm in ["token-bucket", "fixed-window", "sliding-window"] {
        for (per, sources) in [("'source'", &[1, 2, 3][..]), ("'total'; shed = 'random'", &[1])] {
            let mut switch = Switch::new(&format!("rate = '20/day'; algorithm = '{algorithm}'; per = {per}"), 5);
            for round in 1..=2 {
                // The new table knows the first source from the copy, the second from its own packets, and not the
                // third.
                sources.iter().for_each(|&source| assert_eq!(passed(&switch.old, ms(round), source, 3), 3));
                sources.iter().take(2).for_each(|&source| assert_eq!(passed(&switch.new, ms(round), source, 1), 1));
                (0..2).for_each(|_| switch.reconcile(ms(round)));
            }
            let left = sources.iter().map(|&source| passed(&switch.new, ms(3), source, 30));
            assert_eq!(Vec::from_iter(left), [7, 12, 14][..sources.len()], "{algorithm} per {per}");
        }
    }
}

#[test]
fn a_bucket_pays_back_what_a_source_had_from_both_policies() {
    let mut switch = Switch::new("rate = '1000/s'; burst = 100", 100);
    assert_eq!([&switch.old, &switch.new].map(|policy| passed(policy, ms(10), 1, 50)), [10, 10]);
    switch.reconcile(ms(10));
    assert_eq!([20, 30].map(|time| passed(&switch.new, ms(time), 1, 50)), [0, 10]);
}

#[test]
fn a_debt_too_deep_to_hold_is_not_taken_for_none() {
    let mut switch = Switch::new("rate = '20/day'", 0);
    assert_eq!([&switch.old, &switch.new].map(|policy| passed(policy, ms(1), 1, 50)), [20, 20]);
    switch.reconcile(ms(1));
    assert_eq!(passed(&switch.new, ms(1), 1, 50), 0);
}
