//! Conditions and plain drops in `set`, `why`, `status` and `top`.

use anyhow::Result;
use limiter_tests::{instance::CONFIG, network::CLIENT_V4, packet::Packet};
use serde_json::Value;

use crate::lab::{Lab, PORT, ten_a_day};

#[test]
fn a_drop_that_is_set_is_in_force_saved_and_explained() -> Result<()> {
    let (lab, _daemon) = Lab::running(&(ten_a_day() + "burst = 5\n"))?;
    lab.limiter.cli(
        "set ntp --match udp --source-port 123,389 --rate 0/s --unless from=192.0.2.3,ttl=64 --unless length=<=28",
    )?;
    let reflected = Packet::udp(CLIENT_V4, PORT).source_port(123).payload(440);
    assert_eq!((lab.inject(&reflected, 20)?, lab.inject(&reflected.clone().payload(0), 20)?), (0, 5));
    assert!(lab.limiter.read(CONFIG)?.contains(r#"unless = [{ from = "192.0.2.3", ttl = 64 }, { length = "<=28" }]"#));

    for (words, start, part) in [
        ("192.0.2.9 udp/1 --source-port 389", "DROP", "dropped by rule \"ntp\""),
        (
            "--from 2001:db8::9 --match udp/1 --source-port 389 --fragment",
            "DROP",
            "udp/1 source_port 389 fragment true",
        ),
        ("192.0.2.3 udp/1 --source-port 389", "PASS", "no rule matches"),
        ("192.0.2.3 udp/1 --source-port 389 --ttl 63", "DROP", "ntp"),
        ("192.0.2.9 udp/1 --source-port 389 --length 28", "PASS", "no rule matches"),
        ("192.0.2.9", "PASS", "DROP  udp source_port 123,389"),
    ] {
        let text = lab.limiter.cli(&format!("why {words}"))?;
        assert!(text.starts_with(start) && text.contains(part), "{words}: {text}");
    }
    lab.limiter.attempt("why 192.0.2.9 udp/1 --tcp-flags syn")?.assert_fails(2, &["only TCP"]);
    lab.limiter.attempt("set ntp --icmp-type ping")?.assert_fails(1, &["only ICMP"]);

    lab.under_traffic(&[reflected], || {
        let top: Value = serde_json::from_str(&lab.limiter.cli("top --json --for 500ms")?)?;
        assert!(
            top["sources"].to_string().contains("rule ntp") && top.to_string().contains("udp source_port 123,389"),
            "{top}"
        );
        Ok(())
    })?;
    // A limit becomes a drop for a while, whatever its other keys.
    lab.limiter.cli("set main --rate 0/s --payload 0054 --for 1h")?;
    assert!(lab.limiter.cli("why 192.0.2.9 udp/9000 --payload 0054ff")?.starts_with("DROP"));
    Ok(())
}

#[test]
fn default_deny_from_flags_warns_of_the_management_port_and_lets_it_connect() -> Result<()> {
    let (lab, _daemon) = Lab::running("")?;
    let outcome = lab.limiter.attempt("set closed --match all --rate 0/s --unless tcp/443")?;
    assert!(outcome.stderr.contains("spares the management port tcp/22"), "{outcome}");
    let _listeners = [lab.listen(22)?, lab.listen(443)?];
    for port in [22, 443] {
        lab.connect(limiter_tests::packet::SERVER_V4, port)??;
    }
    assert_eq!(lab.send(CLIENT_V4, 5)?, 0);
    Ok(())
}
