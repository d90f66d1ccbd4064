//! Searches for the botnets under which each kind of client fares worst.

use fastrand::Rng;
use strum::VariantArray;

use crate::adversary::{Adversary, Client, Kept};

fn between(random: &mut Rng, low: f64, high: f64) -> f64 {
    (low * (high / low).powf(random.f64()) * 100.0).round() / 100.0
}

fn draw(random: &mut Rng) -> Adversary {
    Adversary {
        overload: between(random, 1.05, 12.0),
        pool: if random.u8(..5) == 0 { 0 } else { between(random, 5.0, 200_000.0) as u32 },
        priming: if random.bool() { 0.0 } else { between(random, 0.1, 0.9) },
        repeats: if random.bool() { (1, 0.0) } else { (random.u32(2..6), between(random, 0.01, 2.0)) },
        pulse: if random.bool() { 0.0 } else { between(random, 0.3, 5.0) },
        in_a_subnet: [1, 16, 128][random.usize(..3)],
        is_even: random.bool(),
    }
}

/// Draws some of its traits afresh.
fn mutate(old: Adversary, random: &mut Rng) -> Adversary {
    let new = draw(random);
    let mut either = || if random.u8(..3) == 0 { new } else { old };
    Adversary {
        overload: either().overload,
        pool: either().pool,
        priming: either().priming,
        repeats: either().repeats,
        pulse: either().pulse,
        in_a_subnet: either().in_a_subnet,
        is_even: either().is_even,
    }
}

/// A newcomer is measured against random shedding where nothing tells it from the flood, and any other client alone.
fn score(kind: Client, adversary: &Adversary, [fair, random]: &[Kept; 2]) -> Option<f64> {
    let (fair, random) = (fair[kind as usize]?, random[kind as usize]?);
    match kind {
        Client::Single | Client::Retry => Some(fair / random),
        Client::Newcomer if adversary.rate() < 1.0 => None,
        _ => Some(fair),
    }
}

/// The manual has these figures.
#[test]
fn under_the_worst_finds_each_kind_of_client_keeps_what_it_did() {
    let plain = Adversary {
        overload: 8.81,
        pool: 94_516,
        priming: 0.9,
        repeats: (1, 0.0),
        pulse: 0.0,
        in_a_subnet: 16,
        is_even: false,
    };
    let finds: [(_, &[_]); 5] = [
        (
            Adversary {
                overload: 1.42,
                pool: 741,
                priming: 0.82,
                repeats: (5, 0.11),
                in_a_subnet: 1,
                is_even: true,
                ..plain
            },
            &[(Client::Rare, 0.8), (Client::Light, 0.8), (Client::Newcomer, 0.6)],
        ),
        (plain, &[(Client::Rare, 0.9), (Client::Busy, 0.95), (Client::Proven, 0.95), (Client::Single, 0.25)]),
        (
            Adversary { overload: 6.38, priming: 0.58, repeats: (3, 0.03), ..plain },
            &[(Client::Light, 0.85), (Client::Single, 0.25)],
        ),
        (
            Adversary { overload: 3.73, pool: 5651, priming: 0.52, repeats: (5, 1.0), in_a_subnet: 1, ..plain },
            &[(Client::Newcomer, 0.65)],
        ),
        (
            Adversary { overload: 5.54, pool: 0, priming: 0.0, repeats: (4, 1.66), pulse: 1.26, ..plain },
            &[(Client::Busy, 0.95), (Client::Rare, 0.95)],
        ),
    ];
    for (adversary, floors) in finds {
        let kept = adversary.run("fair", 1);
        println!("{adversary:?}: {kept:.2?}");
        assert!(floors.iter().all(|&(kind, least)| kept[kind as usize] >= Some(least)), "{adversary:?}: {kept:?}");
    }
}

#[test]
#[ignore = "a search of a few minutes; LIMITER_SEED and LIMITER_TRIES change it"]
fn the_worst_botnet_for_each_kind_of_client() {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (random, tries) = (&mut Rng::with_seed(number("LIMITER_SEED", 1)), number("LIMITER_TRIES", 400));
    let mut all: Vec<(Adversary, [Kept; 2])> = Vec::new();
    let worst = |all: &[(Adversary, [Kept; 2])], kind| {
        let mut scored: Vec<_> =
            all.iter().filter_map(|(own, kept)| Some((score(kind, own, kept)?, *own, *kept))).collect();
        scored.sort_by(|a, b| a.0.total_cmp(&b.0));
        scored
    };
    for turn in 0..tries {
        let kind = Client::VARIANTS[random.usize(..Client::VARIANTS.len())];
        let parent = worst(&all, kind).first().filter(|_| turn >= tries / 2).map(|&(_, adversary, _)| adversary);
        let adversary = match parent {
            Some(parent) => mutate(parent, random),
            None => draw(random),
        };
        let run = |shed| move || adversary.run(shed, turn);
        all.push((
            adversary,
            std::thread::scope(|scope| {
                ["fair", "random"].map(|shed| scope.spawn(run(shed))).map(|run| run.join().unwrap())
            }),
        ));
    }
    for &kind in Client::VARIANTS {
        let scored = worst(&all, kind);
        println!(
            "{kind:?}: median {:.2}, tenth percentile {:.2}",
            scored[scored.len() / 2].0,
            scored[scored.len() / 10].0
        );
        for (_, adversary, kept) in &scored[..3] {
            let [fair, random] = kept.map(|kept| 100.0 * kept[kind as usize].unwrap());
            println!("  {fair:.0}%, at random {random:.0}%: {adversary:?}");
        }
        assert!(scored[scored.len() / 2].0 >= 0.95, "{kind:?}");
    }
}
