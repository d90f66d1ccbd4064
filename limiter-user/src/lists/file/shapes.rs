//! Random entries in every accepted shape, some of them damaged, give just those entries or an error.

use std::path::Path;

use crate::{lists::file::List, types::addresses::AddressRange};
use limiter_ebpf::net::address::{Address, Family};
use proptest::{prelude::*, test_runner::RngSeed};

/// Lines above the entries, and the form of an entry's line.
///
/// `P` stands for its prefix, `F` and `L` for its first and last address, `N` for its length and `M` for its netmask.
const SHAPES: [(&str, &str); 22] = [
    ("", "P"),
    ("# feed\n\n", "P # seen from 203.0.113.9"),
    ("; list\n", "P ; ref1"),
    ("", "F-L"),
    ("", "F - L spam"),
    ("", "F to L"),
    ("", "F / N"),
    ("", "F M"),
    ("", "F netmask M"),
    ("", "\"P\",\"spam, again\""),
    ("address,reason\n", "P,\"a, b\""),
    ("Export of May\n\nnote;ip address\n", "x;P"),
    ("origin,scope,value\n", "local,range,P"),
    ("network,prefix\n", "F,N"),
    ("address\tnetmask\tcount\n", "F\tM\t7"),
    ("IP,End IP\n", "F,L"),
    ("id|start|end|cidr\n", "7|F|L|P"),
    ("\"seen\",\"dst_ip\",\"port\"\n", "\"2026-01-17 07:44:46\",\"P\",\"443\""),
    ("", "{\"cidr\":\"P\",\"sblid\":\"A1\"}"),
    ("", "{\"network\":\"F\",\"prefix\":N}"),
    ("create s hash:net family inet\n", "add s P"),
    ("", "add s F-L comment \"old\""),
];

#[derive(Clone, Copy, Debug)]
enum Damage {
    /// The next line is joined to it by this.
    Joined(&'static str),
    /// This is put before the line, or before its last cell.
    Quote(bool),
    /// A line of something else comes before it.
    Foreign(&'static str),
    /// The first separator of its address becomes this.
    Typo(&'static str),
}

fn entry() -> impl Strategy<Value = AddressRange> {
    let v4 = (1..224u128, any::<u128>(), 8..=32u8).prop_map(|(top, rest, n)| (Family::V4, top << 120 | rest >> 8, n));
    let v6 = (any::<u128>(), 32..=128u8).prop_map(|(rest, length)| (Family::V6, 0x2a01 << 112 | rest >> 16, length));
    prop_oneof![v4, v6]
        .prop_map(|(family, bits, length)| AddressRange::prefix(family, Address::from_bits(bits), length))
}

fn damage() -> impl Strategy<Value = Damage> {
    prop_oneof![
        prop::sample::select(vec![" ", ",", ";", "\t", "|", "\r", " and "]).prop_map(Damage::Joined),
        any::<bool>().prop_map(Damage::Quote),
        prop::sample::select(vec!["<html>", "\"", "0.0.0.0 ads.example.com", "address", "192.0.2"])
            .prop_map(Damage::Foreign),
        prop::sample::select(vec!["", ",", " ", "...", "x"]).prop_map(Damage::Typo),
    ]
}

fn line(form: &str, range: &AddressRange) -> String {
    let length = range.length().unwrap();
    let mask = AddressRange::prefix(range.family, Address::from_bits(u128::MAX), length).first;
    let [first, last, mask] = [range.first, range.last, mask].map(|address| address.ip(range.family).to_string());
    let word = |letter| match letter {
        'P' => format!("{first}/{length}"),
        'F' => first.clone(),
        'L' => last.clone(),
        'N' => length.to_string(),
        'M' => mask.clone(),
        other => other.to_string(),
    };
    form.chars().map(word).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: RngSeed::Fixed(14), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_file_gives_exactly_its_entries_or_an_error(
        (head, form) in prop::sample::select(&SHAPES[..]),
        mut entries in prop::collection::vec(entry(), 2..6),
        line_end in prop::sample::select(vec!["\n", "\r\n"]),
        damage in prop::option::of((damage(), any::<prop::sample::Index>())),
    ) {
        entries.retain(|range| range.family == Family::V4 || !form.contains('M'));
        // Before a word, such an address is that of a hosts file.
        entries.retain(|range| !range.first.ip(range.family).is_loopback());
        if entries.len() < 2 {
            return Ok(());
        }
        let mut lines: Vec<_> = entries.iter().map(|range| line(form, range)).collect();
        if let Some((damage, place)) = damage {
            let place = place.index(lines.len() - 1);
            let (start, own) = (entries[place].first.ip(entries[place].family).to_string(), lines[place].clone());
            lines[place] = match damage {
                // What follows a comment sign is a comment.
                Damage::Joined(_) if form.contains(" # ") || form.contains(" ; ") => own,
                Damage::Joined(glue) => format!("{own}{glue}{}", lines.remove(place + 1)),
                Damage::Quote(true) => format!("\"{own}"),
                Damage::Quote(false) => own.rsplit_once(',').map_or(own.clone(), |(most, last)| format!("{most},\"{last}")),
                Damage::Foreign(other) => format!("{other}\n{own}"),
                Damage::Typo(glue) if start.contains('.') && !glue.is_empty() => own.replacen(&start, &start.replacen('.', glue, 1), 1),
                Damage::Typo(_) => own.replacen(&start, &format!("{start}x"), 1),
            };
        }
        let text = format!("{head}{}\n", lines.join("\n")).replace('\n', line_end);
        match List::parse(Path::new("feed"), &text) {
            Ok(list) => prop_assert_eq!(Vec::from_iter(list.ranges()), entries, "{}", text),
            Err(error) => prop_assert!(damage.is_some(), "{}: {}", text, error),
        }
    }
}
