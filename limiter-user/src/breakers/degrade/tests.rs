use crate::{
    breakers::degrade::{
        Degrader,
        Level::{self, Low, Normal, Off},
        Load,
    },
    config::Triggers,
};
use limiter_ebpf::base::time::Nanos;

/// Each change of level and its millisecond, when CPU use follows `cpu` and the trigger is 90%.
fn changes(degrader: &mut Degrader, seconds: u64, cpu: impl Fn(u64, Level) -> f64) -> Vec<(u64, Level)> {
    let triggers = Triggers { cpu: Some(0.9), packets: Some(1e6), ..Triggers::default() };
    let step = |time: u64| {
        let load = Load { cpu: Some(cpu(time, degrader.level())), packets: Some(10.0), ..Load::default() };
        degrader.observe(&triggers, &load, Nanos(time * Nanos::MILLISECOND)).then(|| (time, degrader.level()))
    };
    (0..seconds * 1000).step_by(100).filter_map(step).collect()
}

#[test]
fn it_goes_up_quickly_and_down_in_steps() {
    let changes = changes(&mut Degrader::default(), 20, |time, _| if time < 5000 { 0.99 } else { 0.1 });
    assert_eq!(changes, [(500, Low), (2000, Normal), (8000, Low), (11_000, Off)]);
}

#[test]
fn spikes_shed_nothing_and_load_at_the_trigger_does_not_flap() {
    assert_eq!(changes(&mut Degrader::default(), 60, |time, _| if time % 1000 < 300 { 1.0 } else { 0.1 }), []);
    assert_eq!(
        changes(&mut Degrader::default(), 60, |time, _| if time % 2000 < 1000 { 0.91 } else { 0.85 }),
        [(500, Low)]
    );
}

#[test]
fn load_that_shedding_cures_is_let_back_ever_more_rarely() {
    let changes = changes(&mut Degrader::default(), 400, |_, level| if level == Off { 1.0 } else { 0.3 });
    let spells: Vec<_> = changes.as_chunks().0.iter().map(|[(up, _), (down, _)]| (down - up) / 1000).collect();
    assert_eq!(spells, [3, 6, 12, 24, 48, 96, 120]);
}

#[test]
fn a_command_overrides_the_triggers_until_its_time_is_over() {
    let mut degrader = Degrader::default();
    degrader.command(Some(Off), Some(Nanos(3 * Nanos::SECOND)));
    assert_eq!(changes(&mut degrader, 4, |_, _| 1.0), [(3000, Off), (3600, Low)]);
}
