use std::path::Path;

use limiter::config::list::List;

fn read(text: &str) -> Result<Vec<String>, String> {
    let list = List::parse(Path::new("feed"), text).map_err(|error| error.to_string())?;
    Ok(list.entries().map(|(range, line, remark)| format!("{line} {range} {remark}").trim_end().to_owned()).collect())
}

#[test]
fn every_form_of_feed_gives_the_same_entries() {
    let feeds = [
        ("10.1.0.0/16\n2001:db8::7", ["1 10.1.0.0/16", "2 2001:db8::7"]),
        ("#\n# feed\n\n 10.1.0.0/16   # scanner\n2001:DB8::7/128\n", ["4 10.1.0.0/16 scanner", "5 2001:db8::7"]),
        ("; list\r\n10.1.0.0/16 ; A1\r\n2001:db8::7 ; A2\r\n", ["2 10.1.0.0/16 A1", "3 2001:db8::7 A2"]),
        (
            ", A list\n\t Ends: soon\n10.1.0.0/16 , A1\n\"2001:db8::7 \";\" A2\"",
            ["3 10.1.0.0/16 A1", "4 2001:db8::7 A2"],
        ),
        ("10.1.0.0 - 10.1.255.255 - spam\r2001:db8::7\t3\r", ["1 10.1.0.0/16 spam", "2 2001:db8::7 3"]),
        (
            "{\"cidr\":\"10.1.0.0/16\",\"sblid\":\"A1\"}\n{\"ip\":\"2001:db8::7\"}\n{\"type\":\"metadata\",\"records\":2}\n",
            ["1 10.1.0.0/16 A1", "2 2001:db8::7"],
        ),
        (
            "create x hash:net family inet\nadd x 10.1.0.0/16 comment \"old\"\nadd y 2001:db8::7\n",
            ["2 10.1.0.0/16 old", "3 2001:db8::7"],
        ),
        (
            "address,reason\r\n10.1.0.0-10.1.255.255,\"a, b\"\r\n,\r\n\r\n2001:db8::7,\r\n",
            ["2 10.1.0.0/16 a, b", "5 2001:db8::7"],
        ),
        (
            "Export of May\n\n\"Note\";\"IP Address\"\n\"x\ny\";10.1.0.0/16\n;2001:db8::7\n",
            ["4 10.1.0.0/16 x y", "6 2001:db8::7"],
        ),
    ];
    for (text, expected) in feeds {
        assert_eq!(read(text).unwrap(), expected, "{text}");
    }
}

#[test]
fn a_bad_line_is_named() {
    let cases = [
        ("10.0.0.1\n10.0.0.256\n", "feed: line 2"),
        ("nonsense\n10.0.0.1\n", "feed: line 1"),
        ("<!DOCTYPE html>\n<html>\n", "feed: line 1"),
        ("10.0.0.1\n10.0.0.0/33\n", "prefix length"),
        ("10.0.0.1,10.0.0.9\n", "two entries or a range"),
        ("ip,note\n10.0.0.1,a\nbad,b\n", "feed: line 3"),
        ("{\"cidr\":\"10.0.0.0/8\"}\n{\"cidr\":\"10.", "feed: line 2"),
        ("\t10.0.0.256 a typo\n10.0.0.1\n", "feed: line 1"),
        (",10.0.0.1,spam\n", "add a header"),
        ("[\n  \"10.0.0.1\"\n]\n", "jq"),
        ("10.0.0.1 # a\r10.0.0.2\n", "line end"),
        ("add x 10.0.0.1 nomatch\n", "allow"),
    ];
    for (text, expected) in cases {
        assert!(read(text).is_err_and(|message| message.contains(expected)), "{text}: {:?}", read(text));
    }
}

#[test]
fn no_mangled_feed_panics_or_puts_an_escape_in_a_remark() {
    let mut random = fastrand::Rng::with_seed(9);
    let scraps = [
        "10.0.0.1", "::1", "/8", "-", "–", " ", "\n", "\r", ",", ";", "\"", "#", "ip", "add ", "{", "\x1b", "é",
        "\u{feff}",
    ];
    let mut entries = 0;
    for _ in 0..100_000 {
        let text: String = (0..random.u32(..10)).map(|_| scraps[random.usize(..scraps.len())]).collect();
        let lines = read(&text).inspect(|lines| entries += lines.len()).unwrap_or_else(|message| vec![message]);
        assert!(lines.iter().all(|line| !line.contains(['\x1b', '\n', '\r'])), "{text:?}");
    }
    assert!(entries > 1000, "{entries}");
}
