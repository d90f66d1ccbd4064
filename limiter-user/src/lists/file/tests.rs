use std::path::Path;

use crate::{
    config::DEFAULT_MAX_COVERAGE,
    lists::file::{Item, List, coverage},
};

fn read(text: &str) -> Result<Vec<String>, String> {
    let list = List::parse(Path::new("feed"), text).map_err(|error| error.to_string())?;
    let shown = |Item { range, line, remark, timeout }| {
        let timeout = timeout.map(|timeout| format!(" for {}s", timeout.as_secs())).unwrap_or_default();
        format!("{line} {range}{timeout} {remark}").trim_end().to_owned()
    };
    Ok(list.entries().map(shown).collect())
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
            "create x hash:net family inet\nadd x 10.1.0.0/16 comment \"old\"\nadd x6 2001:db8::7\n",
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
        ("[\n  \"10.0.0.1\",\n  \"10.0.0\"\n]\n", "feed: line 3"),
        ("10.0.0.1 # a\r10.0.0.2\n", "line end"),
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

#[test]
fn a_mask_or_the_end_of_a_range_is_part_of_its_entry() {
    let feeds = [
        "network,prefix\n192.0.2.0,24",
        "address,netmask\n192.0.2.0,255.255.255.0",
        "IP,End IP\n192.0.2.0,192.0.2.255",
        "start_ip_address;end_ip_address;cidr\n192.0.2.0;192.0.2.255;192.0.2.0/24",
        "Start\tEnd\tNetblock\tAttacks\n192.0.2.0\t192.0.2.255\t24\t788",
        "origin,scope,value\nlocal,range,192.0.2.0/24",
        "ip,end\n192.0.2.0/24,2027-01-02",
        "{\"network\":\"192.0.2.0\",\"prefix\":24}",
        "{\"start\":\"192.0.2.0\",\"end\":\"192.0.2.255\"}",
        "192.0.2.0 to 192.0.2.255",
        "192.0.2.0..192.0.2.255",
        "192.0.2.0 255.255.255.0",
        "192.0.2.0,255.255.255.0",
        "192.0.2.0 netmask 255.255.255.0",
        "192.0.2.0 /24",
        "create s hash:ip family inet netmask 24\nadd s 192.0.2.0",
    ];
    for text in feeds {
        assert_eq!(read(text), Ok(vec![format!("{} 192.0.2.0/24", text.lines().count())]), "{text}");
    }
}

#[test]
fn what_could_be_misread_is_refused_with_its_line() {
    let cases = [
        ("10.0.0.1\n203.0.113.0/2", 2, "cut short"),
        ("2001:db8::1/12", 1, "cut short"),
        ("ip,note\n10.0.0.1,\"open\n10.0.0.2,b\n10.0.0.3,c\n", 2, "quote"),
        ("ip,note\n10.0.0.1,\"open\n10.0.0.2,\"b\"\n10.0.0.3,c\n", 2, "quote"),
        ("192.0.2.1, 192.0.2.2 # scanners", 1, "two entries or a range"),
        ("192.0.2.1;192.0.2.2", 1, "two entries or a range"),
        ("192.0.2.1 and 2001:db8::1", 1, "two entries or a range"),
        ("192.0.2.0 0.0.0.255", 1, "two entries or a range"),
        ("192.0.2.1 - 9", 1, "not an address"),
        ("192.0.2.1 to", 1, "not an address"),
        ("192.0.2.0,24\n198.51.100.0,25", 1, "prefix length"),
        ("ip,size\n192.0.2.0,24", 2, "prefix length"),
        ("network,bits\n192.0.2.0,24\n198.51.100.0", 3, "no prefix length"),
        ("src_ip,dst_ip\n192.0.2.1,192.0.2.2", 2, "two columns"),
        ("ip,reporter\n192.0.2.1,a\n,192.0.2.2", 3, "not in the column"),
        ("{\"ip\":\"192.0.2.1\",\"also\":[\"192.0.2.2\"]}", 1, "two columns"),
        ("bad.example.com,spam\n192.0.2.1,spam", 1, "not an address"),
        (";192.0.2.1;spam\n;192.0.2.2;spam", 1, "header"),
        ("# hosts\n0.0.0.0 ads.example.com", 2, "hosts file"),
        ("127.0.0.1\tlocalhost", 1, "hosts file"),
        ("add good 192.0.2.1\nadd bad 192.0.2.2", 2, "\"good\", \"bad\""),
        ("add s 192.0.2.1,tcp:80", 1, "port"),
        ("add s 192.0.2.1\ndel s 192.0.2.1", 2, "not an address"),
        ("<html>404</html>", 1, "not an address"),
    ];
    for (text, line, why) in cases {
        let is_right = |message: String| message.starts_with(&format!("feed: line {line}:")) && message.contains(why);
        assert!(read(text).is_err_and(is_right), "{text}: {:?}", read(text));
    }
}

#[test]
fn counts_times_and_comments_are_no_part_of_an_entry() {
    let text = "192.0.2.1\t9\n192.0.2.4\t30\n192.0.2.7\t3\n192.0.2.8 # was 192.0.2.9\n192.0.2.10 ; seen from 192.0.2.1\n\
                192.0.2.11 - 2026-12-05 14:01:21\n192.0.2.12 mail.example.com";
    let ranges: Vec<_> = List::parse(Path::new(""), text).unwrap().ranges().map(String::from).collect();
    assert_eq!(ranges, [1, 4, 7, 8, 10, 11, 12].map(|last| format!("192.0.2.{last}")));
}

#[test]
fn an_ipset_keeps_its_timeouts_and_its_exceptions() {
    let text = "create s hash:net family inet timeout 600\nadd s 10.0.0.0/30 timeout 60 packets 1 bytes 60\n\
                add s 10.0.0.1 timeout 0 nomatch\nadd s 10.0.1.0\nadd s 10.0.2.0 timeout 0 comment \"a b\"";
    let entries = ["2 10.0.0.0 for 60s", "2 10.0.0.2/31 for 60s", "4 10.0.1.0 for 600s", "5 10.0.2.0 a b"];
    assert_eq!(read(text).unwrap(), entries);
}

#[test]
fn only_address_space_that_is_in_use_counts_as_covered() {
    let is_wide = |range: &str| coverage::of(&range.parse().unwrap()) > DEFAULT_MAX_COVERAGE;
    for range in ["0.0.0.0/0", "64.0.0.0/2", "192.0.0.0/2", "16.0.0.0/5", "::/0", "2000::/3", "2a00::/12", "2001::/16"]
    {
        assert!(is_wide(range), "{range}");
    }
    for range in ["224.0.0.0/3", "8000::/1", "3000::/4", "4000::/2", "::/3", "2200::/7", "2c00::/13", "28.0.0.0/6"] {
        assert!(!is_wide(range), "{range}");
    }
}
