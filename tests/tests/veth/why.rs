//! `limiter why`.

use anyhow::Result;
use limiter_tests::{network::CLIENT_V4, packet::Packet, process::wait_for};
use serde_json::{Value, json};

use crate::lab::{Lab, PORT, rule, ten_a_day};

fn ask(lab: &Lab, words: &str) -> Result<Value> {
    let answer: Value = serde_json::from_str(&lab.limiter.cli(&format!("why {words} --json"))?)?;
    Ok(answer["packets"][0].clone())
}

#[test]
fn why_gives_the_allowance_of_each_algorithm_and_uses_up_nothing() -> Result<()> {
    let (lab, _daemon) = Lab::running(&ten_a_day())?;
    for algorithm in ["token-bucket", "sliding-window"] {
        lab.limiter.cli("unset main")?;
        lab.limiter.cli(&format!("set main --match udp/9000 --rate 10/day --algorithm {algorithm}"))?;
        assert_eq!(lab.send(CLIENT_V4, 4)?, 4);
        let before = lab.limiter.status()?.rule("main").packets();
        for _ in 0..8 {
            let fate = ask(&lab, "192.0.2.2 udp/9000")?;
            assert_eq!([&fate["verdict"], &fate["destination"]], ["pass", "192.0.2.1"]);
            assert_eq!([&fate["rules"][0]["left"], &fate["rules"][0]["of"]], [6, 10], "{algorithm}");
        }
        assert_eq!(lab.limiter.status()?.rule("main").packets(), before);
        assert_eq!(lab.send(CLIENT_V4, 30)?, 6);

        let fate = ask(&lab, "192.0.2.2")?;
        assert_eq!([&fate["verdict"], &fate["reason"], &fate["rule"]], ["drop", "limited", "main"]);
        assert_eq!(fate["rules"][0]["left"], 0);
        assert_eq!(ask(&lab, "2001:db8::2")?["rules"][0]["left"], 10);
    }
    assert_eq!(ask(&lab, "192.0.2.2 tcp/9000")?["rules"], json!([]));
    lab.limiter.attempt("why 192.0.2.2 53")?.assert_fails(2, &["udp/53"]);
    lab.limiter.attempt("why 192.0.2.2 --to ::1")?.assert_fails(1, &["family"]);
    Ok(())
}

#[test]
fn why_names_the_list_or_the_ban_that_decides() -> Result<()> {
    let rules = rule("main", "udp/9000", "10/day") + "ban = { after = 5, for = '1h' }";
    let (lab, _daemon) = Lab::running(&format!("allow = '198.51.100.7'\nblock = '198.51.100.0/24'\n{rules}"))?;
    lab.limiter.cli("block 203.0.113.0/24 --for 1h --reason scanner")?;
    lab.send(CLIENT_V4, 30)?;
    wait_for("the ban", || Ok((ask(&lab, "192.0.2.2")?["reason"] == "banned").then_some(())))?;
    for (words, start, part) in [
        ("198.51.100.7", "PASS", "allowed: 198.51.100.7, from the configuration"),
        ("198.51.100.8", "DROP", "blocked: 198.51.100.0/24, from the configuration"),
        ("203.0.113.9 icmp", "DROP", "blocked: 203.0.113.0/24, from a command, for \"scanner\""),
        ("192.0.2.2 udp/443", "DROP", "banned: 192.0.2.2, by rule \"main\""),
        ("192.0.2.2 tcp/443", "PASS", "for spoofable packets"),
        ("192.0.2.2 tcp/22", "PASS", "the ban spares this packet"),
    ] {
        let text = lab.limiter.cli(&format!("why {words}"))?;
        assert!(text.starts_with(start) && text.contains(part), "{words}: {text}");
    }
    Ok(())
}

#[test]
fn the_peer_of_a_point_to_point_link_is_not_taken_for_this_host() -> Result<()> {
    let lab = Lab::new()?;
    let _tun = limiter_tests::traffic::Wire::tun(&lab.network.server, "tun0")?;
    let _daemon = lab.limiter.start("tun0 --rate 1/s")?;
    for (own, peer) in [("198.51.100.1", "198.51.100.2"), ("3fff::1", "3fff::2")] {
        lab.network.server.ip(&format!("address add {own} peer {peer} dev tun0"))?;
        let answer = lab.limiter.cli(&format!("why {peer} udp/53"))?;
        assert!(answer.contains(&format!("from {peer} to {own}:")), "{answer}");
    }
    Ok(())
}

#[test]
fn a_total_that_sheds_is_named_as_the_cause() -> Result<()> {
    let (lab, _daemon) = Lab::running("[[rule]]\nname = 'all'\nmatch = 'udp/9000'\nper = 'total'\nrate = '500/s'")?;
    let is_shed = || {
        Ok(lab
            .limiter
            .cli("why 192.0.2.2 udp/9000")?
            .contains("shed by rule \"all\", which is overloaded")
            .then_some(()))
    };
    crate::protect::under(&lab, |_| Packet::udp(CLIENT_V4, PORT), || wait_for("shedding", is_shed))
}
