//! Rules with a slip of the hand in them.

use limiter::{
    compile::{self, Target},
    config::Config,
};

use crate::cases::{random, rig::rules};

#[test]
fn no_mangled_file_panics() {
    let mut random = fastrand::Rng::with_seed(5);
    let scraps = [
        "9999999999999999999",
        "0",
        ".",
        "-",
        "'",
        "[",
        "\n",
        "é",
        "k",
        "G",
        "/",
        "day",
        "1e9",
        " ",
        "warmup = '1s'\n",
    ];
    let mut accepted = 0;
    for _ in 0..4000 {
        let mut text = rules(&[&random::rule(&mut random)]);
        let place = random.usize(..text.len());
        text.replace_range(place..(place + random.usize(..3)).min(text.len()), scraps[random.usize(..scraps.len())]);
        match Config::parse(&text).and_then(|config| compile::alone(&config, &Target::default())) {
            Ok(_) => accepted += 1,
            Err(problem) => assert!(problem.in_file("f", &text).to_string().starts_with("f: ")),
        }
    }
    assert!(accepted > 50, "{accepted}");
}
