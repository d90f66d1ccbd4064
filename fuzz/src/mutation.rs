//! Blind mutation, for tests that must give the same inputs every time.

use fastrand::Rng;

/// The edges of numbers, the marks of the text formats, and what a terminal obeys.
const SCRAPS: [&str; 24] = [
    "0",
    "-1",
    "65536",
    "4294967296",
    "18446744073709551615",
    "1e308",
    ".000000001",
    "/",
    "-",
    " ",
    ",",
    "\"",
    "#",
    "\n",
    "\r",
    "\0",
    "\x1b[2J",
    "\\u001b",
    "\\n",
    "\u{9b}",
    "\u{202e}",
    "\u{feff}",
    "é",
    "::",
];

/// One of `seeds`, with up to three changes.
pub fn mutant(random: &mut Rng, seeds: &[Vec<u8>]) -> Vec<u8> {
    let mut bytes = seeds[random.usize(..seeds.len())].clone();
    for _ in 0..random.u32(1..=3) {
        let start = random.usize(..=bytes.len());
        let (length, new) = match random.u32(..7) {
            0 => (1, vec![random.u8(..)]),
            1 => (1, vec![random.digit(10) as u8]),
            2 => (4, vec![if random.bool() { 0 } else { 0xff }; 4]),
            3 => (random.usize(..16), Vec::new()),
            4 => (0, random.choice(seeds).unwrap().iter().skip(random.usize(..200)).take(24).copied().collect()),
            _ => (random.usize(..2), random.choice(SCRAPS).unwrap().into()),
        };
        bytes.splice(start..bytes.len().min(start + length), new);
    }
    bytes
}
