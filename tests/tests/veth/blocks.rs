//! `block`, `unblock`, `allow`, `disallow` and `list`.

use anyhow::Result;
use limiter_tests::{network::CLIENT_V4, packet::Packet, process::run};

use crate::lab::{Lab, config, ip, ten_a_day};

#[test]
fn addresses_prefixes_and_ranges_are_blocked_and_unblocked() -> Result<()> {
    const ENTRIES: &str = "198.51.100.7 203.0.113.64/26 198.51.100.20-198.51.100.22 2001:db8:bad::/48";
    const INSIDE: &str = "198.51.100.7 203.0.113.64 203.0.113.127 198.51.100.20 198.51.100.22 2001:db8:bad:ffff::1";
    const BESIDE: &str = "198.51.100.8 203.0.113.63 203.0.113.128 198.51.100.19 198.51.100.23 2001:db8:bae::";
    let (lab, _daemon) = Lab::running("")?;
    lab.limiter.cli(&format!("block {ENTRIES}"))?;
    assert_eq!([lab.probe(INSIDE)?, lab.probe(BESIDE)?], ["DDDDDD", "PPPPPP"]);
    lab.limiter.cli(&format!("unblock {ENTRIES}"))?;
    assert_eq!(lab.probe(INSIDE)?, "PPPPPP");
    assert!(lab.limiter.cli("list")?.contains("nothing"));
    Ok(())
}

#[test]
fn a_block_covers_every_protocol_and_the_management_ports() -> Result<()> {
    let (lab, _daemon) = Lab::running("block = '198.51.100.7'")?;
    let source = ip("198.51.100.7");
    let udp = || Packet::udp(source, 53).payload(64);
    for packet in
        [udp(), udp().later_fragment(), Packet::syn(source, 22), Packet::icmp(source, 8, 0), Packet::other(source, 47)]
    {
        lab.inject(&packet, 1)?;
    }
    assert_eq!(lab.limiter.status()?.reasons["blocked"].packets, 5);
    Ok(())
}

#[test]
fn an_allow_wins_over_blocks_and_limits_until_it_is_taken_back() -> Result<()> {
    let (lab, _daemon) = Lab::running(&ten_a_day())?;
    lab.limiter.cli("allow 192.0.2.2 192.0.2.10")?;
    let block = lab.limiter.attempt("block 192.0.2.0/24 --force")?;
    assert!(block.status.success() && block.stderr.contains("192.0.2.2 is allowed"), "{block}");
    assert_eq!(lab.probe("192.0.2.10 192.0.2.11")?, "PD");
    assert_eq!(lab.send(CLIENT_V4, 30)?, 30);
    lab.limiter.cli("disallow 192.0.2.2")?;
    assert_eq!(lab.probe("192.0.2.10 192.0.2.2")?, "PD");
    Ok(())
}

#[test]
fn nested_entries_each_end_at_their_own_time_with_the_daemon_dead() -> Result<()> {
    const SOURCES: &str = "198.51.100.1 198.51.100.130 203.0.113.1 203.0.113.9 203.0.113.7";
    let (lab, daemon) = Lab::running("")?;
    lab.limiter.cli("block 198.51.100.128/25 203.0.113.0/24 --for 1h")?;
    lab.limiter.cli("block 198.51.100.0/24 203.0.113.9 --for 5s")?;
    lab.limiter.cli("allow 203.0.113.7 --for 5s")?;
    daemon.kill()?;
    assert_eq!(lab.probe(SOURCES)?, "DDDDP");
    lab.await_probe(SOURCES, "PDDDD")?;
    let _daemon = lab.limiter.restart()?;
    assert_eq!(lab.listed()?, ["block 198.51.100.128/25", "block 203.0.113.0/24"]);
    Ok(())
}

