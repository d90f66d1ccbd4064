//! The specialised programs. Every case runs on them too.

use limiter::{
    compile::Target,
    linux::bpf::{Coverage, PolicyLoader},
};
use limiter_tests::{process::wait_for, recipes::Recipe};

use crate::cases::rig::{Rig, from, rules};

#[test]
fn the_verifier_takes_code_of_its_own_for_each_rule_of_a_usual_policy() {
    let ban = "rate = '1000/s'; ban = { after = 5000 }";
    let stack = rules(&[ban, "per = 'subnet'; rate = '10k/s'", "per = 'total'; rate = '200k/s'"]);
    for policy in Recipe::ALL.map(|recipe| recipe.rules().unwrap()).into_iter().chain([&*stack]) {
        let rig = Rig::with(policy, Target { sampling: true, ..Target::default() });
        assert_eq!(rig.engine.coverage, Coverage::Usual, "{policy}");
    }
}

#[test]
fn a_program_that_was_specialised_for_the_last_policy_judges_no_packet() {
    let mut rig = Rig::new(&["rate = '5/min'"]);
    assert_eq!(rig.burst(&from(1), 20), 5);
    rig.engine.specialises = false;
    for (source, rate) in [(2, 7), (3, 9)] {
        rig.change(&rules(&[&format!("rate = '{rate}/min'")]));
        assert_eq!(rig.burst(&from(source), 20), rate);
    }
    rig.change(&rules(&["rate = '3/min'; algorithm = 'fixed-window'"]));
    assert_eq!(rig.burst(&from(4), 20), 3);
}

#[test]
fn a_busy_rule_among_many_gets_code_of_its_own_and_keeps_its_state() {
    let rule = |n| format!("[[rule]]\nname = 'r{n}'\nmatch = 'udp/{}'\nrate = '5/min'\n", 20 + n);
    let mut rig = Rig::with(&(0..40).map(rule).collect::<String>(), Target::default());
    assert_eq!(rig.burst(&from(1), 3), 3);
    let busy = rig.engine.layout().rules["r33"].id;
    rig.engine.kernel.favour(vec![busy]);
    assert!(!rig.engine.kernel.is_specialised());
    wait_for("the new program", || Ok(rig.engine.kernel.is_specialised().then_some(()))).unwrap();
    assert_eq!(rig.burst(&from(1), 20), 2);
    rig.engine.kernel.favour(vec![busy]);
    assert!(rig.engine.kernel.is_specialised());
}
