//! Packets that meet a new policy before the daemon has moved their keys.

use limiter::{
    compile::{self, Compiled, ListInput, Target, Words},
    config::Config,
    sim::simulator::{HostFrame, Simulator},
    state::layout::Layout,
};
use limiter_ebpf::abi::policy::Bank;

use crate::cases::rig::{Rig, from, ms, rules};

fn compiled(memory: &str, rule: &str, old: &Layout) -> Compiled {
    let config = Config::parse(&format!("memory = '{memory}'\n{}", rules(&[rule]))).unwrap();
    compile::compile(&config, &ListInput::default(), &Target::default(), old, Bank::FIRST).unwrap()
}

fn passed(simulator: &Simulator, source: u32, count: usize) -> usize {
    let passes = |_: &usize| {
        simulator.judge(Rig::clock(ms(1)), &mut HostFrame::ethernet(&mut from(source).bytes())).reason.passes()
    };
    (0..count).filter(passes).count()
}

#[test]
fn an_allowance_is_spent_once_whether_a_packet_or_the_daemon_moves_its_key() {
    for algorithm in ["token-bucket", "fixed-window", "sliding-window"] {
        for (memory, rate, limit) in [("4MiB", 20, 20), ("4MiB", 16, 16), ("8MiB", 16, 16)] {
            for (per, sources) in [("'source'", 3), ("'total'; shed = 'random'", 1)] {
                let rule = |rate| format!("rate = '{rate}/day'; algorithm = '{algorithm}'; per = {per}");
                let mut simulator = Simulator::new(compiled("8MiB", &rule(20), &Layout::default()), Words::default());
                (0..sources).for_each(|source| assert_eq!(passed(&simulator, source, 5), 5));

                simulator.switch(compiled(memory, &rule(rate), &simulator.compiled().layout), None);
                assert!(simulator.compiled().is_migrating());
                let early = [2, 30, 0];
                let before = Vec::from_iter((0..sources).map(|n| passed(&simulator, n, early[n as usize])));
                simulator.finish_migration();
                for (source, before) in (0..).zip(before) {
                    assert_eq!(5 + before + passed(&simulator, source, 30), limit, "{algorithm} per {per}");
                }
            }
        }
    }
}
