//! Botnets that try to turn fair shedding against the clients that it is for.

use std::time::Duration;

use limiter::compile::Target;
use limiter_tests::{
    floods::poisson,
    packet::{ACK, Packet},
};

use super::rig::{Rig, ms, rules, source};

/// This many sources each send so many packets a second, at random times between two seconds.
type Group = (u32, f64, f64, f64);

/// Gives the part that the clients keep from the second at which the last group of bots begins.
fn kept(clients: Group, bots: &[Group]) -> f64 {
    let mut rig = Rig::with(&rules(&["rate = '10k/s'; per = 'total'"]), Target { tick: ms(4), ..Target::default() });
    let (random, mut arrivals) = (&mut fastrand::Rng::with_seed(5), Vec::new());
    for (first, &(sources, rate, start, end)) in
        [(0, &clients)].into_iter().chain(bots.iter().map(|bots| (10_000, bots)))
    {
        for number in first..first + sources {
            arrivals.extend(
                poisson(random, rate, start, end).into_iter().map(|time| (Duration::from_secs_f64(time), number)),
            );
        }
    }
    arrivals.sort_unstable();
    let (counted, mut counts) = (Duration::from_secs_f64(bots[bots.len() - 1].2), [0.0; 2]);
    for (time, number) in arrivals {
        counts[usize::from(rig.sends(number, time))] += f64::from(u8::from(number < 10_000 && time >= counted));
    }
    counts[1] / (counts[0] + counts[1])
}

#[test]
fn regulars_keep_their_packets_from_bots_that_behaved_first() {
    let kept = kept((50, 40.0, 0.0, 15.0), &[(5000, 1.0, 0.0, 5.0), (5000, 5.0, 5.0, 15.0)]);
    assert!(kept >= 0.95, "{kept}");
}

#[test]
fn a_client_that_sends_once_a_minute_keeps_its_packets_and_so_does_a_light_newcomer() {
    for clients in [(2000, 1.0 / 60.0, 0.0, 130.0), (100, 5.0, 123.0, 130.0)] {
        let kept = kept(clients, &[(1000, 15.0, 120.0, 130.0)]);
        assert!(kept >= 0.95, "{clients:?}: {kept}");
    }
}

#[test]
fn clients_that_come_during_a_flood_from_sources_that_never_repeat_keep_their_packets() {
    let mut rig = Rig::with(&rules(&["rate = '2000/s'; per = 'total'"]), Target { tick: ms(4), ..Target::default() });
    let (random, mut counts) = (&mut fastrand::Rng::with_seed(5), [0; 2]);
    for number in 100..100_000 {
        let time = Duration::from_micros(50) * number;
        rig.sends(number, time);
        // Ten clients send 30 a second each.
        if time > ms(1000) && random.f64() < 300.0 / 20_000.0 {
            counts[usize::from(rig.sends(random.u32(..10), time))] += 1;
        }
    }
    assert!(counts[1] > 19 * counts[0], "{counts:?}");
}

#[test]
fn a_shared_limit_sheds_no_connection_to_a_management_port_that_it_does_not_name() {
    for (traffic, spares) in [("all", true), ("tcp", true), ("tcp/22", false)] {
        let mut rig = Rig::new(&[&format!("match = '{traffic}'; rate = '20/day'; per = 'total'")]);
        assert_eq!(rig.burst(&Packet::tcp(source(0), 22), 30), 20, "stray segments are limited");
        for syn in (1..=40).map(|n| Packet::syn(source(n), 22)) {
            assert_eq!(rig.connects(&syn) && rig.passes(&syn.flags(ACK).payload(100)), spares, "{traffic}");
        }
        assert_eq!(rig.passes(&Packet::syn(source(1), 80)), !spares);
    }
}
