//! Floods that must be found and stopped. `LIMITER_SEED` draws others.

use super::Label;
use limiter_tests::{
    attacks::{Attack, Shape, UDP_PORT, spoofed},
    packet::Packet,
};
use strum::VariantArray;

use super::{Capture, Outcome, seed};

fn attack(shape: Shape) -> Attack {
    Attack::new(shape, seed(), 5000.0, 20_000)
}

fn is_stopped(outcome: &Outcome) -> bool {
    outcome.real >= 0.99 && outcome.flood <= 0.01
}

#[test]
fn a_pulse_too_short_to_be_stopped_leaves_a_rule_for_the_next() {
    let mut capture = Capture::new(true);
    capture.clients(200.0, 0.0, 20.0);
    for (start, label) in [(10.05, Label::Uncounted), (14.0, Label::Flood), (18.0, Label::Flood)] {
        for number in 0..6000 {
            let frame = Packet::udp(spoofed(&mut capture.random, false), UDP_PORT).payload(820).bytes();
            capture.add(start + f64::from(number) / 20_000.0, frame, label);
        }
    }
    let outcome = capture.replay("");
    assert!(is_stopped(&outcome), "{outcome:?}");
}

#[test]
fn the_end_of_a_short_pulse_does_not_become_usual() {
    let mut capture = Capture::new(true);
    capture.clients(200.0, 0.0, 25.0);
    for start in [10.0, 14.0, 18.0, 22.0] {
        capture.flood(5000.0, start, start + 0.55, |random| Packet::udp(spoofed(random, false), UDP_PORT).payload(820));
    }
    let outcome = capture.replay("");
    assert!(outcome.attacks.len() == 1 && outcome.real >= 0.99, "{outcome:?}");
}

#[test]
fn each_shape_is_stopped_within_three_seconds_and_the_real_clients_go_on() {
    let failures = Shape::VARIANTS.iter().zip([false, true].into_iter().cycle()).filter_map(|(&shape, parity)| {
        let end = match shape {
            Shape::Shifting => 34.0,
            Shape::Pulsing => 25.0,
            _ => 15.0,
        };
        let outcome = Capture::new(parity == seed().is_multiple_of(2))
            .clients(200.0, 0.0, end)
            .attack(&attack(shape), 10.0, end)
            .replay("");
        // There is no kernel here to answer a SYN, so one that would get a cookie passes.
        let is_challenged =
            outcome.attacks.iter().any(|attack| attack.summary.ends_with("challenged") && attack.dropped_share > 0.99);
        let is_sound = is_stopped(&outcome) || is_challenged && outcome.real >= 0.99;
        (!is_sound).then(|| format!("{shape:?}: {outcome:?}"))
    });
    assert_eq!(Vec::from_iter(failures).join("\n"), "");
}

#[test]
fn what_nobody_asked_for_is_stopped_with_no_baseline() {
    for shape in [Shape::Reflection, Shape::Ack, Shape::Spray, Shape::SynSpray, Shape::Gre] {
        let outcome = Capture::new(true).clients(200.0, 0.0, 5.0).attack(&attack(shape), 0.0, 5.0).replay("");
        assert!(outcome.flood <= 0.01 && !outcome.attacks.is_empty(), "{shape:?}: {outcome:?}");
    }
}

#[test]
fn several_at_once_get_a_rule_each_and_are_lifted_afterwards() {
    let mut capture = Capture::new(true);
    for shape in [Shape::Reflection, Shape::Rst, Shape::FixedPayload, Shape::Icmp] {
        capture.attack(&attack(shape), 10.0, 14.0);
    }
    let outcome = capture.clients(200.0, 0.0, 40.0).replay("");
    assert!(is_stopped(&outcome) && outcome.attacks.len() == 4, "{outcome:?}");
    assert!(outcome.attacks.iter().all(|attack| !attack.active), "{outcome:?}");
}

#[test]
fn an_attack_is_told_in_a_sentence() {
    let reflection = |random: &mut fastrand::Rng| {
        let source = spoofed(&mut fastrand::Rng::with_seed(random.u64(..3000)), false);
        Packet::udp(source, random.u16(1024..)).source_port(389).payload(1222)
    };
    let attacks = Capture::new(true).clients(200.0, 0.0, 6.0).flood(10_000.0, 2.0, 6.0, reflection).replay("").attacks;
    let [attack] = &attacks[..] else { panic!("{attacks:?}") };
    assert!(
        attack.summary.starts_with("UDP reflection from port 389 (CLDAP), 3,")
            && attack.summary.ends_with("Mbit/s, 100.0% dropped"),
        "{attack:?}"
    );
    assert!((90_000_000..120_000_000).contains(&attack.peak_bits_per_second), "{attack:?}");
    assert_eq!(
        attack.rule.toml(),
        "[[rule]]\nname = \"protect-1\"\nmatch = \"udp\"\nsource_port = 389\nrate = \"0/s\"\n"
    );
}

#[test]
fn an_attack_does_not_become_usual() {
    let flood = |random: &mut fastrand::Rng| Packet::udp(spoofed(random, false), UDP_PORT).payload(700);
    let mut capture = Capture::new(true);
    let outcome =
        capture.clients(200.0, 0.0, 75.0).flood(4000.0, 10.0, 40.0, flood).flood(4000.0, 70.0, 75.0, flood).replay("");
    assert!(is_stopped(&outcome) && outcome.attacks.len() == 2, "{outcome:?}");
}

#[test]
fn observe_stops_nothing_and_nothing_below_the_threshold_is_an_attack() {
    let mut capture = Capture::new(true);
    capture.clients(200.0, 0.0, 4.0).attack(&attack(Shape::Reflection), 0.0, 4.0);
    for (keys, attacks) in [("mode = 'observe'", 1), ("threshold = '20k/s'", 0)] {
        let outcome = capture.replay(keys);
        assert_eq!((outcome.flood, outcome.attacks.len()), (1.0, attacks), "{keys}");
    }
}