#[test]
fn list_shows_where_each_entry_came_from_and_the_time_left() -> Result<()> {
    let lab = Lab::new()?;
    lab.limiter.write("drop.txt", "; a feed\n203.0.113.0/24 ; REF1\n")?;
    let _daemon = lab.limiter.start_with(&config("allow = '192.0.2.10'\nblock_files = 'drop.txt'"))?;
    lab.limiter.cli("block 198.51.100.7 --for 1h --reason scanner")?;
    let [command, inline, file] = &lab.limiter.list()?[..] else { panic!("{:?}", lab.listed()?) };
    assert_eq!((&*command.origin, command.reason.as_deref()), ("command", Some("scanner")));
    assert!(command.expires_in.is_some_and(|left| (3400.0..=3600.0).contains(&left)), "{command:?}");
    assert_eq!((&*inline.kind, &*inline.origin, inline.expires_in), ("allow", "configuration", None));
    assert!(file.origin.ends_with("drop.txt:2") && file.reason.as_deref() == Some("REF1"), "{file:?}");
    let text = lab.limiter.cli("list")?;
    assert!(["198.51.100.7", "scanner", "drop.txt:2", "REF1"].iter().all(|word| text.contains(word)), "{text}");
    Ok(())
}

#[test]
fn unblock_says_what_still_covers_an_address() -> Result<()> {
    let (lab, _daemon) = Lab::running("block = '198.51.100.0/24'")?;
    lab.limiter.attempt("unblock 198.51.100.7")?.assert_fails(1, &["198.51.100.0/24", "configuration", "allow"]);
    assert_eq!(lab.probe("198.51.100.7")?, "D");
    assert!(lab.limiter.cli("unblock 203.0.113.1")?.contains("nothing to remove"));
    Ok(())
}

#[test]
fn standard_input_is_taken_whole_or_not_at_all() -> Result<()> {
    let (lab, _daemon) = Lab::running("")?;
    let feed = |words, text| {
        lab.limiter.write("input", text)?;
        run(&mut lab.limiter.script("exec \"$@\" < input", words))
    };
    feed("block -", "198.51.100.1\n198.51.100.256\n")?.assert_fails(1, &["line 2", "198.51.100.256"]);
    feed("block -", "")?.assert_fails(1, &["no address"]);
    lab.limiter.attempt("block 198.51.100.1 nonsense")?.assert_fails(2, &["nonsense"]);
    assert_eq!(lab.probe("198.51.100.1")?, "P");

    feed("block - 198.51.100.3", "# two\r\n198.51.100.1\r\n2001:db8:bad::/48")?.success()?;
    assert_eq!(lab.probe("198.51.100.1 198.51.100.2 198.51.100.3 2001:db8:bad::1")?, "DPDD");
    feed("unblock -", "198.51.100.1\n")?.success()?;
    assert_eq!(lab.probe("198.51.100.1 198.51.100.3")?, "PD");
    Ok(())
}

#[test]
fn each_owner_s_block_stands_by_itself_and_a_bare_unblock_lifts_them_all() -> Result<()> {
    let (lab, daemon) = Lab::running("")?;
    for words in ["--owner long --for 7days", "--owner short --for 1h", "--for 100ms"] {
        assert_eq!(lab.limiter.attempt(&format!("block 198.51.100.1 {words}"))?.stderr, "");
    }
    lab.await_listed(&["block 198.51.100.1"; 2])?;
    let lifted = lab.limiter.attempt("unblock 198.51.100.1 --owner short")?;
    assert!(
        lifted.status.success() && lifted.stderr.contains("still blocked") && lifted.stderr.contains("\"long\""),
        "{lifted}"
    );
    lab.limiter.cli("unblock 198.51.100.1 --owner short")?;
    daemon.kill()?;
    let _daemon = lab.limiter.restart()?;
    assert!(lab.limiter.list()?[0].expires_in > Some(600_000.0) && lab.limiter.cli("list")?.contains("owner long"));
    assert_eq!((lab.probe("198.51.100.1")?, lab.limiter.status()?.lists.blocks), ("D".into(), 1));

    let shortened = lab.limiter.attempt("block 198.51.100.1 --owner long --for 1h")?;
    assert!(shortened.stderr.contains("replaces a longer block"), "{shortened}");
    lab.limiter.cli("block 198.51.100.1 --owner other")?;
    lab.limiter.cli("unblock 198.51.100.1")?;
    assert_eq!(lab.probe("198.51.100.1")?, "P");
    Ok(())
}
